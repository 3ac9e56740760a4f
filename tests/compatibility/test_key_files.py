"""Key files of version 1, with comments and blank lines."""

import pytest

import crossfeed
from tests.compatibility.frozen import V1
from tests.support.scripted import ScriptedBackend, serving


@pytest.fixture(scope="module")
def address():
    files = {"api_key_file": V1 / "api.keys", "admin_key_file": V1 / "admin.keys"}
    with serving(ScriptedBackend(), **files) as (address, _):
        yield address


@pytest.mark.parametrize("key", ["first-test-key", "second-test-key"])
def test_each_api_key_is_accepted(address, key):
    with crossfeed.Client(address, api_key=key) as client:
        assert client.generate("Count:").text == " one two three"


def test_the_admin_key_reads_the_status_but_cannot_generate(address):
    with crossfeed.Client(address, api_key="admin-test-key") as client:
        assert client.status().ready
        with pytest.raises(crossfeed.PermissionDeniedError):
            client.generate("Count:")


@pytest.mark.parametrize("key", [None, "wrong-key", "revoked-test-key", "#revoked-test-key"])
def test_a_wrong_key_or_a_comment_is_refused(address, key):
    with crossfeed.Client(address, api_key=key) as client, pytest.raises(crossfeed.AuthenticationError):
        client.generate("Count:")

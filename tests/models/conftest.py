import pytest

from tests.support.sharded import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.stop()

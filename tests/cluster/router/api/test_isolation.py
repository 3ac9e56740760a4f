"""What one client may not learn or do: other keys' prefixes, calls from web pages, and changes beyond loopback."""

import http.client
import json
import logging
import os
import ssl
from contextlib import closing

import grpc
import pytest

from crossfeed.cluster.router.api import auth
from crossfeed.cluster.router.api.auth import Authenticator, Permission
from crossfeed.cluster.router.api.origins import OriginPolicy
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.frontend.parent_request import Caller
from crossfeed.core.errors import ErrorCode, RequestError, SetupError
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub
from tests.cluster.router.api.test_security import API, channel_to, fetch, keys, pem  # noqa: F401
from tests.support.scripted import ScriptedBackend, api_server

PAGE = "http://localhost:5173"


def ask(front, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(front.url.removeprefix("http://"))) as connection:
        connection.request(
            method, path, body, {name.replace("_", "-"): text for name, text in headers.items()}
        )
        response = connection.getresponse()
        response.read()
        return response


@pytest.mark.parametrize("shared", [False, True])
def test_keys_share_no_cached_prefix_unless_the_operator_says_so(keys, shared):  # noqa: F811
    backend = ScriptedBackend()
    with api_server(backend, **keys, share_prefix_cache=shared) as front, channel_to(front) as channel:
        for key, salt in [(API, ""), (API, "mine"), ("api-key-1", ""), ("api-key-1", "mine")]:
            fetch(front, "/v1/completions", key, json.dumps({"prompt": "x", "cache_salt": salt}).encode())
            InferenceServiceStub(channel).Generate(
                pb.GenerateRequest(text="x", cache_salt=salt), metadata=[("authorization", f"Bearer {key}")]
            )
    salts = [child.cache_salt for child in backend.opened]
    assert salts[::2] == salts[1::2] and len(set(salts)) == (2 if shared else 4)
    assert Caller(b"a").cache_salt("bc") != Caller(b"ab").cache_salt("c") != Caller().cache_salt("abc")


def test_without_keys_a_client_certificate_is_the_caller(pem):  # noqa: F811
    backend, context = ScriptedBackend(), ssl.create_default_context(cafile=pem.ca)
    context.load_cert_chain(pem.client_cert, pem.client_key)
    credentials = grpc.ssl_channel_credentials(
        *(p.read_bytes() for p in (pem.ca, pem.client_key, pem.client_cert))
    )
    with (
        api_server(backend, tls_cert=pem.server_cert, tls_key=pem.server_key, tls_client_ca=pem.ca) as front,
        channel_to(front, credentials) as channel,
    ):
        fetch(front, "/v1/completions", body=b'{"prompt": "x"}', context=context)
        InferenceServiceStub(channel).Generate(pb.GenerateRequest(text="x"))
    over_http, over_grpc = backend.opened
    assert over_http.cache_salt == over_grpc.cache_salt != b""


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": PAGE}, 403),
        ({"Host": "other.example:8000"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example", "Sec_Fetch_Site": "same-origin"}, 403),
        ({"Host": "LocalHost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://proxy.example", "Sec_Fetch_Site": "same-origin"}, 200),
    ],
)
def test_a_foreign_origin_or_host_is_refused(front, backend, headers, status):
    response = ask(front, "POST", "/v1/completions", b'{"prompt": "x"}', **headers)
    assert (response.status, len(backend.opened)) == (status, status == 200)
    assert "Access-Control-Allow-Origin" not in response.headers
    paths = ("/", "/status", "/metrics", "/healthz", "/readyz")
    assert [ask(front, "GET", path, **headers).status for path in paths] == [status] * 3 + [200] * 2


def test_grpc_refuses_a_foreign_origin(stub):
    call = stub.Generate.future(pb.GenerateRequest(text="x"), metadata=[("origin", PAGE)])
    assert call.code() == grpc.StatusCode.PERMISSION_DENIED


def test_any_host_reaches_a_service_and_an_allowed_one_reaches_loopback():
    service = OriginPolicy(ApiServerSettings(host="0.0.0.0"))
    service.check({"host": "chat.default.svc:8000", "origin": "http://chat.default.svc:8000"})
    with pytest.raises(RequestError, match="--allow-origin"):
        service.check({"host": "chat.default.svc:8000", "origin": PAGE})
    OriginPolicy(ApiServerSettings(allow_origin=["https://Chat.example:443/"])).check(
        {"host": "chat.example", "origin": "https://chat.example"}
    )
    for wrong in ("localhost:5173", "http://a.example/path", "https://*.example", "http://a:port"):
        with pytest.raises(SetupError, match="must be an origin"):
            ApiServerSettings(allow_origin=[wrong]).check()


def test_an_allowed_page_gets_a_preflight_without_a_key_and_can_read_every_answer(keys):  # noqa: F811
    with api_server(ScriptedBackend(), **keys, allow_origin=["https://a.example", PAGE]) as front:
        preflight = {
            "Access_Control_Request_Method": "POST",
            "Access_Control_Request_Headers": "authorization",
        }
        allowed = ask(front, "OPTIONS", "/v1/chat/completions", Origin=PAGE, **preflight)
        assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        assert ask(front, "OPTIONS", "/v1/completions", Origin="https://b.example", **preflight).status == 403
        body = b'{"prompt": "x", "stream": true}'
        answers = [
            ask(front, "POST", "/v1/completions", body, Origin=PAGE, Authorization=f"Bearer {key}")
            for key in (API, "wrong")
        ]
    assert [answer.status for answer in answers] == [200, 401]
    assert {each.headers["Access-Control-Allow-Origin"] for each in (allowed, *answers)} == {PAGE}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_beyond_loopback_nobody_changes_the_cluster_without_a_key(host):
    authenticator = Authenticator(ApiServerSettings(host=host, allow_unauthenticated=True))
    assert authenticator.authenticate(Permission.INFER, "") == Caller()
    with pytest.raises(RequestError, match="--admin-key-file") as refusal:
        authenticator.authenticate(Permission.ADMINISTER, "Bearer anything")
    assert refusal.value.code is ErrorCode.PERMISSION_DENIED


@pytest.mark.parametrize(
    "text", [None, "", "first\n", "two words"], ids=["lost", "empty", "half written", "bad"]
)
def test_the_last_good_keys_outlast_a_bad_file_by_five_seconds(tmp_path, monkeypatch, caplog, text):
    caplog.set_level(logging.CRITICAL)
    path, now = tmp_path / "keys", [0.0]
    monkeypatch.setattr(
        auth, "time", type("Clock", (), {"monotonic": lambda: now[0], "time": lambda: now[0]})
    )
    path.write_text("first\nsecond\n")
    file = auth._KeyFile(path, "--api-key-file")

    def accepts_at(seconds):
        now[0] = seconds
        if path.exists():
            os.utime(path, (seconds, seconds))  # the writer is still at work
        file.refresh()
        return file.has(auth._digest("second"))

    assert accepts_at(100)
    path.unlink() if text is None else path.write_text(text)
    assert [accepts_at(seconds) for seconds in (100.5, 104.9, 105)] == [True, True, False]
    path.write_text("second\n")
    assert accepts_at(106)

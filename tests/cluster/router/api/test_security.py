"""Keys, TLS, and what stays out of logs and metrics. Routes and methods are listed by the servers themselves."""

import json
import logging
import re
import socket
import ssl
import urllib.error
import urllib.request
from array import array
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.router.api import auth
from crossfeed.cluster.router.api.http_server import build_app
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.page_hash import page_hashes, root_hash
from tests.support.certificates import write_certificates
from tests.support.scripted import ScriptedBackend, api_server, wait_for

API, ADMIN = "api-key-2", "admin-key"
ASKERS = {"nobody": None, "stranger": "api-key", "application": API, "operator": ADMIN}
IN, UNKNOWN, WRONG_KIND = "in", "UNAUTHENTICATED", "PERMISSION_DENIED"
ANYONE = [IN, IN, IN, IN]
EITHER_KEY = [UNKNOWN, UNKNOWN, IN, IN]
API_KEY = [UNKNOWN, UNKNOWN, IN, WRONG_KIND]
ADMIN_KEY = [UNKNOWN, UNKNOWN, WRONG_KIND, IN]
GENERATE, SCALE = "/crossfeed.v1.InferenceService/Generate", "/crossfeed.v1.AdminService/Scale"


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "api").write_text(f"# team one\napi-key-1\n\n  {API}  \n")
    (tmp_path / "admin").write_text(ADMIN)
    return {"api_key_file": tmp_path / "api", "admin_key_file": tmp_path / "admin"}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("pem"))


@contextmanager
def channel_to(front, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with (
        grpc.secure_channel(front.address, credentials, options)
        if credentials
        else grpc.insecure_channel(front.address, options)
    ) as channel:
        yield channel


def fetch(front, path, key=None, body=None, context=None):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    request = urllib.request.Request(
        front.url + path, body, {"Authorization": f"Bearer {key}"} if key else {}
    )
    try:
        with opener.open(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def http_verdict(*arguments, **options):
    return {401: UNKNOWN, 403: WRONG_KIND}.get(fetch(*arguments, **options)[0], IN)


def grpc_status(channel, method, key=None):
    call = channel.stream_stream(method)(
        iter([b""]), metadata=[("authorization", f"Bearer {key}")] if key else []
    )
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name
    call.cancel()
    return "OK"


def grpc_verdict(*arguments):
    return status if (status := grpc_status(*arguments)) in (UNKNOWN, WRONG_KIND) else IN


def test_every_route_is_tried_with_no_key_and_each_kind(keys):
    backend = ScriptedBackend()
    expected = {"/healthz": ANYONE, "/readyz": ANYONE, "/metrics": ANYONE, "/": ANYONE, "/status": EITHER_KEY}
    expected |= {"/health": ANYONE, "/version": EITHER_KEY}
    routes = [
        (r.method, r.resource.canonical)
        for r in build_app(SimpleNamespace(deployments=None), False).router.routes()
    ]
    assert {("POST", "/v1/chat/completions"), ("GET", "/status")} < set(routes)
    with api_server(backend, **keys) as front:
        for method, path in [
            *routes,
            ("GET", "/nothing"),
            ("GET", "/static/../status"),
            ("POST", "/healthz"),
        ]:
            body = b'{"prompt": "x"}' if method == "POST" else None
            verdicts = [http_verdict(front, path, key, body) for key in ASKERS.values()]
            is_file = (method, path) in routes and path.startswith("/static/")
            assert verdicts == (ANYONE if is_file else API_KEY if body else expected.get(path, API_KEY)), path
    assert len(backend.opened) == 1


def test_every_rpc_is_tried_with_no_key_and_each_kind(front, keys):
    with channel_to(front) as channel:
        listed = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(listed)
        methods = [(s, m.name) for s in listed.get_services() for m in pool.FindServiceByName(s).methods]
    assert {("crossfeed.v1.InferenceService", "ChatStream"), ("crossfeed.v1.AdminService", "Apply")} < set(
        methods
    )
    expected = {
        "InferenceService": API_KEY,
        "AdminService": ADMIN_KEY,
        "Health": ANYONE,
        "ServerReflection": EITHER_KEY,
    }
    with api_server(ScriptedBackend(), **keys) as guarded, channel_to(guarded) as channel:
        for service, method in methods:
            verdicts = [grpc_verdict(channel, f"/{service}/{method}", key) for key in ASKERS.values()]
            reads = method in ("GetStatus", "GetProfile")
            assert verdicts == (EITHER_KEY if reads else expected[service.rpartition(".")[2]]), method


@pytest.mark.parametrize(
    ("given", "inference", "changes"),
    [
        ([], ANYONE, ANYONE),
        (["admin_key_file"], ANYONE, [UNKNOWN, UNKNOWN, UNKNOWN, IN]),
        (["api_key_file"], [UNKNOWN, UNKNOWN, IN, UNKNOWN], [UNKNOWN, UNKNOWN, WRONG_KIND, UNKNOWN]),
    ],
)
def test_with_one_kind_of_key_or_none(keys, given, inference, changes):
    with (
        api_server(ScriptedBackend(), **{name: keys[name] for name in given}) as front,
        channel_to(front) as channel,
    ):
        assert [grpc_verdict(channel, GENERATE, key) for key in ASKERS.values()] == inference
        assert [grpc_verdict(channel, SCALE, key) for key in ASKERS.values()] == changes


def test_keys_change_without_a_restart_and_a_lost_file_lets_nobody_in(keys, monkeypatch):
    for name in ("_REREAD_SECONDS", "_SETTLE_SECONDS", "_GRACE_SECONDS"):
        monkeypatch.setattr(auth, name, 0.02)
    with api_server(ScriptedBackend(), **keys) as front:
        keys["api_key_file"].write_text("new")
        wait_for(lambda: [http_verdict(front, "/v1/models", key) for key in (API, "new")] == [UNKNOWN, IN])
        keys["api_key_file"].unlink()
        wait_for(lambda: [http_verdict(front, "/v1/models", key) for key in (None, "new")] == [UNKNOWN] * 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("# none\n", "has no key"), ("fine\nsecret words", "line 2 "), (ADMIN, "must differ")],
)
def test_a_bad_key_file_stops_the_start_without_showing_a_key(keys, text, expected):
    keys["api_key_file"].write_text(text)
    with pytest.raises(SetupError, match=expected) as caught, api_server(ScriptedBackend(), **keys):
        pass
    assert "secret" not in str(caught.value)


def test_listening_beyond_loopback_needs_a_key_a_client_ca_or_the_flag(keys, pem):
    tls = {"tls_cert": pem.server_cert, "tls_key": pem.server_key}
    for enough in (keys, {**tls, "tls_client_ca": pem.ca}, {"allow_unauthenticated": True}):
        ApiServerSettings(host="0.0.0.0", **enough).check()
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(SetupError, match="--allow-unauthenticated"):
            ApiServerSettings(host=host, admin_key_file=keys["admin_key_file"], **tls).check()


def test_bad_tls_files_stop_the_start(pem):
    for settings, expected in [
        ({"tls_cert": pem.server_cert}, "go together"),
        ({"tls_client_ca": pem.ca}, "needs --tls-cert"),
        ({"tls_cert": pem.server_cert, "tls_key": pem.client_key}, "key values mismatch"),
        (
            {"tls_cert": pem.server_cert, "tls_key": pem.server_key, "tls_client_ca": pem.client_key},
            "must hold PEM",
        ),
    ]:
        with pytest.raises(SetupError, match=expected), api_server(ScriptedBackend(), **settings):
            pass


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_and_mutual_tls_leave_probes_and_metrics_usable(pem, mutual):
    def context_of(*identity):
        context = ssl.create_default_context(cafile=pem.ca)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def status_of(*identity, method="/crossfeed.v1.InferenceService/ListModels"):
        files = [path.read_bytes() for path in (pem.ca, *reversed(identity))]
        with channel_to(front, grpc.ssl_channel_credentials(*files)) as channel:
            return grpc_status(channel, method)

    client, stranger = (pem.client_cert, pem.client_key), (pem.stranger_cert, pem.stranger_key)
    settings = {
        "tls_cert": pem.server_cert,
        "tls_key": pem.server_key,
        "tls_client_ca": pem.ca if mutual else None,
    }
    with api_server(ScriptedBackend(), **settings) as front:
        assert (fetch(front, "/v1/models", context=context_of(*client))[0], status_of(*client)) == (200, "OK")
        for path in ("/healthz", "/readyz", "/metrics"):
            assert fetch(front, path, context=context_of())[0] == 200
        for path in ("/v1/models", "/status", "/"):
            assert fetch(front, path, context=context_of())[0] == (401 if mutual else 200)
        assert {status_of(), status_of(*stranger)} == {"UNAVAILABLE" if mutual else "OK"}
        with channel_to(front) as plain:
            assert grpc_status(plain, GENERATE) == "UNAVAILABLE"
        if mutual:
            assert status_of(*client, method=SCALE) == WRONG_KIND  # a certificate is no admin key
            with pytest.raises(OSError):
                fetch(front, "/v1/models", context=context_of(*stranger))


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_logs_have_request_ids_and_neither_they_nor_metrics_have_prompts_or_keys(
    keys, capfd, monkeypatch, log_format
):
    for logger in map(logging.getLogger, ("crossfeed", "aiohttp", "asyncio", "grpc", "opentelemetry")):
        for setting in ("handlers", "propagate"):  # put back afterwards
            monkeypatch.setattr(logger, setting, getattr(logger, setting))
    log_progress(log_format)
    backend = ScriptedBackend()
    with api_server(backend, **keys) as front:

        def post(key=API, **fields):
            body = json.dumps({"prompt": "secret", "cache_salt": "secret", "user": "secret", **fields})
            return json.loads(fetch(front, "/v1/completions?secret", key, body.encode())[1])

        completion = post()
        post(model="secret")
        post(key="secret")
        fetch(front, "/secret")
        backend.script = [ValueError("secret")]
        fault = post()["error"]["message"]
        with socket.create_connection(("127.0.0.1", front.server.http_port)) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer secret\x01\r\n\r\n")
            assert b"400" in connection.recv(64)
        metrics = fetch(front, "/metrics")[1]
    log = capfd.readouterr().err
    assert not re.search(f"secret|{API}|one two", log + metrics)
    assert log.count(fault.rpartition(" ")[2]) == 2
    if log_format == "text":
        assert (
            f"request request_id={completion['id'].removeprefix('cmpl-')} call=/v1/completions outcome=ok"
            in log
        )
        return
    first, *others = (line for line in map(json.loads, log.splitlines()) if line["message"] == "request")
    assert (f"cmpl-{first['request_id']}", first["completion_tokens"], first["prefill_seconds"]) == (
        completion["id"],
        4,
        0.0005,
    )
    assert [line["outcome"] for line in others] == [
        "not_found",
        "unauthenticated",
        "unauthenticated",
        "internal",
    ]


def test_the_source_uses_pickle_only_through_ray_and_among_vllms_ranks():
    unpickles = re.compile(
        r"(import|from) \w*(pickle|dill|marshal)|torch\.load\(|allow_pickle|recv_pyobj|\.recv\(\)"
        r"|(gather|scatter|broadcast|recv)_object"
    )
    root = Path(__file__).parents[4]
    sources = [
        path
        for name in ("cluster", "core", "models", "sdk", "workers")
        for path in (root / name).rglob("*.py")
    ]
    found = {path.relative_to(root).as_posix() for path in sources if unpickles.search(path.read_text())}
    through_ray = {"cluster/controller/groups/group.py", "workers/rank.py"}  # an actor's argument
    through_ray |= {"cluster/controller/groups/restart.py"}
    # A lender's offer is an actor's result. NIXL carries only the tensors' bytes.
    through_ray |= {"workers/native/weights/rank_weights.py", "workers/native/weights/pickling.py"}
    assert found - through_ray == {"workers/vllm/executor.py"}


def test_no_salt_or_other_prefix_gives_a_page_the_same_name():
    first, second = [1, 2, 3, 4], [5, 6, 7, 8]
    (before, name), page = page_hashes(first + second, 4, b""), array("i", first).tobytes()
    # Salts that spell out what the second page is chained to, and prefixes with the same sum or the same low bytes.
    salts = [b"", b"a", before, page, root_hash(b"") + page, b"page" + root_hash(b"") + page]
    forged = [next(page_hashes(second, 4, salt)) for salt in salts]
    forged += [list(page_hashes(other + second, 4, b""))[1] for other in (first[::-1], [1 + 2**16, 2, 3, 4])]
    assert len({name, *forged}) == 1 + len(forged) and len(name) == 32

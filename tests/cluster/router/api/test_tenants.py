"""Tenants in the key file: their identity, limits and usage."""

import asyncio
import hashlib
import json
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import crossfeed
from crossfeed.cluster.cli.connection import read_key
from crossfeed.cluster.key_file import RateLimits, TenantConfig, read_keys
from crossfeed.cluster.router.api.auth import Authenticator, Permission
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.frontend import threadpool
from crossfeed.cluster.router.frontend.input_processor import InputProcessor
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.cluster.router.policy.rate_limiter import RateLimitError, TenantUsage
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.tenant import Tenant
from crossfeed.proto import inference_pb2 as pb
from tests.cluster.router.api.test_security import fetch
from tests.support.scripted import HANG, ScriptedBackend, api_server, ids, wait_for

KEYS = """\
tenant search weight=2.5 max_priority=3
tenant few    requests_per_minute=2
tenant small  tokens_per_minute=6
tenant narrow max_concurrency=1
secret-1 tenant=search
secret-2 tenant=search
secret-few tenant=few
secret-small tenant=small
secret-narrow tenant=narrow
secret-3
secret-4
"""


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "api").write_text(KEYS)
    with api_server(ScriptedBackend(), api_key_file=path) as front:
        yield front


def complete(front, key, **fields):
    return fetch(front, "/v1/completions", key, json.dumps({"prompt": [7, 8, 9], **fields}).encode())


def sample(name, **labels):
    return REGISTRY.get_sample_value(f"crossfeed_{name}", labels) or 0


def test_a_tenants_keys_share_its_weight_and_cache_and_any_other_key_is_alone(front, backend):
    for number in (1, 2, 3, 4):
        assert complete(front, f"secret-{number}")[0] == 200
    first, second, third, fourth = backend.opened
    assert first.tenant == second.tenant == Tenant("search", 2.5, 3)
    assert first.cache_salt == second.cache_salt
    assert len({each.tenant.name for each in backend.opened}) == 3
    assert len({each.cache_salt for each in backend.opened}) == 3
    assert third.tenant[1:] == fourth.tenant[1:] == (1, 0)


def test_usage_is_logged_and_counted_by_tenant_and_model_without_any_key(front, backend, caplog):
    def usage():
        kinds = ("prompt", "cached", "completion")
        return [sample("tenant_tokens_total", tenant="search", model="smol", kind=kind) for kind in kinds]

    caplog.set_level(logging.INFO, "crossfeed.requests")
    before = usage()
    reported = json.loads(complete(front, "secret-1", model="alias", n=2)[1])["usage"]
    assert [after - then for after, then in zip(usage(), before, strict=True)] == [3, 1, 8]
    assert (reported["prompt_tokens"], reported["completion_tokens"]) == (3, 8)
    wait_for(lambda: caplog.records)
    expected = {"tenant": "search", "model": "smol", "prompt_tokens": 3, "completion_tokens": 8}
    assert caplog.records[-1].fields.items() >= expected.items()

    complete(front, "secret-3")
    shown = fetch(front, "/metrics")[1] + str([record.fields for record in caplog.records])
    assert 'tenant="key-' in shown
    assert "secret" not in shown and hashlib.sha256(b"secret-3").hexdigest()[:8] not in shown


def test_the_log_counts_every_prompt_of_a_call(front, backend, caplog):
    caplog.set_level(logging.INFO, "crossfeed.requests")
    complete(front, "secret-1", prompt=[[7] * 100, [8] * 3], n=2)
    wait_for(lambda: caplog.records)
    assert caplog.records[-1].fields.items() >= {"prompt_tokens": 103, "cached_tokens": 2}.items()


def test_a_resumed_stream_counts_its_prompt_and_only_the_cache_hit_that_a_replica_reports(stub):
    def usage():
        kinds = ("prompt", "cached")
        return [sample("tenant_tokens_total", tenant="search", model="smol", kind=kind) for kind in kinds]

    def stream(**fields):
        request = pb.GenerateRequest(tokens={"ids": [7] * 200}, sampling={"n": 2})
        key = [("authorization", "Bearer secret-1")]
        return list(stub.GenerateStream(pb.GenerateStreamRequest(request=request, **fields), metadata=key))

    origin = stream()[0].origin
    origin.cached_tokens = 200
    before = usage()
    stream(resume=pb.Resume(origin=origin, choices=[pb.Progress(finished=True), pb.Progress()]))
    assert [after - then for after, then in zip(usage(), before, strict=True)] == [200, 1]


def test_a_cancelled_stream_is_counted_and_frees_its_concurrency(front, backend):
    backend.script = [ids(" one two"), HANG]
    with crossfeed.Client(front.address, api_key="secret-narrow", retries=0) as client:
        with client.stream("x") as stream:
            next(stream)
            with pytest.raises(crossfeed.CrossfeedError, match="max_concurrency=1"):
                client.generate("x")
        wait_for(lambda: sample("tenant_tokens_total", tenant="narrow", model="smol", kind="completion") == 2)
        assert client.generate("x", max_tokens=2).text == " one two"


@pytest.mark.parametrize(
    ("tenant", "limit", "served"), [("few", "requests_per_minute", 2), ("small", "tokens_per_minute", 1)]
)
def test_a_tenant_over_its_limit_gets_429_and_no_other_does(front, backend, tenant, limit, served):
    overloads = sample("rejected_requests_total")
    answers = [complete(front, f"secret-{tenant}") for _ in range(3)]
    assert [status for status, _ in answers] == [200] * served + [429] * (3 - served)
    assert limit in answers[-1][1] and len(backend.opened) == served
    assert complete(front, "secret-3")[0] == 200
    assert sample("tenant_rate_limited_total", tenant=tenant, limit=limit) == 3 - served
    assert sample("rejected_requests_total") == overloads


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tenants_take_turns_at_the_tokenizer(front, backend, stub, monkeypatch, protocol):
    def tokenize(processor, request, *arguments, **options):
        order.append(request.text[0])
        assert released.wait(60)
        return [5], None

    def send(key, text):
        if protocol == "http":
            return fetch(front, "/tokenize", key, json.dumps({"prompt": text}).encode())[0] == 200
        request = pb.TokenizeRequest(generate={"text": text})
        return bool(stub.Tokenize(request, metadata=[("authorization", f"Bearer {key}")]).token_ids)

    def on_one_thread(size, work):  # only tokenizing waits, so the order of arrival is known
        arrived.append(size)
        return threadpool.run_in_thread_if_large(2**30, work)

    order, arrived, released = [], [], threading.Event()
    monkeypatch.setattr(InputProcessor, "tokenize", tokenize)
    monkeypatch.setattr("crossfeed.cluster.router.frontend.async_llm.run_in_thread_if_large", on_one_thread)
    with ThreadPoolExecutor(7) as clients:
        try:
            answers = [clients.submit(send, "secret-3", "noisy") for _ in range(6)]
            wait_for(lambda: order and len(arrived) == 6)
            answers.append(clients.submit(send, "secret-4", "quiet"))
            wait_for(lambda: len(arrived) == 7)
            front.start(asyncio.sleep(0)).result()  # the loop has queued it
        finally:
            released.set()
    assert all(answer.result() for answer in answers) and "".join(order) == "nnqnnnn"


def test_work_whose_client_has_left_never_starts():
    async def leave_while_waiting():
        first, second, third = (
            asyncio.create_task(threadpool.run_in_thread_if_large(2**30, work))
            for work in (lambda: released.wait(60), lambda: ran.append("left"), lambda: ran.append("stayed"))
        )
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        released.set()
        await asyncio.gather(first, third)

    ran, released = [], threading.Event()
    asyncio.run(leave_while_waiting())
    assert ran == ["stayed"]


def test_an_overdrawn_token_limit_recovers_at_its_rate_and_the_hint_says_when():
    usage, limits = TenantUsage(), RateLimits(tokens_per_minute=600)
    usage.check("a", limits, now=1000)
    usage.add_tokens(899, limits, now=1000)
    with pytest.raises(RateLimitError) as refusal:
        usage.check("a", limits, now=1010)
    assert refusal.value.retry_seconds == 20
    usage.check("a", limits, now=1030)


def test_an_edit_changes_a_tenant_but_a_half_written_line_does_not(tmp_path):
    (path := tmp_path / "keys").write_text(KEYS)
    authenticator = Authenticator(ApiServerSettings(api_key_file=path))

    def tenant_after(text, settled):
        path.write_text(text)
        if settled:
            os.utime(path, (0, 0))
        authenticator._api.refresh()
        return authenticator.authenticate(Permission.INFER, "Bearer secret-1").tenant

    assert tenant_after("secret-1", settled=False).name == "search"
    assert tenant_after(KEYS.replace("2.5", "4"), settled=True).weight == 4
    with pytest.raises(SetupError, match="only API keys have tenants"):
        Authenticator(ApiServerSettings(admin_key_file=path))


def test_a_file_as_people_type_it_reads_like_a_clean_one(tmp_path):
    text = "\ufeffTenant  Search\tWeight = 2  # the web\r\n\r\nAbC#d== Tenant= SEARCH # new\r\n[old]\r\ntenant\r\na=b"
    (path := tmp_path / "keys").write_bytes(text.encode())
    search = TenantConfig(Tenant("search", 2))
    assert read_keys(path) == {"AbC#d==": search, "[old]": None, "tenant": None, "a=b": None}
    assert read_key(path) == "AbC#d=="


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("secret secret", "line 1 .* Only tenant=NAME may follow"),
        ("secret weight=2", "Only tenant=NAME may follow"),
        ("tenant a\nsecret tenant=b", "line 2 .* no line `tenant NAME` declares"),
        ("tenant a\nsecret tenant=a\nsecret", "another tenant to the key of line 2"),
        ("tenant a\ntenant A\nsecret", "declares a tenant again"),
        ("tenant secret\nsecret", "is a tenant's name"),
        ("tenant key-1\nsecret", "needs a tenant's name"),
        ("tenant a secret=1", "unknown setting"),
        ("tenant a weight=1 weight=2", "sets weight twice"),
        *((f"tenant a weight={value}", "must set weight") for value in ("0", "-1", "nan", "1,5", "1.000")),
        *(
            (f"tenant a tokens_per_minute={value}", "in digits alone")
            for value in ("0", "1.000", "1,000", "")
        ),
        ("tenant a", "has no key"),
    ],
)
def test_a_bad_line_is_named_but_never_quoted(tmp_path, text, message):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(SetupError, match=message) as error:
        read_keys(path)
    assert "secret" not in str(error.value).replace(str(path), "")

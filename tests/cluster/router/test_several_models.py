"""Two deployments behind one router, with real dispatchers and toy engines. Their models have the same id."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import crossfeed
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.metrics import DeploymentMetrics
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import admin_pb2
from crossfeed.proto.control_pb2 import ClusterView
from tests.cluster.router.api.test_security import fetch
from tests.cluster.router.live import LiveEngine, view_of
from tests.cluster.router.toy import undisturbed
from tests.support.scripted import SMOLLM, api_server, tokenizer_folder, wait_for

PROMPT = [10, 11, 12]


@pytest.fixture(scope="module")
def running():
    members = {}
    for name in "ab":
        metrics = DeploymentMetrics(CollectorRegistry())
        members[name] = RoutedDeployment(Dispatcher(metrics=metrics), f"{name}.example:1", metrics)
    with ExitStack() as stack:
        front = stack.enter_context(api_server(Deployments(list(members.values()))))
        front.members, front.engines = members, {name: LiveEngine(model=name) for name in members}
        for name, member in members.items():
            stack.callback(front.engines[name].stop)
            stack.callback(lambda member=member: front.start(member.backend.close()).result())
        front.client = lambda model="": stack.enter_context(
            crossfeed.Client(front.address, retries=0, model=model)
        )
        yield front


@pytest.fixture
def router(running):
    async def update(name, view):
        running.members[name].backend.update(view)

    def show(name, groups=1, names=None, wanted=1):
        addresses = [running.engines[name].server.address] * groups
        folder = str(tokenizer_folder(SMOLLM))
        view = view_of(*addresses, names=names or [name, f"{name}-alias"], folder=folder, vocab_size=49152)
        view.router_settings = json.dumps({"max_queued": 1})
        view.status.controller.MergeFrom(
            admin_pb2.ControllerStatus(connected=True, settled=True, decode_groups=wanted, change=ord(name))
        )
        running.start(update(name, view)).result()
        wait_for(lambda: not groups or running.members[name].backend.ready)

    running.show = show
    running.forget = lambda name: running.start(update(name, ClusterView())).result()
    for name in running.members:
        show(name)
    return running


def served_by(router, model):
    tokens = router.client(model).generate(PROMPT, timeout=30, max_tokens=4, ignore_eos=True).token_ids
    return next(name for name in "ab" if tokens == undisturbed(PROMPT, SamplingParams(4), name))


def scrape(router):
    families = list(text_string_to_metric_families(fetch(router, "/metrics")[1]))
    samples = [
        (s.name.removeprefix("crossfeed_"), *s.labels.values(), s.value) for f in families for s in f.samples
    ]
    assert len({family.name for family in families}) == len(families)
    assert len({sample[:-1] for sample in samples}) == len(samples), "Prometheus refuses a repeated series"
    return {sample[:-1]: sample[-1] for sample in samples}


def test_a_name_picks_its_deployment_and_every_view_shows_each(router, cli):
    before = scrape(router)
    assert [served_by(router, model) for model in ("a", "b", "b-alias", "")] == ["a", "b", "b", "a"]
    assert served_by(router, "b") == "b"
    with pytest.raises(crossfeed.NotFoundError, match="use a, a-alias, b, b-alias"):
        served_by(router, "c")
    listed = json.loads(fetch(router, "/v1/models")[1])["data"]
    assert [model["id"] for model in listed] == ["a", "a-alias", "b", "b-alias"]

    after = scrape(router)
    for key in [
        lambda m: ("generated_tokens_total", m),
        lambda m: ("tenant_tokens_total", "completion", m, "default"),
    ]:
        assert [after[key(model)] - before.get(key(model), 0) for model in "ab"] == [8, 12]
    assert {("kv_pages", model, "decode-0/0", "free") for model in "ab"} <= after.keys()

    at = f"--address={router.address}"
    assert [each["served_names"][0] for each in json.loads(cli("status", at, "--json")[1])] == ["a", "b"]
    assert json.loads(cli("status", at, "--json", "--model=b-alias")[1])["deployment"] == "b"
    assert all(f"{name}, {name}-alias: ready" in cli("status", at)[1] for name in "ab")


def test_one_models_outage_and_overload_leave_the_other_alone(router):
    router.show("a", groups=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served_by, router, "a")
        wait_for(lambda: scrape(router)["queued_requests", "a"] == 1)
        assert fetch(router, "/v1/completions", body=b'{"model": "a", "prompt": "x"}')[0] == 429
        assert served_by(router, "b") == "b" and fetch(router, "/readyz")[0] == 200
        metrics = scrape(router)
        assert [metrics[name, model] for name in ("ready", "rejected_requests_total") for model in "ab"] == [
            0,
            1,
            1,
            0,
        ]
        router.show("a")
        assert waiting.result() == "a"


def test_only_its_own_controller_hears_that_a_model_at_zero_has_a_request(router):
    router.show("b", groups=0, wanted=0)
    assert router.client("b").status().ready
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served_by, router, "b")
        wait_for(lambda: scrape(router)["queued_requests", "b"] == 1)
        assert [member.backend.take_traffic().held for member in router.members.values()] == [0, 1]
        router.show("b")
        assert waiting.result() == "b"


def test_a_controller_that_was_never_heard_makes_unknown_names_unavailable(router):
    router.forget("a")
    assert served_by(router, "b") == "b"
    with pytest.raises(crossfeed.UnavailableError, match="starting or unreachable"):
        served_by(router, "a")
    assert router.client().status().deployments == ["a.example:1", "b"]
    assert scrape(router)["controller_connected", "a.example:1"] == 0


def test_a_name_that_two_claim_goes_to_the_first_with_a_warning(router):
    router.show("b", names=["a"])
    assert served_by(router, "a") == "a"
    assert (
        "requests for a go to the deployment at a.example:1"
        in router.client("b.example:1").status().warnings[0]
    )
    assert scrape(router)["ready", "b.example:1"] == 1


def test_a_change_must_name_its_model_and_is_followed_even_through_a_new_name(router, cli, monkeypatch):
    plan = admin_pb2.ScaleResponse(plan={"steps": ["start decode-1"], "change": ord("b")})
    stubs = {name: SimpleNamespace(Scale=AsyncMock(return_value=plan)) for name in "ab"}
    for name, member in router.members.items():
        monkeypatch.setattr(member, "admin", partial(stubs.get, name))
    scale = partial(cli, "scale", f"--address={router.address}", "--decode=2", "--timeout=5s")
    code, _, error = scale()
    assert code == 1 and "serves a, b: name one" in error
    assert scale("--model=c")[0] == 1 and scale("--model=b-alias")[0] == 0
    assert [stub.Scale.call_count for stub in stubs.values()] == [0, 1]

    change = router.client("b").scale(decode=2)
    router.show("b", names=["renamed"])
    assert router.client("b").wait_until_settled(change, 5).deployment == "renamed"


@pytest.mark.parametrize("addresses", [["127.0.0.1:1", "127.0.0.1:1"], ["127.0.0.1:1,127.0.0.1:2"]])
def test_each_controller_is_given_once_and_alone(cli, addresses, monkeypatch):
    monkeypatch.setattr(sys.modules["crossfeed.cluster.cli.serve"], "capture_output", lambda log_format: None)
    code, _, error = cli("router", *(f"--controller={address}" for address in addresses))
    assert code == 1 and "--controller" in error

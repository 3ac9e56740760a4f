"""With `deterministic`, outputs in bfloat16 are the same bit for bit in any layout, and after a killed rank."""

import asyncio
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from benchmarks.shapes import write_quantized_shape
from crossfeed.core.eplb import first_placement
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.platform import CUDA
from crossfeed.workers.native import numerics
from tests.models.test_gpu_determinism import few_layers
from tests.support.determinism import OPTIONS, OUTPUT_TOKENS, PROMPTS
from tests.support.marks import exhaustive
from tests.support.published import PUBLISHED, RELATIVE_SHAPES
from tests.support.serving import CROSSFEED, Server, serving, wait_for
from tests.support.tiny import random_prompt
from tests.system.test_engine_layouts import KINDS_OF_STATE, PAGES, limits_for
from tests.workers.ranks import Group
from tests.workers.rig import Side, empty_rig, settings_for

LONG_OUTPUT = 40
BALANCED = ExpertOptions(redundant=4, rebalance_every=1, two_batch_overlap=True)


def logprobs_of(chunks):
    return [entry for chunk in chunks for entry in chunk.logprobs]


def verify_self(server, *flags):
    command = [*CROSSFEED, "verify", "--self", f"--address={server.address}", "--json", *flags]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=500)
    agree = json.loads(finished.stdout or "{}").get("agree")
    assert (finished.returncode, agree) in ((0, True), (1, False)), finished.stderr
    return agree


def kill_a_decode_rank(server):
    if pids := [rank.pid for rank in server.ranks("decode") if rank.pid]:
        with suppress(ProcessLookupError):
            os.kill(pids[-1], signal.SIGKILL)


def alone_and_with_a_killed_rank(server, prompts, output_tokens):
    """The outputs one at a time, and together while the decode group loses a rank. It has no peer to take over."""

    def stream(index):
        return server.client.stream(
            prompts[index], max_tokens=output_tokens, ignore_eos=True, timeout=500, **OPTIONS[index]
        )

    def read(index):
        seen = []
        for chunk in stream(index):
            seen.append(chunk)
            if index == 0 and len(logprobs_of(seen[:-1])) < 4 <= len(logprobs_of(seen)):
                kill_a_decode_rank(server)
        return seen

    alone = [logprobs_of(stream(index)) for index in range(len(prompts))]
    for _ in range(5):  # on a busy machine, the streams may end before the kill
        with ThreadPoolExecutor(len(prompts)) as threads:
            together = list(threads.map(read, range(len(prompts))))
        if failed_over := any(chunks[-1].summary.route.failovers for chunks in together):
            break
    assert failed_over
    assert all(len(output) == output_tokens for output in alone)
    return alone, list(map(logprobs_of, together))


def differences_under_arrivals(model, device, deterministic, requests, output_tokens, decode="2x1", **keys):
    """Where outputs differ between a plain rank that serves one at a time, and a busy cluster that loses a rank."""
    prompts = [
        random_prompt(128 * (seed % 5), 0) + 2 * random_prompt(5 + seed, seed) for seed in range(requests)
    ]
    flags = "--device", device, "--dtype", "bfloat16"
    common = {
        "deterministic": deterministic,
        "limits__max_context": 1024,
        "limits__max_running": 32,
        "limits__max_step_tokens": 256,
        "cache__max_tokens": max(1024, 40 * requests),
    }
    busy = {
        "speculation__method": "ngram",
        "speculation__min_acceptance": 0,
        "router__remote_prefill": "always",
    }

    def read(server, seed, delay=0):
        time.sleep(delay)
        options = OPTIONS[seed % len(OPTIONS)] | {
            "seed": seed,
            "max_tokens": output_tokens,
            "ignore_eos": True,
        }
        return list(server.client.stream(prompts[seed], timeout=500, **options))

    with (
        Server(model, *flags, "--prefill", "0", cache__prefix_caching=False, **common) as plain,
        Server(model, *flags, "--prefill", "1x1", "--decode", decode, **common | busy | keys) as cluster,
    ):
        plain.wait_until_ready()
        alone = [logprobs_of(read(plain, seed)) for seed in range(requests)]
        cluster.wait_until_ready()
        with ThreadPoolExecutor(requests) as threads:
            reads = [threads.submit(read, cluster, seed, 0.01 * seed) for seed in range(requests)]
            [victim, *_] = wait_for(
                lambda: [
                    rank
                    for rank in cluster.ranks("decode")
                    if rank.running and rank.preemptions and rank.draft_tokens
                ],
                what="a rank that has preempted and drafted",
            )
            os.kill(victim.pid, signal.SIGKILL)
        together = [each.result() for each in reads]
    summaries = [chunks[-1].summary for chunks in together]
    assert any(each.route.failovers for each in summaries) and any(
        each.usage.cached_tokens for each in summaries
    )
    assert all(len(output) == output_tokens for output in alone)
    differences = (
        [
            index
            for index, (one, other) in enumerate(zip(expected, logprobs_of(chunks), strict=True))
            if one != other
        ]
        for expected, chunks in zip(alone, together, strict=True)
    )
    return [f"request {seed} from token {indices[0]}" for seed, indices in enumerate(differences) if indices]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("deterministic", "requests"), [(True, 100), exhaustive(False, 24)])
def test_arrivals_with_prefix_hits_preemptions_drafts_and_a_killed_rank(tiny, deterministic, requests):
    """On two ranks that rebalance at every step."""
    eplb = {"experts__redundant": 4, "experts__rebalance_every": 1}
    differences = differences_under_arrivals(
        tiny("granite"), "cpu", deterministic, requests, 256, "1x2", **eplb
    )
    assert bool(differences) != deterministic, differences


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("shape", [name for name in PUBLISHED | RELATIVE_SHAPES if name != "granite-1b"])
def test_arrivals_on_a_gpu_with_a_published_shape(tmp_path, shape):
    folder = write_quantized_shape(few_layers(shape), tmp_path, CUDA.device)
    CUDA.empty_cache()
    assert differences_under_arrivals(folder, "cuda", True, requests=100, output_tokens=256) == []


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("device", "deterministic"),
    [("cpu", True), exhaustive("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
def test_a_cluster_that_rebalances_at_every_step_and_loses_a_rank(tiny, device, deterministic):
    """A resumed request's tokens, which two ranks had decoded, are prefilled on one."""
    with serving(
        tiny("deepseek_v3"),
        *("--device", device, "--dtype", "bfloat16", "--prefill", "1x1", "--decode", "1x2"),
        deterministic=deterministic,
        router__remote_prefill="always",
        experts__redundant=4,
        experts__rebalance_every=1,
        limits__max_step_tokens=100,
        limits__max_context=384,
        cache__max_tokens=4096,
    ) as server:
        assert verify_self(server, "--max-tokens=4") == deterministic
        alone, disturbed = alone_and_with_a_killed_rank(server, PROMPTS[:2], LONG_OUTPUT)
        assert (alone == disturbed) == deterministic


def settings(folder, family, **changes):
    return settings_for(folder, limits_for(family), **{"dtype": "bfloat16", "deterministic": True} | changes)


async def output_of(rig, index, **options):
    with rig.open(PROMPTS[index], OUTPUT_TOKENS, **OPTIONS[index] | options) as stream:
        deltas = [delta async for delta in stream]
    return [
        pair for delta in deltas for pair in zip(delta.token_ids, delta.logprobs, strict=True)
    ], stream.request


def _has_moved_experts(worker):
    redundant = worker._settings.experts.redundant
    return any(
        (layer.placement != first_placement(layer.counts.shape[1], redundant, len(layer.placement))).any()
        for layer in worker.model.expert_layers
    )


# The reference's layout, then prefill's and decode's, and their EP options.
TP_2, TP_3, ONE = Layout(tp_size=2), Layout(tp_size=3), Layout()
LAYOUTS = {
    "data": (ONE, Layout(dp_size=2), Layout(dp_size=4), BALANCED),
    "pipeline": (ONE, Layout(pp_size=2), Layout(dp_size=2, pp_size=2), ExpertOptions()),
    "context": (ONE, Layout(cp_size=2), ONE, ExpertOptions()),
    "tensor 2": (TP_2, TP_2._replace(pp_size=2), TP_2._replace(dp_size=2), ExpertOptions()),
    "tensor 3": (TP_3, TP_3, TP_3, ExpertOptions()),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        *((family, name) for family in KINDS_OF_STATE for name in ("data", "pipeline", "tensor 2")),
        ("deepseek_v3", "context"),
        ("deepseek_v32", "context"),
        ("deepseek_v3", "tensor 3"),
    ],
)
def test_layouts_of_one_tp_size_agree(tiny, family, layouts):
    reference, prefill, decode, experts = LAYOUTS[layouts]
    plain = settings(tiny(family), family)
    split = replace(plain, experts=experts, limits=replace(plain.limits, max_step_tokens=71))

    async def main():
        async with empty_rig() as rig:
            groups = [
                Group("decode-0", plain, reference),
                Group("prefill", split, prefill),
                Group("decode-1", split, decode),
            ]
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda group: group.start(PAGES), list(map(rig.own, groups))))
            await rig.show(groups[0])
            alone = [(await output_of(rig, index))[0] for index in range(len(PROMPTS))]
            await rig.show(*groups[1:], remote_prefill="always")
            together = await asyncio.gather(*(output_of(rig, index) for index in range(len(PROMPTS))))
            assert [output for output, _ in together] == alone
            assert all(request.route.kv_transfer_bytes for _, request in together)
            assert groups[2].ask(0, "apply", _has_moved_experts) == bool(experts.rebalance_every)

    asyncio.run(main())


def test_a_prefix_from_host_memory_changes_nothing(tiny):

    async def main():
        async with empty_rig() as rig:
            with_host = settings(tiny("deepseek_v3"), "deepseek_v3", host_tier=HostSize(16, 0))
            await rig.show(rig.own(Side("decode", rig, with_host, pages=4)))
            first, _ = await output_of(rig, 1)
            await rig.generate(random_prompt(500), 1)  # takes every page of the device
            again, request = await output_of(rig, 1)
            assert request.cached_tokens == 128 and again == first

    asyncio.run(main())


@pytest.mark.parametrize("field", ["deterministic", "kind of device"])
def test_groups_that_would_not_agree_share_no_pages(tiny, monkeypatch, field):
    """Even if a router pairs them, which the controller's view does not let it."""

    async def main():
        async with empty_rig() as rig:
            decode = rig.own(Side("decode", rig, settings(tiny("granite"), "granite"), PAGES))
            monkeypatch.setattr(numerics, "instruction_set", lambda: "other instructions")
            other = settings(tiny("granite"), "granite", deterministic=field != "deterministic")
            prefill = rig.own(Side("prefill", rig, other, PAGES))
            await rig.show(prefill, decode)
            with pytest.raises(RequestError, match=f"prefill and decode differ in {field}"):
                await output_of(rig, 0)

    asyncio.run(main())


def _pretend_another_cpu(worker):
    numerics.instruction_set = lambda: "other instructions"


@pytest.mark.exhaustive
def test_a_group_on_two_kinds_of_cpu_is_refused(tiny):
    group = Group("decode", settings(tiny("granite"), "granite"), Layout(dp_size=2))
    try:
        group.ask(1, "apply", _pretend_another_cpu)
        with pytest.raises(SetupError, match="deterministic: a group's ranks need one kind of CPU"):
            group.load()
    finally:
        group.stop()

"""Real engines whose ranks share one GPU: NCCL, DeepEP and NIXL, with decode steps in graphs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.models.parallel import expert_group, node_capabilities, two_batch_overlap
from tests.models.experts.machines import DEEPEP_MODES
from tests.support.cases import cases_for
from tests.support.oracle import Oracle
from tests.support.quantised import FORMATS, write_quantised
from tests.support.serving import serving
from tests.support.tiny import random_prompt, write_checkpoint
from tests.system.test_engine_layouts import LAYOUTS, PAGES, check_both_ways, limits_for
from tests.system.test_experts import placements
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
PLAIN = ExpertOptions()
EVERYTHING = ExpertOptions(two_batch_overlap=True, redundant=2, rebalance_every=1)
PROMPTS = [random_prompt(length) for length in (150, 40, 9, 2)]
ANSWER = 8  # tokens


def prepare(rank, site_changes):
    """Even the smallest graphs then hold two halves."""
    two_batch_overlap.FEWEST_TOKENS = 2
    expert_group.detect_node_capabilities = lambda *arguments: node_capabilities.detect_node_capabilities(
        *arguments
    )._replace(**site_changes)


def start(rig, name, layout, settings, site_changes=()):
    group = rig.own(Group(name, settings, LAYOUTS[layout]))
    group.ask_all("apply", prepare, dict(site_changes))
    group.start(PAGES)
    group.first_placements = group.ask_all("apply", placements)
    return group


def experts_moved(group):
    return group.ask_all("apply", placements) != group.first_placements


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("granite", "tensor 2", "pipeline 2"),
        ("deepseek_v3", "tensor 2", "data 2"),
        ("deepseek_v32", "context 2", "data 2"),
        ("deepseek_v4", "pipeline 2", "tensor 2"),
        ("minimax_m3", "data 2", "tensor 2"),
    ],
)
def test_each_layout_prefills_for_the_other(tiny, oracle, family, prefill, decode):
    """Ranks that share experts overlap, and rebalance at every step."""
    folder = tiny(family)

    def start_one(rig, name, layout):
        experts = PLAIN if layout == "pipeline 2" else EVERYTHING
        settings = settings_for(folder, limits_for(family), platform=DEVICE, experts=experts)
        return start(rig, name, layout, settings)

    async def main():
        async with empty_rig() as rig:
            with ThreadPoolExecutor() as threads:
                groups = threads.map(start_one, [rig] * 2, ("prefill", "decode"), (prefill, decode))
                cases = cases_for(oracle(family))
            first, second = groups
            await check_both_ways(rig, cases, first, second)
            assert experts_moved(first) or experts_moved(second)

    asyncio.run(main())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The narrowest model that DeepEP's low-latency kernels take."""
    changes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 1}
    changes |= {"num_hidden_layers": 2, "intermediate_size": 128, "num_local_experts": 8}
    return write_checkpoint("granite", tmp_path_factory.mktemp("wide"), num_experts_per_tok=4, **changes)


def check_within_rounding(folder, answers, tolerance=0.1):
    """Each answer is tokens and their logprobs. Rounding may flip a choice of expert, hence the mean.

    bfloat16 gives about 0.05, and FP8 products up to 0.2.
    """
    judge, errors = Oracle(folder), []
    for prompt, (tokens, logprobs) in zip(PROMPTS, answers, strict=True):
        errors.append(judge.logprobs(prompt, tokens)[range(ANSWER), tokens] - torch.tensor(logprobs))
    assert torch.cat(errors).abs().mean() < tolerance


def answers_through(mode, folder, limits, experts, **changes):
    if mode != "nccl":
        pytest.importorskip("deep_ep")
    experts = experts._replace(all_to_all="torch" if mode == "nccl" else "deepep")
    settings = settings_for(folder, limits, platform=DEVICE, dtype="bfloat16", experts=experts, **changes)

    async def answer(rig, prompt):
        with rig.open(prompt, ANSWER) as stream:
            return await rig.read(stream)

    async def main():
        async with empty_rig() as rig:
            group = start(rig, "decode", "data 2", settings, DEEPEP_MODES.get(mode, {}))
            assert group.started.all_to_all.startswith("torch" if mode == "nccl" else f"deepep 1, {mode}")
            await rig.show(group)
            alone = await answer(rig, PROMPTS[0])  # while the other rank has nothing to do
            together = await asyncio.gather(*(answer(rig, prompt) for prompt in PROMPTS[1:]))
            assert experts_moved(group) == bool(experts.rebalance_every)
            return [alone, *together]

    return asyncio.run(main())


@pytest.mark.parametrize(
    "experts", [PLAIN, EVERYTHING._replace(fp8_dispatch=True)], ids=["plain", "fp8-overlap-rebalance"]
)
@pytest.mark.parametrize("mode", ["nccl", *DEEPEP_MODES])
def test_a_whole_model_through_each_back_end(wide, mode, experts):
    check_within_rounding(wide, answers_through(mode, wide, limits_for("granite"), experts))


@pytest.mark.parametrize(
    ("form", "experts"),
    [
        ("v3-fp8", PLAIN),
        ("v3-fp8", ExpertOptions(fp8_dispatch=True)),
        ("v32-fp8-e8m0", EVERYTHING._replace(fp8_dispatch=True)),
    ],
    ids=["plain", "fp8", "pow2-scales-fp8-overlap-rebalance"],
)
@pytest.mark.parametrize("mode", ["nccl", *DEEPEP_MODES])
def test_fp8_products_through_each_back_end(tmp_path, mode, form, experts):
    """The experts are few, so that the prompts give each enough rows for DeepGEMM, where that is installed."""
    sizes = {
        "hidden_size": 2048,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
    }
    source = write_checkpoint("deepseek_v3", tmp_path, n_routed_experts=4, n_group=1, topk_group=1, **sizes)
    folders = write_quantised(FORMATS[form], source, tmp_path)
    limits = replace(limits_for("deepseek_v3"), max_running=64)
    answers = answers_through(mode, folders.quantised, limits, experts, fp8=Fp8Options(products=True))
    check_within_rounding(folders.plain, answers, tolerance=0.35)


@pytest.mark.parametrize("mode", DEEPEP_MODES)
def test_a_deterministic_model_has_one_ranks_bits_through_deepep(wide, mode):
    """With EPLB, overlap and graphs. With low-latency kernels, the prompts' steps still take the others."""
    pytest.importorskip("deep_ep")
    plain = settings_for(wide, limits_for("granite"), platform=DEVICE, dtype="bfloat16", deterministic=True)
    with_deepep = replace(plain, experts=EVERYTHING._replace(all_to_all="deepep"))

    async def answer(rig, prompt):
        with rig.open(prompt, 5 * ANSWER) as stream:
            return await rig.read(stream)

    async def main():
        async with empty_rig() as rig:
            with ThreadPoolExecutor() as threads:
                starting = threads.submit(start, rig, "decode-1", "data 2", with_deepep, DEEPEP_MODES[mode])
                await rig.show(rig.own(Group("decode-0", plain, Layout())).start(PAGES))
            alone = [await answer(rig, prompt) for prompt in PROMPTS]
            await rig.show(group := starting.result())
            assert group.started.all_to_all.startswith(f"deepep 1, {mode}")
            assert await asyncio.gather(*(answer(rig, prompt) for prompt in PROMPTS)) == alone
            await rig.until_no_page_is_held()
            assert experts_moved(group) and any(rank.graph_steps for rank in rig.ranks("decode-1"))

    asyncio.run(main())


def test_a_cluster_serves_through_deepep(wide):
    pytest.importorskip("deep_ep")
    with serving(
        wide,
        *("--device", DEVICE, "--dtype", "bfloat16", "--prefill", "0", "--decode", "1x2"),
        decode__all_to_all="deepep",
        cache__page_size=128,
        cache__max_tokens=PAGES * 128,
        limits__max_context=512,
        limits__max_running=4,
        limits__max_step_tokens=100,
    ) as server:
        assert server.client.status().groups[0].all_to_all.startswith("deepep")

        def answer(prompt):
            whole = server.client.generate(prompt, max_tokens=ANSWER, temperature=0, logprobs=0)
            return whole.token_ids, [entry.chosen.logprob for entry in whole.logprobs]

        with ThreadPoolExecutor() as threads:
            check_within_rounding(wide, list(threads.map(answer, PROMPTS)))

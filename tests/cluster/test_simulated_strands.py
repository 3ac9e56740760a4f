from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.simulator.estimate import Estimated
from crossfeed.cluster.simulator.search import Search
from crossfeed.core.layout import Layout
from tests.support.published import PUBLISHED
from tests.support.simulated import deployment, traffic
from tests.support.tiny import write_config


def test_strands_shorten_a_long_prompt_and_are_tried_for_prefill_alone(tmp_path):
    asked = deployment(
        prefill="1x4",
        prefill__context_parallel=4,
        autoscaling__targets="{ttft_p95: 2s}",
        autoscaling__max_gpus=8,
    )
    asked = asked.model_copy(update={"model": str(write_config(tmp_path, PUBLISHED["deepseek-v2-lite"]))})
    hardware = Estimated(asked, find_gpu("h200"))
    alone, shared = (
        hardware.profile(layout).costs.seconds(8192, 8192 * 100_000, 0, 0)
        for layout in (Layout(), asked.prefill.layout)
    )
    assert 3 < alone / shared < 4

    found = Search(asked, traffic((100, 0.05, 120_000, 2)), hardware).cheapest()
    assert found.colocated is None
    assert (
        found.split.deployment.prefill.context_parallel,
        found.split.deployment.decode.context_parallel,
    ) == (4, 1)

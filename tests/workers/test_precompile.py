"""The warm-up in which no kernel runs. `test_kernels_compile` checks that it meets every one."""

import torch

from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels, warm_up


class CountingRank(SingleRank):
    dispatches = 0

    def dispatch(self, *arguments):
        self.dispatches += 1
        return super().dispatch(*arguments)


def test_no_token_is_dispatched_until_the_real_warm_up(tiny):
    all_to_all = CountingRank()
    model = Checkpoint(tiny("granite")).load("float32", CPU.device, all_to_all)
    pool = StatePool(StateLayout(model.states, 16), 0, CPU.device, rings=1)
    runner = DriverRunner(model, pool, SchedulerLimits(16, 16, 2, 4), CPU)

    precompile_kernels(runner, ranks=1)
    assert all_to_all.dispatches == 0
    warm_up(runner, ranks=1)
    assert all_to_all.dispatches > 0


def test_indices_that_no_kernel_wrote_are_valid():
    from crossfeed.models.kernels.triton.precompile import compiling_only

    like = torch.ones(3, dtype=torch.int32)

    def unwritten():
        return torch.cat([torch.empty(3, dtype=torch.int32), torch.empty_like(like), like.new_empty(3)])

    torch.use_deterministic_algorithms(True)  # which fills new memory with the largest value
    try:
        with compiling_only():
            inside = unwritten()
        assert not inside.any() and unwritten().all()
    finally:
        torch.use_deterministic_algorithms(False)

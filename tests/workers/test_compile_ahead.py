"""The warm-up in which no kernel runs. `test_kernels_compile` checks that it meets every one."""

import torch

from crossfeed.core.limits import SchedulerLimits
from crossfeed.core.state import StateLayout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CPU
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner import Runner
from crossfeed.workers.native.warm_up import compile_ahead, warm_up


class CountingRank(SingleRank):
    dispatches = 0

    def dispatch(self, *arguments):
        self.dispatches += 1
        return super().dispatch(*arguments)


def test_no_token_is_dispatched_until_the_real_warm_up(tiny):
    all_to_all = CountingRank()
    model = Checkpoint(tiny("granite")).load("float32", CPU.device, all_to_all)
    pool = StatePool(StateLayout(model.states, 16), 0, CPU.device, rings=1)
    runner = Runner(model, pool, SchedulerLimits(16, 16, 2, 4), CPU)

    compile_ahead(runner, ranks=1)
    assert all_to_all.dispatches == 0
    warm_up(runner, ranks=1)
    assert all_to_all.dispatches > 0


def test_indices_that_no_kernel_wrote_are_valid():
    from crossfeed.models.kernels.triton.ahead import compiling_only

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

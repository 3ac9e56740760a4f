"""A collective ends at an abort, though its peer neither joins it nor closes its connections."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from crossfeed.core.layout import Layout
from tests.workers.ranks import Group
from tests.workers.rig import settings_for


def abort_a_barrier(rank):
    barrier = ThreadPoolExecutor().submit(rank._groups.barrier)
    with pytest.raises(TimeoutError):
        barrier.result(0.5)
    rank._groups.abort()
    return type(barrier.exception(20))


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1])  # one has accepted the connection, and the other made it
def test_an_abort_ends_a_collective_whose_peer_is_silent(tiny, rank):
    group = Group("decode", settings_for(tiny("granite")), Layout(2))
    try:
        assert group.load().ask(rank, "apply", abort_a_barrier) is RuntimeError
    finally:
        group.stop()

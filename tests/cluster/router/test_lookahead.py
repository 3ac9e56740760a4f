"""With a draft model, a page's hash covers the token after it, for routers as for replicas."""

import pytest

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.speculation import SpeculativeConfig


@pytest.mark.parametrize(("method", "shared"), [("ngram", 2), ("mtp", 1)])
def test_a_router_names_the_pages_that_a_replica_caches(method, shared):
    speculation, prompt = SpeculativeConfig(method, 3, 4), list(range(9))
    scheduler = Scheduler(SchedulerLimits(4, 20, 4, 64, speculation=speculation), pages=5)
    scheduler.add(EngineRequest(0, prompt, 9, SamplingParams(1)))
    scheduler.commit(scheduler.plan(), [7], {})
    cached = [change.key for change in scheduler.take_outputs().cache_changes]

    assert Prefix(prompt, b"")[4, speculation.lookahead] == cached
    assert len(set(Prefix([*prompt[:8], 99], b"")[4, speculation.lookahead]) & set(cached)) == shared

"""The loop of a rank that has no scheduler."""

from crossfeed.core.pulse import Pulse
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.workers.native.crew import Leader
from crossfeed.workers.native.host_memory import HostCopy, HostMemory
from crossfeed.workers.native.meter import StepMeter
from crossfeed.workers.native.stage import Stage
from crossfeed.workers.native.step import Step
from crossfeed.workers.transfer.puller import Puller


class Follower:
    def __init__(
        self, stage: Stage, experts: ExpertGroup, puller: Puller, host_memory: HostMemory, leader: Leader
    ) -> None:
        self._stage = stage
        self._experts = experts
        self.puller = puller
        self._host_memory = host_memory
        self._leader = leader
        self._meter = StepMeter()

    def run(self) -> None:
        """Returns only by raising."""
        for order in self._leader.orders():
            if isinstance(order, Step):
                self._meter.begin()
                self._stage.follow(order)
                self._experts.after_step()
                self._meter.rest()
            elif isinstance(order, HostCopy):
                self._host_memory.copy(order)
            else:
                self.puller.pull(order)

    def pulse(self) -> Pulse:
        return self._meter.pulse()

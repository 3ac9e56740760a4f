"""The loop of a rank that has no scheduler."""

from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.workers.native.kv.cpu_offload import HostCopy, HostMemory
from crossfeed.workers.native.runner.model_runner import ModelRunner
from crossfeed.workers.native.runner.step import Step
from crossfeed.workers.native.step_broadcast import LeaderChannel
from crossfeed.workers.native.step_meter import StepMeter
from crossfeed.workers.transfer.puller import Puller


class Follower:
    def __init__(
        self,
        stage: ModelRunner,
        experts: ExpertGroup,
        puller: Puller,
        host_memory: HostMemory,
        leader: LeaderChannel,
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

    def pulse(self) -> Heartbeat:
        return self._meter.pulse()

"""One seeded history of a small cluster: any order of messages, with losses, cancels, crashes and operations."""

import random
from collections import Counter

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import KVEvents, KVTransferMessage, ReplicaUpdate
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.tenant import Tenant
from crossfeed.core.scheduler.sequence import SequenceStatus
from tests.cluster.router.toy import VOCABULARY, undisturbed
from tests.cluster.router.world import World, check_output

TENANTS = [Tenant("a"), Tenant("a"), Tenant("b", weight=3), Tenant("c", max_priority=1)]


class Chaos:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.world = World(
            routers=rng.choice([1, 1, 2]),
            remote_prefill=rng.choice(["auto", "auto", "always", "always", "never"]),
            local_prefill_tokens=rng.choice([0, 6]),
            max_prefill_backlog=rng.choice([10, 1000]),
            max_wait=1e6,
            peer_pull="always" if seed % 3 == 0 else "never",
        )
        self.shape = {"pages": rng.choice([12, 16, 64]), "max_running": rng.choice([1, 2, 4])}
        self.shape["host_pages"] = [0, 0, 6, 40][seed % 4]
        self.shape["overlap"] = seed % 5 > 0
        self.stems = [rng.choices(range(VOCABULARY), k=12) for _ in range(2)]
        self.requests = {}  # to their cores
        self.abandoned, self.paused = set(), []
        self.losses = 0
        self.seen = Counter()
        for role in ["prefill", "decode", *rng.choices(["prefill", "decode"], k=rng.randint(0, 2))]:
            self._add_group(role)

    def play(self):
        """Returns what happened, counted."""
        world, rng = self.world, self.random
        world.run()
        world.tamper = self._tamper
        events = [self._arrive] * 7 + rng.choices(self._disturbances(), k=rng.randint(1, 6))
        rng.shuffle(events)
        for event in events:
            event()
            for _ in range(rng.choice([0, 3, 10, 30])):
                if actions := world.actions():
                    rng.choice(actions)()
        self._heal()
        self._check()
        return self.seen

    def _disturbances(self):
        return [
            *(self._kill, self._cut, self._fail_read, self._free_source) * 2,
            *(self._kill_router, self._cancel, self._pause, self._drain, self._switch, self._wait),
        ]

    def _arrive(self):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randint(0, 12)] + rng.choices(
            range(VOCABULARY), k=rng.randint(1, 14)
        )
        sampling = SamplingParams(
            max_tokens=rng.choice([1, 2, 5, 12]),
            stop_token_ids=frozenset(rng.sample(range(VOCABULARY), 2)),
            logprobs=rng.choice([None, 0]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        self._open(prompt, sampling, priority=rng.choice([0, 0, 1]), tenant=rng.choice(TENANTS))

    def _open(self, prompt, sampling, **fields):
        router = self.random.randrange(len(self.world.cores))
        core = self.world.cores[router]
        if core in self.world.behind and not core._registry.models:
            self.world._show_view(core)
        self.requests[self.world.open(prompt, sampling=sampling, router=router, **fields)] = core

    def _add_group(self, role):
        self.world.add_group(f"{role}-{len(self.world.specs)}", self.random.choice([1, 1, 2]), **self.shape)

    def _tamper(self, message):
        if self.random.random() > 0.03:
            return [message]
        if isinstance(message, KVTransferMessage):
            self.seen["lost or repeated handoff"] += 1
            return self.random.choice([[], [message, message]])
        if isinstance(message, ReplicaUpdate) and not message.kv_events.empty:
            self.seen["lost KV events"] += 1
            return [message._replace(kv_events=KVEvents(message.kv_events.sequence_number))]
        return [message]

    def _kill(self):
        self.losses += 1
        self.world.kill(self.random.choice(list(self.world.nodes.values())))
        if self.random.random() < 0.5:
            self._replace_failed_groups()

    def _cut(self):
        if self.world.wires:
            self.losses += 1
            self.random.choice(self.world.wires).cut = True

    def _fail_read(self):
        world = self.world
        for _ in range(30):
            if reading := [
                node for node in world.nodes.values() if node.engine.transport.reads and not node.engine.dead
            ]:
                self.seen["failed read"] += 1
                return world.end_read(reading[0], reading[0].engine.transport.reads[0], fails=True)
            if actions := world.actions():
                self.random.choice(actions)()

    def _free_source(self):
        """Prefill lets go of a prompt's pages too soon, and tells nobody."""
        for _ in range(60):
            for node in self.world.nodes.values():
                for request_id, sequence in node.engine.scheduler._sequences.items():
                    if (
                        sequence.status is SequenceStatus.HOLDING and not sequence.pins
                    ):  # its last chunk has ended
                        self.seen["freed too soon"] += 1
                        node.engine.cancel(request_id)
                        return self.world._stir(node)
            if actions := self.world.actions():
                self.random.choice(actions)()

    def _kill_router(self):
        """Its clients resume on another, as the SDK does."""
        core = self.random.choice(self.world.cores)
        self.world.kill_router(core)
        self.world.add_router()
        for request in [request for request in core.requests if request not in self.abandoned]:
            self.abandoned.add(request)
            self.seen["resumed on another router"] += 1
            self._open(request.prompt, request.sampling, output_ids=list(request.output_ids))

    def _some_request(self):
        requests = [request for core in self.world.cores for request in core.requests]
        return self.random.choice(requests) if requests else None

    def _cancel(self):
        if request := self._some_request():
            self.seen["cancelled"] += 1
            self.abandoned.add(request)
            self.requests[request].abort(request)
            self.world.flush(self.requests[request])

    def _pause(self):
        if (request := self._some_request()) and self.requests[request].pause(request):
            self.seen["paused"] += 1
            self.paused.append(request)
            self.world.flush(self.requests[request])

    def _some_group(self):
        specs = [spec for spec in self.world.specs.values() if spec.state is not GroupState.FAILED]
        return self.random.choice(specs)

    def _drain(self):
        self.world.change(self._some_group().name, state=GroupState.DRAINING)

    def _switch(self):
        spec = self._some_group()
        role = Role.DECODE if spec.role is Role.PREFILL else Role.PREFILL
        self.world.change(spec.name, role=role, state=GroupState.READY)

    def _wait(self):
        self.world.pass_time(self.random.choice([0.1, 11, 61]))

    def _replace_failed_groups(self):
        world = self.world
        for spec in list(world.specs.values()):
            nodes = [world.nodes[address] for address in spec.addresses]
            if spec.state is not GroupState.FAILED and any(node.engine.dead for node in nodes):
                for node in nodes:
                    world.kill(node)
                world.change(spec.name, state=GroupState.FAILED)
                self._add_group(spec.role)

    def _heal(self):
        world = self.world
        self._replace_failed_groups()
        for role in Role:
            if not any(spec.role is role and spec.state is GroupState.READY for spec in world.specs.values()):
                self._add_group(role)
        for request in self.paused:
            if (core := self.requests[request]) in world.cores:
                core.resume(request, world.now)
                world.flush(core)
        world.run(choose=self.random.choice)
        world.tamper = lambda message: [message]
        for _ in range(30):  # only time shows that a handoff was lost
            if any(core.requests for core in world.cores):
                world.pass_time(61)
                world.run(choose=self.random.choice)

    def _check(self):
        self.world.check_nothing_is_left()
        for node in self.world.nodes.values():
            self.seen["fetched from a peer"] += node.engine._receiver.tokens_from_peers > 0
            self.seen["back from host memory"] += node.engine.scheduler.load().tokens_from_host > 0
        for request in self.requests:
            expected = undisturbed(request.prompt, request.sampling)
            assert request.output_ids == expected[: len(request.output_ids)]
            if request.sampling.logprobs is not None:
                assert [-entry.chosen for entry in request.logprobs] == request.output_ids[
                    request.num_resumed :
                ]
            if request in self.abandoned:
                continue
            assert self.world.times_ended[request] == 1
            if isinstance(request.outcome, RequestError):  # only as a poison request
                assert request.outcome.code is ErrorCode.INTERNAL and 2 <= request.lost_groups <= self.losses
                self.seen["failed as poison"] += 1
                continue
            check_output(request)
            assert (request.cached_tokens or 0) <= len(request.prompt)
            if request.sampling.prompt_logprobs is not None and not request.num_resumed:
                assert [-entry.chosen for entry in request.prompt_logprobs] == list(
                    range(1, len(request.prompt))
                )
            self.seen.update(finished=1, failovers=request.failovers, transferred=request.transfer_bytes > 0)


def play(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Chaos(seed).play()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    kinds = [
        "failovers",
        "transferred",
        "fetched from a peer",
        "cancelled",
        "paused",
        "failed read",
        "freed too soon",
        "resumed on another router",
    ]
    assert all(
        seen[kind] > len(seeds) / 20 for kind in [*kinds, "lost or repeated handoff", "lost KV events"]
    ), seen
    assert seen["failed as poison"] < seen["finished"] / 200
    return seen

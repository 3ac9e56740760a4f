"""Routers and replicas without processes, threads or a clock. Whoever drives it decides what happens next."""

import random
from collections import deque
from functools import partial
from itertools import count

from crossfeed.cluster.deployment.operations import RouterSection
from crossfeed.cluster.router.policy.replica_registry import GroupSpec, ReplicaRegistry, ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol import wire
from crossfeed.core.protocol.events import CacheTier, RouterLoad
from crossfeed.core.protocol.roles import Capability, GroupState, Role
from crossfeed.core.protocol.router_sessions import RouterSessions
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.workers.server import apply_command
from tests.cluster.router.toy import PAGE_SIZE, Crash, ToyEngine, undisturbed


class Node:
    """A replica's process."""

    def __init__(self, engine):
        self.engine, self.routers, self.group = engine, RouterSessions(), []
        self.restless = True  # a step might do something

    @property
    def can_step(self):
        return self.restless and not any(peer.engine.dead for peer in self.group)


class Wire:
    """A router's stream to a node. When it is cut, each end finds out in its own time."""

    def __init__(self, core, replica, node):
        self.core, self.replica, self.node = core, replica, node
        self.session = node.routers.join()
        self.to_node, self.to_router = deque(), deque()
        self.due = True
        self.router_load = RouterLoad()
        self.cut = False


class World:
    def __init__(self, routers=1, capabilities=frozenset(Capability), **settings):
        self.now = 0.0
        self.settings = RouterSection(**settings)
        self.models = {"m": capabilities}
        self.specs, self.contexts = {}, {}
        self.nodes = {}  # by address
        self.wires = []
        self.crashes = 0
        self.times_ended = {}  # how often each request was reported to have ended
        self.tamper = lambda message: [message]  # what arrives in place of a command or an update
        self._numbers = count(1)
        self.cores = []
        self.behind = []  # the cores that have not seen the newest view
        for _ in range(routers):
            self.add_router()

    # The controller's part.

    def add_router(self):
        self.cores.append(RouterCore(ReplicaRegistry(), self.now, first_id=next(self._numbers) << 32))
        self.behind.append(self.cores[-1])

    def add_group(self, name, replicas=1, model="m", form="", max_running=4, **engine):
        """Its role is the name's first word. An existing name is restarted in place."""
        addresses = tuple(f"{name}#{next(self._numbers)}" for _ in range(replicas))
        nodes = [
            Node(ToyEngine(address, model, form, max_running=max_running, clock=lambda: self.now, **engine))
            for address in addresses
        ]
        for node in nodes:
            node.group, self.nodes[node.engine.name] = nodes, node
            node.engine.report = partial(self._report, node)
        role = Role(name.split("-")[0])
        self.specs[name] = GroupSpec(
            name,
            role,
            GroupState.READY,
            model,
            addresses,
            PAGE_SIZE,
            max_running,
            form,
            pull_tokens_per_second=1e6,
        )
        self.behind = list(self.cores)

    def change(self, name, **fields):
        self.specs[name] = self.specs[name]._replace(**fields)
        self.behind = list(self.cores)

    def node(self, replica):
        group, index = replica.split("/")
        return self.nodes[self.specs[group].addresses[int(index)]]

    def kill(self, node):
        node.engine.dead = True
        for wire_ in self.wires:
            wire_.cut |= wire_.node is node

    def kill_router(self, core):
        self.cores.remove(core)
        self.behind = [other for other in self.behind if other is not core]
        for wire_ in self.wires:
            if wire_.core is core:
                wire_.cut, wire_.core = True, None

    # The clients' part.

    def open(self, prompt, max_tokens=6, router=0, model="m", sampling=None, **fields):
        sampling = sampling or SamplingParams(max_tokens, temperature=0)
        core, request = self.cores[router], ChildRequest(model, prompt, sampling, **fields)
        core.add_request(request, self.now)
        self.flush(core)
        if isinstance(request.outcome, RequestError):
            raise request.outcome
        return request

    def serve(self, prompt, **options):
        request = self.open(prompt, **options)
        self.run()
        check_output(request)
        return request

    # What could happen next.

    def actions(self):
        actions = [partial(self._show_view, core) for core in self.behind]
        wired = set()
        for wire_ in self.wires:
            if wire_.core:
                wired.add(wire_.replica)
                if wire_.to_router:
                    actions.append(partial(self._reach_router, wire_))
                if wire_.cut:
                    actions.append(partial(self._router_notices, wire_))
            if wire_.session:
                if wire_.to_node and not wire_.node.engine.dead:
                    actions.append(partial(self._reach_node, wire_))
                if wire_.cut:
                    actions.append(partial(self._node_notices, wire_))
                elif wire_.due:
                    actions.append(partial(self._write_update, wire_))
        for core in self.cores:
            for replica in core._registry.replicas.values():
                if replica not in wired and not (node := self.nodes[replica.address]).engine.dead:
                    actions.append(partial(self._connect, core, replica, node))
        for node in self.nodes.values():
            if not node.engine.dead:
                actions += [partial(self.end_read, node, read) for read in node.engine.transport.reads]
                actions += [
                    partial(self._end_guard_read, node, read) for read in node.engine.transport.guard_reads
                ]
                actions += [partial(self._end_copy, node, copy) for copy in node.engine.transport.copies]
                if node.can_step:
                    actions.append(partial(self._step, node))
        return actions

    def run(self, until=None, choose=None):
        """Until the condition holds, which it must, or else until nothing is left to do."""
        turns = random.Random(0)
        for _ in range(200_000):
            if until and until():
                return
            if not (actions := self.actions()):
                assert not until, "the condition never held"
                return
            if choose:
                choose(actions)()
            else:  # messages are quicker than steps
                messages = [action for action in actions if action.func != self._step]
                (messages[0] if messages else turns.choice(actions))()
        raise AssertionError("it never came to rest")

    def pass_time(self, seconds):
        self.now += seconds
        for core in self.cores:
            core.tick(self.now)
            self.flush(core)
        for node in self.nodes.values():
            self._stir(node)

    def flush(self, core):
        for request in core.take_changed():
            if request.outcome:
                self.times_ended[request] = self.times_ended.get(request, 0) + 1
        commands = core.take_commands()
        for wire_ in self.wires:
            if wire_.core is core:
                own = [command for replica, command in commands if replica is wire_.replica]
                if own or wire_.router_load != wire_.replica.own:
                    wire_.router_load = wire_.replica.own
                    wire_.to_node.append((own, wire_.router_load))

    def end_read(self, node, read, fails=False):
        source = self.nodes[read.origin.ranks[0].agent].engine
        node.engine.transport.end_read(read, None if fails or source.dead else source)
        self._stir(node)

    def check_nothing_is_left(self):
        for node in self.nodes.values():
            if not any(peer.engine.dead for peer in node.group):
                load = node.engine.scheduler.load()
                assert (load.running, load.waiting, load.pages_held, load.host_pages_held) == (0, 0, 0, 0), (
                    node.engine.name
                )
                assert not node.routers._owners and not node.engine.scheduler._waiting.accounts
                assert load.pages_free + load.pages_cached == node.engine.scheduler.pool.size
        for core in self.cores:
            assert not core.requests and not core.num_queued
            assert not any(core._table.awaiting_decode.values())
            assert not core._table._starting and not core._table.queue._by_model
            for replica in core._registry.replicas.values():
                assert (replica.own, replica.others, replica.isolated) == (RouterLoad(), RouterLoad(), 0)
                if replica.connected:
                    tiers = self.nodes[replica.address].routers._cache
                    assert replica.cache.keys == tiers.keys()
                    assert replica.cache.in_host == {key for key in tiers if tiers[key] is CacheTier.HOST}

    def _end_guard_read(self, node, read):
        source = self.nodes[read.source.agent].engine
        node.engine.transport.end_guard_read(read, None if source.dead else source)
        self._stir(node)

    def _end_copy(self, node, copy):
        node.engine.transport.end_copy(copy)
        self._stir(node)

    def _show_view(self, core):
        self.behind.remove(core)
        models = [
            ServedModel(id=model_id, capabilities=capabilities, max_context=self.contexts.get(model_id, 0))
            for model_id, capabilities in self.models.items()
        ]
        core.configure(self.settings, models, self.specs.values(), self.now)
        for wire_ in self.wires:
            if wire_.core is core and core._registry.replicas.get(wire_.replica.name) is not wire_.replica:
                wire_.cut, wire_.core = True, None
        self.flush(core)

    def _connect(self, core, replica, node):
        self.wires.append(Wire(core, replica, node))

    def _reach_router(self, wire_):
        for update in self.tamper(wire.decode_update(wire_.to_router.popleft())):
            wire_.core.on_update(wire_.replica, update, self.now)
        self.flush(wire_.core)

    def _reach_node(self, wire_):
        node, (commands, wire_.session.load) = wire_.node, wire_.to_node.popleft()
        for command in (arrived for sent in commands for arrived in self.tamper(sent)):
            apply_command(command, wire_.session, node.routers, node.engine)
        self._stir(node)

    def _write_update(self, wire_):
        wire_.due = False
        wire_.to_router.append(wire.encode_update(wire_.node.routers.take_update(wire_.session)))

    def _router_notices(self, wire_):
        core, wire_.core = wire_.core, None
        if wire_.replica.connected:
            core.on_disconnect(wire_.replica, "cut", self.now)
        self.flush(core)
        self._drop_dead_wires()

    def _node_notices(self, wire_):
        session, wire_.session = wire_.session, None
        for request_id in wire_.node.routers.leave(session):
            wire_.node.engine.cancel(request_id)
        self._stir(wire_.node)
        self._drop_dead_wires()

    def _drop_dead_wires(self):
        self.wires = [wire_ for wire_ in self.wires if wire_.core or wire_.session]

    def _step(self, node):
        """As on its own thread, an idle engine sleeps until a command, the end of a read or copy, or a deadline."""
        try:
            node.restless = node.engine.step()
        except Crash:
            self.crashes += 1
            self.kill(node)

    def _report(self, node, outputs):
        node.routers.record(outputs)
        self._mark_due(node)

    def _stir(self, node):
        node.restless = True
        self._mark_due(node)

    def _mark_due(self, node):
        for wire_ in self.wires:
            wire_.due |= wire_.node is node


def check_output(request):
    assert request.outcome in ("stop", "length"), request.outcome
    assert request.output_ids == undisturbed(request.prompt, request.sampling, request.model_id)
    assert request.outcome == (
        "stop" if request.output_ids[-1] in request.sampling.stop_token_ids else "length"
    )

"""Routers and replicas without processes, threads or a clock. Whoever drives it decides what happens next."""

import random
from collections import deque
from functools import partial
from itertools import count

from crossfeed.cluster.deployment.routing import RouterSection
from crossfeed.cluster.router.policy.order import ChildRequest
from crossfeed.cluster.router.policy.replica_registry import GroupSpec
from crossfeed.cluster.router.policy.router_core import RouterCore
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
        self.engine, self.audience, self.group = engine, RouterSessions(), []
        self.restless = True  # a step might do something

    @property
    def can_step(self):
        return self.restless and not any(peer.engine.dead for peer in self.group)


class Wire:
    """A router's stream to a node. When it is cut, each end finds out in its own time."""

    def __init__(self, board, replica, node):
        self.board, self.replica, self.node = board, replica, node
        self.listener = node.audience.join()
        self.to_node, self.to_router = deque(), deque()
        self.due = True
        self.share = RouterLoad()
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
        self.endings = {}  # how often each flight was reported to have ended
        self.tamper = lambda message: [message]  # what arrives in place of a command or an update
        self._numbers = count(1)
        self.boards = []
        self.behind = []  # the boards that have not seen the newest view
        for _ in range(routers):
            self.add_router()

    # The controller's part.

    def add_router(self):
        self.boards.append(RouterCore(self.now, first_id=next(self._numbers) << 32))
        self.behind.append(self.boards[-1])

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
        self.behind = list(self.boards)

    def change(self, name, **fields):
        self.specs[name] = self.specs[name]._replace(**fields)
        self.behind = list(self.boards)

    def node(self, replica):
        group, index = replica.split("/")
        return self.nodes[self.specs[group].addresses[int(index)]]

    def kill(self, node):
        node.engine.dead = True
        for wire_ in self.wires:
            wire_.cut |= wire_.node is node

    def kill_router(self, board):
        self.boards.remove(board)
        self.behind = [other for other in self.behind if other is not board]
        for wire_ in self.wires:
            if wire_.board is board:
                wire_.cut, wire_.board = True, None

    # The clients' part.

    def open(self, prompt, max_tokens=6, router=0, model="m", sampling=None, **order):
        sampling = sampling or SamplingParams(max_tokens, temperature=0)
        board = self.boards[router]
        try:
            return board.open(ChildRequest(model, prompt, sampling, **order), self.now)
        finally:
            self.flush(board)

    def serve(self, prompt, **options):
        flight = self.open(prompt, **options)
        self.run()
        check_answer(flight)
        return flight

    # What could happen next.

    def actions(self):
        actions = [partial(self._show_view, board) for board in self.behind]
        wired = set()
        for wire_ in self.wires:
            if wire_.board:
                wired.add(wire_.replica)
                if wire_.to_router:
                    actions.append(partial(self._reach_router, wire_))
                if wire_.cut:
                    actions.append(partial(self._router_notices, wire_))
            if wire_.listener:
                if wire_.to_node and not wire_.node.engine.dead:
                    actions.append(partial(self._reach_node, wire_))
                if wire_.cut:
                    actions.append(partial(self._node_notices, wire_))
                elif wire_.due:
                    actions.append(partial(self._write_update, wire_))
        for board in self.boards:
            for replica in board.fleet.replicas.values():
                if replica not in wired and not (node := self.nodes[replica.address]).engine.dead:
                    actions.append(partial(self._connect, board, replica, node))
        for node in self.nodes.values():
            if not node.engine.dead:
                actions += [partial(self.end_read, node, read) for read in node.engine.transport.reads]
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
        for board in self.boards:
            board.tick(self.now)
            self.flush(board)
        for node in self.nodes.values():
            self._stir(node)

    def flush(self, board):
        for flight in board.take_changed():
            if flight.ending:
                self.endings[flight] = self.endings.get(flight, 0) + 1
        commands = board.take_commands()
        for wire_ in self.wires:
            if wire_.board is board:
                own = [command for replica, command in commands if replica is wire_.replica]
                if own or wire_.share != wire_.replica.own:
                    wire_.share = wire_.replica.own
                    wire_.to_node.append((own, wire_.share))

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
                assert not node.audience._owners
                assert load.pages_free + load.pages_cached == node.engine.scheduler.pool.size
        for board in self.boards:
            assert not board.flights and not len(board.queue)
            assert not any(board._placer.undecided.values())
            for replica in board.fleet.replicas.values():
                assert (replica.own, replica.others, replica.isolated) == (RouterLoad(), RouterLoad(), 0)
                if replica.connected:
                    tiers = self.nodes[replica.address].audience._cache
                    assert replica.cache.keys == tiers.keys()
                    assert replica.cache.in_host == {key for key in tiers if tiers[key] is CacheTier.HOST}

    def _end_copy(self, node, copy):
        node.engine.transport.end_copy(copy)
        self._stir(node)

    def _show_view(self, board):
        self.behind.remove(board)
        board.configure(self.settings, self.models, self.specs.values(), self.now, self.contexts)
        for wire_ in self.wires:
            if wire_.board is board and board.fleet.replicas.get(wire_.replica.name) is not wire_.replica:
                wire_.cut, wire_.board = True, None
        self.flush(board)

    def _connect(self, board, replica, node):
        self.wires.append(Wire(board, replica, node))

    def _reach_router(self, wire_):
        for update in self.tamper(wire.decode_update(wire_.to_router.popleft())):
            wire_.board.hear(wire_.replica, update, self.now)
        self.flush(wire_.board)

    def _reach_node(self, wire_):
        node, (commands, wire_.listener.load) = wire_.node, wire_.to_node.popleft()
        for command in (arrived for sent in commands for arrived in self.tamper(sent)):
            apply_command(command, wire_.listener, node.audience, node.engine)
        self._stir(node)

    def _write_update(self, wire_):
        wire_.due = False
        wire_.to_router.append(wire.encode_update(wire_.node.audience.take_update(wire_.listener)))

    def _router_notices(self, wire_):
        board, wire_.board = wire_.board, None
        if wire_.replica.connected:
            board.lose(wire_.replica, "cut", self.now)
        self.flush(board)
        self._drop_dead_wires()

    def _node_notices(self, wire_):
        listener, wire_.listener = wire_.listener, None
        for request_id in wire_.node.audience.leave(listener):
            wire_.node.engine.cancel(request_id)
        self._stir(wire_.node)
        self._drop_dead_wires()

    def _drop_dead_wires(self):
        self.wires = [wire_ for wire_ in self.wires if wire_.board or wire_.listener]

    def _step(self, node):
        """As on its own thread, an idle engine sleeps until a command, the end of a read or copy, or a deadline."""
        try:
            node.restless = node.engine.step()
        except Crash:
            self.crashes += 1
            self.kill(node)

    def _report(self, node, outputs):
        node.audience.record(outputs)
        self._mark_due(node)

    def _stir(self, node):
        node.restless = True
        self._mark_due(node)

    def _mark_due(self, node):
        for wire_ in self.wires:
            wire_.due |= wire_.node is node


def check_answer(flight):
    order = flight.order
    assert flight.ending in ("stop", "length"), flight.ending
    assert flight.answer == undisturbed(order.prompt, order.sampling, order.model_id)
    assert flight.ending == ("stop" if flight.answer[-1] in order.sampling.stop_token_ids else "length")

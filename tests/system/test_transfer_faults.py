"""Transfers from peers that really freeze, die and restart, over shared memory and over TCP."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

from crossfeed.cluster.router.dispatch import replica_client
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.workers.transfer.agent import Agent
from tests.support.marks import exhaustive
from tests.support.parts import free_port
from tests.support.tiny import random_prompt
from tests.workers.ranks import Group
from tests.workers.rig import PAGES, empty_rig, settings_for

TCP = {"UCX_TLS": "tcp"}


def freeze_before_the_next_read(rank, pid):
    start_read = Agent.start_read

    def freeze(*arguments):
        Agent.start_read = start_read
        os.kill(pid, signal.SIGSTOP)
        while any("stopped" not in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")):
            time.sleep(0.001)
        return start_read(*arguments)

    Agent.start_read = freeze


def forget_peers_now(rank):
    reader = rank._loop.puller.reader
    reader.call(lambda: [peer.note_read(failed=True) for peer in reader.agent.peers.values()])


def give_up_after(rank, seconds):
    rank._loop._receiver._timeout = seconds


def known_peers(rank):
    return len(rank._loop.puller.reader.agent.peers)


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL], ids=lambda fate: fate.name)
@pytest.mark.parametrize("connected", [False, True])
def test_a_frozen_source_keeps_only_its_own_pages_from_use(tiny, oracle, connected, fate):
    judge, settings = oracle("granite"), settings_for(tiny("granite"))
    prompt = random_prompt(14)

    async def main():
        async with empty_rig() as rig:
            frozen, other, decode = (
                rig.own(Group(name, settings, Layout(), TCP)).start(PAGES)
                for name in ("prefill-0", "prefill-1", "decode")
            )
            await rig.show(frozen, decode)
            if connected:
                assert (await rig.serve(judge, random_prompt(20))).kv_transfer_bytes
            decode.ask(0, "apply", give_up_after, 1)
            decode.ask(0, "apply", freeze_before_the_next_read, frozen.processes[0].pid)
            route = await rig.serve(judge, prompt)
            decode.ask(0, "apply", give_up_after, 60)
            assert (route.prefill_replica, route.kv_transfer_bytes) == ("decode/0", 0)

            await rig.show(other, decode)
            assert (await rig.serve(judge, random_prompt(30))).kv_transfer_bytes
            await rig.until(lambda: (rig.rank("decode").running, rig.rank("decode").pages_held) == (0, 2))
            os.kill(frozen.processes[0].pid, fate)
            await rig.until_no_page_is_held()
            await rig.serve(judge, prompt)  # from the pages that were cached meanwhile
            assert decode.ask(0, "apply", known_peers) == (1 if fate is signal.SIGKILL else 2)

    asyncio.run(main())


@pytest.mark.parametrize("environment, turns", [({}, 4), (TCP, 20)], ids=["shared memory", "tcp"])
@pytest.mark.parametrize("role", ["prefill", exhaustive("decode")])
def test_a_role_is_killed_under_load_and_restarted_on_the_same_address(
    tiny, oracle, monkeypatch, role, environment, turns
):
    """The router is told nothing, and the other role keeps whatever NIXL knows of the dead peer."""
    judge, settings = oracle("granite"), settings_for(tiny("granite"))
    port = free_port()
    monkeypatch.setattr(replica_client, "_RECONNECT_SECONDS", 0.05)

    async def main():
        async with empty_rig() as rig:

            def load_successor():
                return rig.own(Group(role, settings, Layout(), environment)).load()

            other = "decode" if role == "prefill" else "prefill"
            groups = {
                role: load_successor().listen(PAGES, port),
                other: rig.own(Group(other, settings, Layout(), environment)).start(PAGES),
            }
            await rig.show(*groups.values())
            for turn in range(turns):
                successor = load_successor()
                answers = asyncio.gather(*(rig.serve(judge, random_prompt(50 + n, turn)) for n in range(3)))
                await rig.until(lambda answers=answers: rig.rank("decode").pages_held or answers.done())
                groups[role].stop()
                await rig.until(lambda: rig.dispatcher.status().warnings)
                groups[role] = successor.listen(PAGES, port)
                assert successor.addresses == [f"{LOOPBACK}:{port}"]
                await rig.dispatcher.wait_for_cluster()
                await answers
                route = await rig.serve(judge, random_prompt(20, turn))
                assert (route.prefill_replica, bool(route.kv_transfer_bytes)) == ("prefill/0", True)

            groups["decode"].ask(0, "apply", forget_peers_now)
            await rig.until(lambda: not groups["decode"].ask(0, "apply", known_peers))
            assert (await rig.serve(judge, random_prompt(21))).kv_transfer_bytes

    asyncio.run(main())

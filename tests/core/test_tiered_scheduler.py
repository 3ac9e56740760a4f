"""CPU offload and peer prefix fetches between two simulated replicas, with copies and reads as late as may be."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.cpu_offload import HostSize, size_host_tier
from crossfeed.core.kv_cache.page_hash import cache_key, page_hashes
from crossfeed.core.kv_cache.state_layout import PagedState, RingState, StateLayout
from crossfeed.core.protocol.request import Admitted, CacheTier, KVTransferMessage, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler
from crossfeed.proto import handoff_pb2 as pb
from crossfeed.workers.native.kv.transfer_protocol import KVReceiver, KVSender, dispatch_message
from crossfeed.workers.transfer.guards import GuardRead, GuardTable
from crossfeed.workers.transfer.reads import ReadResult
from tests.core.test_scheduler import Device, reference, request

SIZE = 4


class FewSnapshots(SchedulerLimits):
    @property
    def snapshots(self):
        return min(super().snapshots, 3)


class Replica:
    def __init__(self, limits, pages, host, depth=1, name="a"):
        self.scheduler = TieredScheduler(limits, pages, host)
        self.device = Device(self.scheduler, depth)
        self.host, self.host_rings = {}, {}
        self.copies, self.reads, self.outbox = [], [], []
        self.guards = GuardTable()
        self.sender = KVSender(self.scheduler, pb.Origin(ranks=[pb.Source(agent=name)]), self.guards)
        self.receiver = KVReceiver(self.scheduler, {}, self.reads.append, timeout=10, pages_per_read=2)
        self.outputs, self.cached, self.tiers = defaultdict(list), {}, {}

    def step(self, now=0):
        """Whether anything is left to do."""
        launched = [batch for batch, _ in self.device.queue]
        self.receiver.expire(now)
        self.sender.offer_cached_prefixes()
        busy = self.device.step()
        self.receiver.advance(now)
        self.copies += [(copy, launched) for copy in self.scheduler.take_copies()]
        events, load, changes, _ = self.scheduler.take_outputs()
        assert (
            load.host_pages_held + load.host_pages_cached + load.host_pages_free == self.cache.host_pages.size
        )
        self.tiers = {key: tier for key, tier in (self.tiers | dict(changes)).items() if tier}
        for event in events:
            if isinstance(event, TokenOutput):
                self.outputs[event.request_id].append(event.token_id)
            elif isinstance(event, Admitted):
                self.cached[event.request_id] = event.cached_tokens
            elif isinstance(event, KVTransferMessage):
                self.outbox.append(event)
        return bool(busy or self.copies or self.reads or self.outbox)

    @property
    def cache(self):
        return self.scheduler.cache

    def end_copy(self, index=0):
        """Unless a step that was launched before it has yet to run."""
        copy, launched = self.copies[index]
        if any(batch is queued for batch in launched for queued, _ in self.device.queue):
            return
        del self.copies[index]
        device, host = (self.device.memory, self.device.rings), (self.host, self.host_rings)
        if copy.to_host:
            move(device, host, copy.pages, copy.rings)
        else:
            move(host, device, [pair[::-1] for pair in copy.pages], [pair[::-1] for pair in copy.rings])
        copy.on_end()

    def end_read(self, source, index=0, fails=False):
        read = self.reads.pop(index)
        pages = zip(read.source_pages, read.target_pages, strict=True)
        there = ({}, {}) if fails else (source.device.memory, source.device.rings)
        move(there, (self.device.memory, self.device.rings), pages, [read.rings] if read.rings else [])
        check = GuardRead(read.origin.guards, read.guard, ReadResult(1, 0), read.on_end)
        check.end(source.guards.words[check.word_index], "it died" if fails else None)

    def pass_on(self, peer):
        dispatch_message(self.outbox.pop(0), peer.sender, peer.receiver)

    def close(self, request_id):
        self.receiver.free(request_id)
        self.sender.free(request_id)
        self.scheduler.close(request_id)

    def settle(self, peer=None):
        for _ in range(1000):
            if not self.step() | bool(peer and peer.step()):
                return
            for one, other in ((self, peer), (peer, self)):
                if one and one.copies:
                    one.end_copy()
                if one and one.reads:
                    one.end_read(other)
                if one and one.outbox:
                    one.pass_on(other)
        raise AssertionError("it never came to rest")

    def serve(self, prompt, peer=None, **changes):
        """How many tokens were cached."""
        each = replace(
            request(len(self.cached), prompt, 1), peer_fetch_below=len(prompt) if peer else 0, **changes
        )
        self.scheduler.add(each)
        self.settle(peer)
        assert self.outputs[each.id] == reference(each)
        return self.cached[each.id]

    def check_at_rest(self):
        cache = self.cache
        assert cache.pool.held == cache.host_pages.held == cache.host_rings.held == 0
        assert len(cache.snapshots._free) + len(cache.snapshots._ring_of) == self.scheduler.limits.snapshots
        assert not +cache.snapshots.pinned and not self.scheduler.quarantined_pages
        expected = dict.fromkeys(map(cache_key, cache.host_pages._page_of), CacheTier.HOST)
        assert self.tiers == expected | dict.fromkeys(map(cache_key, cache.pool._page_of), CacheTier.DEVICE)


def move(source, target, pages, rings):
    for there, here in pages:
        target[0].update({(here, offset): source[0].get((there, offset), -1) for offset in range(SIZE)})
    for there, here in rings:
        target[1][here] = source[1].get(there)


def play(seed, depth, pp_size, snapshot_interval):
    rng = random.Random(seed)
    limits = FewSnapshots(SIZE, 40, rng.randint(1, 4), rng.randint(2, 20), True, snapshot_interval, pp_size)
    sizes = [
        HostSize(pages, rng.randint(1, 12) * bool(pages)) for pages in rng.choices([0, 3, 12, 60, 60], k=2)
    ]
    pair = [
        Replica(limits, rng.randint(10, 18), size, depth, name)
        for size, name in zip(sizes, "ab", strict=True)
    ]
    stems = [rng.choices(range(23), k=22) for _ in range(4)]
    requests = []
    for index in range(24):
        prompt = rng.choice(stems)[: rng.randint(6, 22)] + rng.choices(range(23), k=rng.randint(0, 2))
        each = request(index, prompt, rng.randint(1, 10), rng.randrange(1 + seed % 2), scored=index < 2)
        requests.append((replace(each, peer_fetch_below=rng.choice([0, 8, 40])), rng.choice(pair)))
    arriving, cancelled, now = list(requests), set(), 0
    for _ in range(20_000):
        one, other = rng.sample(pair, 2)
        if arriving and rng.random() < 0.1:
            each, replica = arriving.pop()
            replica.scheduler.add(each)
        if rng.random() < 0.03:  # if the request is the other's, this is a source that unpins too soon
            each, replica = rng.choice(requests)
            one.close(each.id)
            cancelled.update([each.id] * (replica is one))
            if replica is one:  # as the router does
                one.outbox = [message for message in one.outbox if message.request_id != each.id]
                other.close(each.id)
        if one.copies and rng.random() < 0.6:
            one.end_copy(rng.randrange(len(one.copies)))
        if one.reads and rng.random() < 0.5:
            one.end_read(other, rng.randrange(len(one.reads)), fails=rng.random() < 0.05)
        while one.outbox and rng.random() < 0.7:
            one.pass_on(other)
        now += 11 * (rng.random() < 0.01)
        if not one.step(now) and not arriving and not other.step(now) and not one.step(now):
            break
    pair[0].settle(pair[1])

    seen = Counter()
    for each, replica in requests:
        whole, output = reference(each), replica.outputs[each.id]
        assert output == (whole[: len(output)] if each.id in cancelled else whole)
    for replica in pair:
        replica.check_at_rest()
        seen.update(host=replica.cache.pages_from_host * SIZE, peer=replica.receiver.tokens_from_peers)
    return seen


@pytest.mark.parametrize("snapshot_interval", [None, 8])
@pytest.mark.parametrize(("depth", "pp_size"), [(1, 1), (2, 1), (3, 3)])
def test_no_order_of_copies_reads_and_cancels_changes_an_output_or_leaks(depth, pp_size, snapshot_interval):
    seen = Counter()
    for seed in range(40):
        try:
            seen += play(seed, depth, pp_size, snapshot_interval)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert seen["host"] > 200 and seen["peer"] > 200, seen


def replica(pages=6, host_pages=40, snapshot_interval=None, name="a"):
    limits = FewSnapshots(SIZE, 20, 2, 64, snapshot_interval=snapshot_interval)
    return Replica(limits, pages, HostSize(host_pages, 20 * bool(host_pages)), name=name)


@pytest.mark.parametrize("snapshot_interval", [None, 8])
def test_a_prompt_that_has_left_the_device_is_hit_in_full(snapshot_interval):
    one = replica(snapshot_interval=snapshot_interval)
    assert [one.serve([token] * 17) for token in (1, 2, 3, 4, 1, 2, 3, 4)] == [0] * 4 + [16] * 4
    assert one.scheduler.load().prefill_tokens == 4 * 17 + 4
    one.check_at_rest()


def test_the_tiers_add_up_even_if_host_memory_is_the_smaller():
    one = replica(pages=13, host_pages=12)
    assert [one.serve([token] * 17) for token in [1, 2, 3, 4] * 2] == [0] * 4 + [16] * 4


def test_nothing_is_copied_while_the_device_has_room():
    one = replica(pages=40)
    one.serve([1] * 17)
    assert not one.host


def test_decodes_go_on_while_a_prompt_waits_for_its_copies():
    one = replica(pages=11)
    for token in (1, 2, 3, 4):
        one.serve([token] * 17)
    one.scheduler.add(running := request(10, [5], 12))
    one.scheduler.add(request(11, [1] * 17, 1))
    for _ in range(len(reference(running))):
        one.step()
    assert one.outputs[10] == reference(running)
    assert 11 not in one.cached
    one.settle()
    assert one.cached[11] == 16


@pytest.mark.parametrize("is_for_a_peer", [False, True])
def test_decodes_that_take_a_page_at_every_step_starve_no_prompt_that_waits_for_saves(is_for_a_peer):
    """The prompt needs more pages than are saved ahead."""
    one = Replica(SchedulerLimits(SIZE, 160, 5, 200), pages=150, host=HostSize(100))
    for token in range(1, 6):
        one.serve([token] * 150)
    for length in range(1, 1 + SIZE):
        one.scheduler.add(replace(request(10 + length, [9] * length, 1), sampling=SamplingParams(30)))
    one.step()
    prompt = [1] * 150
    if is_for_a_peer:
        one.sender.on_fetch(20, pb.PrefixFetch(page_hashes=page_hashes(prompt, SIZE, b"")))
    else:
        one.scheduler.add(request(20, prompt, 1))
    for _ in range(12):
        earlier = len(one.copies)  # a copy outlasts a step
        one.step()
        for _ in range(earlier):
            one.end_copy()
    assert one.outbox or one.outputs[20]
    assert one.scheduler.load().tokens_from_host


@pytest.mark.parametrize("another_waits", [False, True])
def test_saves_leave_the_bus_to_a_load_unless_a_request_waits(another_waits):
    one = replica(pages=11)
    for token in (1, 2, 3, 4):
        one.serve([token] * 17)
    one.scheduler.add(request(10, [1] * 17, 1))
    if another_waits:
        one.scheduler.add(request(11, [1] * 17, 1))
    one.step()
    assert [copy.to_host for copy, _ in one.copies] == [False] + [True] * another_waits
    one.settle()
    one.settle()  # an engine plans again after every step
    assert one.scheduler.pool.ready >= 7


def test_prompts_that_arrive_together_load_their_prefix_once():
    one = replica(pages=8)
    for token in (1, 2, 3):
        one.serve([token] * 17)
    for request_id in (10, 11):
        one.scheduler.add(request(request_id, [1] * 9, 1))
    one.settle()
    assert (one.cached[10], one.cached[11], one.scheduler.load().tokens_from_host) == (8, 8, 8)


@pytest.mark.parametrize("snapshot_interval", [None, 8])
@pytest.mark.parametrize("later_prompts", [0, 3], ids=["device", "host"])
def test_a_peer_serves_a_prefix_from_either_tier_and_only_under_the_same_salt(
    later_prompts, snapshot_interval
):
    source, fetcher = replica(6, 40, snapshot_interval), replica(6, 0, snapshot_interval, "b")
    for token in range(1 + later_prompts):
        source.serve([token] * 17, cache_salt=b"ours")
    assert fetcher.serve([0] * 17, source, cache_salt=b"theirs") == 0
    assert fetcher.serve([0] * 19, source, cache_salt=b"ours") == 16
    assert source.scheduler.load().tokens_from_host == (16 if later_prompts else 0)
    source.check_at_rest()


def stalled_fetch(pages):
    source, fetcher = replica(), replica(pages, name="b")
    source.serve([1] * 17)
    fetcher.scheduler.add(each := replace(request(1, [1] * 17, 1), peer_fetch_below=16))
    for one, other in ((fetcher, source), (source, fetcher)):
        one.step()
        one.pass_on(other)
    fetcher.step(now=0)
    assert fetcher.reads and not fetcher.outputs
    fetcher.step(now=10)
    return source, fetcher, each


def test_a_prompt_that_does_not_fit_beside_a_stalled_read_holds_up_no_other():
    source, fetcher, stalled = stalled_fetch(pages=7)
    fetcher.scheduler.add(later := request(2, [2] * 5, 3))
    for _ in range(3):
        fetcher.step(now=10)
    assert fetcher.outputs == {2: reference(later)}
    fetcher.settle(source)
    assert fetcher.outputs[1] == reference(stalled)
    fetcher.check_at_rest()


def test_a_stalled_read_keeps_its_pages_while_the_prompt_is_computed():
    source, fetcher, each = stalled_fetch(pages=12)
    assert (fetcher.outputs[1], fetcher.cached[1], fetcher.cache.pool.held) == (reference(each), 0, 4)
    while fetcher.reads:
        fetcher.end_read(source, fails=True)
    fetcher.settle(source)
    assert fetcher.serve([1] * 17, id=2) == 16
    for one in (source, fetcher):
        one.check_at_rest()


def test_host_memory_is_split_so_that_it_fits_on_every_stage():
    pages, rings = PagedState("kv", (0,), None, 64, "float32"), RingState("window", (1,), 128, 64, "float32")
    stages = [StateLayout((pages, rings), 32), StateLayout((rings,), 32), StateLayout((pages,), 32)]
    size = size_host_tier(2**24, stages)
    assert size.snapshots == pytest.approx(size.pages * 32 / 2048, abs=1)
    used = max(size.pages * stage.page_bytes + size.snapshots * stage.ring_bytes for stage in stages)
    assert 2**24 - stages[0].page_bytes < used <= 2**24
    assert size_host_tier(2**24, stages[2:]) == (2**24 // (32 * 64 * 4), 0)
    with pytest.raises(SetupError, match="less than one page and one snapshot"):
        size_host_tier(2**15, stages)

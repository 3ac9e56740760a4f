"""Ranges that go through a staging buffer end where a direct read would have put them."""

import random

import pytest
import torch

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.workers.transfer.staging import coalesce_small_ranges, copy_ranges

CAPACITY = 256 * 1024


def read(source, target, ranges):
    for remote, local, length in ranges:
        target[local : local + length] = source[remote : remote + length]


@pytest.mark.parametrize("word", [1, 2, 16])
def test_staged_reads_move_the_same_bytes_with_fewer_descriptors(word):
    rng, ranges, remote, local = random.Random(word), [], 0, 0
    for _ in range(300):
        length = rng.choice([3 * word, 500 * word, 501 * word] * 20 + [200_000])
        remote += rng.choice([0, word, 1000 * word] * 10 + [100_000])
        ranges.append(ByteRange(remote, local, length))
        remote, local = remote + length, local + length + word
    rng.shuffle(ranges)
    source = torch.randint(1, 256, (remote,), dtype=torch.uint8)
    expected, staged = torch.zeros(2, local, dtype=torch.uint8)
    read(source, expected, ranges)

    direct, staged_reads = coalesce_small_ranges(ranges, CAPACITY)
    read(source, staged, direct)
    for staged_read in staged_reads:
        read(source, buffer := torch.zeros(CAPACITY, dtype=torch.uint8), staged_read.reads)
        copy_ranges(buffer, staged, staged_read.copies)

    assert torch.equal(staged, expected)
    assert len(direct) + sum(len(staged_read.reads) for staged_read in staged_reads) < len(ranges) / 4

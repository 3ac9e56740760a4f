"""Ranges that go through a staging buffer end where a direct read would have put them."""

import random

import pytest
import torch

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.workers.transfer.staging import bundle_small_ranges, copy_ranges

CAPACITY = 256 * 1024


def read(source, target, ranges):
    for there, here, length in ranges:
        target[here : here + length] = source[there : there + length]


@pytest.mark.parametrize("word", [1, 2, 16])
def test_bundles_move_the_same_bytes_with_fewer_descriptors(word):
    rng, ranges, there, here = random.Random(word), [], 0, 0
    for _ in range(300):
        length = rng.choice([3 * word, 500 * word, 501 * word] * 20 + [200_000])
        there += rng.choice([0, word, 1000 * word] * 10 + [100_000])
        ranges.append(ByteRange(there, here, length))
        there, here = there + length, here + length + word
    rng.shuffle(ranges)
    source = torch.randint(1, 256, (there,), dtype=torch.uint8)
    expected, staged = torch.zeros(2, here, dtype=torch.uint8)
    read(source, expected, ranges)

    direct, bundles = bundle_small_ranges(ranges, CAPACITY)
    read(source, staged, direct)
    for bundle in bundles:
        read(source, buffer := torch.zeros(CAPACITY, dtype=torch.uint8), bundle.reads)
        copy_ranges(buffer, staged, bundle.copies)

    assert torch.equal(staged, expected)
    assert len(direct) + sum(len(bundle.reads) for bundle in bundles) < len(ranges) / 4

"""What the all-to-all libraries' READMEs report at DeepSeek V3's shape, with FP8 dispatch and 400 Gb/s NICs."""

from collections.abc import Mapping
from typing import NamedTuple

PUBLISHED_DECODE_BYTES = 128 * 8 * 7168 * 3  # tokens x top-k x hidden, out in FP8 and back in bfloat16


class PublishedSpeeds(NamedTuple):
    hardware: str
    decode_microseconds: Mapping[int, int]  # by ranks: dispatch plus combine, of 128 tokens from each
    prefill_gbs: Mapping[int, int]  # by ranks: dispatch, over RDMA if there are several nodes


# By the start of a backend's description. The versions are DeepEP 1.2.1 and 2.1.0, and MoRI at 624002c8.
PUBLISHED_SPEEDS = {
    "deepep 1": PublishedSpeeds(
        "H800",
        {8: 77 + 114, 16: 118 + 195, 32: 155 + 273, 64: 173 + 314, 128: 192 + 369},
        {8: 153, 16: 43, 32: 58, 64: 51},
    ),
    "deepep 2": PublishedSpeeds("Hopper", {}, {16: 90, 32: 61}),
    "mori": PublishedSpeeds("MI300X", {8: 35 + 47, 16: 76 + 122, 32: 157 + 280}, {8: 307, 16: 52, 32: 57}),
}

"""The fuzz targets on seeded mutations, without atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS


def mutated(rng, seeds):
    """A seed in which a few spans are replaced by a byte, by a repeated span of any seed, or by nothing."""
    data = rng.choice(seeds)
    for _ in range(rng.randint(1, 3)):
        other = rng.choice([data, rng.choice(seeds)])
        at, start = rng.randint(0, len(data)), rng.randint(0, len(other))
        span = other[start : start + rng.choice([1, 2, 8, 40])]
        new = rng.choice([b"", rng.randbytes(1), span, span * 3])
        data = data[:at] + new + data[at + rng.choice([0, 1, 8]) :]
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_properties_on_mutated_inputs(name):
    target, seeds = TARGETS[name][0], list(TARGETS[name][1]())
    rng = random.Random(0)
    for data in [*seeds, *(mutated(rng, seeds) for _ in range(1000))]:
        target(data)

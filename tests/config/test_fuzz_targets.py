"""A short, seeded run of every target of the fuzzer, which needs no atheris."""

from random import Random

import pytest

from tools.fuzz import mutation
from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seed_and_its_changes_are_read_or_refused(name):
    target = TARGETS[name]
    parts = mutation.parts_of(target.seeds)
    chance = Random(1)
    assert target.seeds
    for seed in target.seeds:
        target.read(seed)
        for _ in range(10):
            target.read(mutation.change_one_value(seed, parts, chance) or seed[: chance.randrange(len(seed))])

import random
from collections import Counter
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.model import Gpu, Node, Resource, uuid_of
from nvdp.planning.preference import Chooser
from tests.support.configs import cut, plan_of, shared

GPU = "nvidia.com/gpu"
# NVLinks between the GPUs of a DGX-1.
CUBE_MESH = {"01": 1, "02": 1, "03": 2, "04": 2, "12": 2, "13": 1, "15": 2, "23": 2, "26": 1, "37": 1}
CUBE_MESH |= {"45": 1, "46": 1, "47": 2, "56": 2, "57": 1, "67": 2}


def prefer(plan, name, available, required, size):
    resource = plan.resources.get(name) or Resource(name)
    return Chooser(resource, packed=plan.delivery.packed).choose(available, required, size)


def pcie(a, b):
    return 50 if a // 2 == b // 2 else 20 if a // 4 == b // 4 else 10


TOPOLOGIES = {
    "pcie": pcie,
    "bridged pairs": lambda a, b: pcie(a, b) + 400 * (a % 4 == b % 4),
    "cube mesh": lambda a, b: pcie(a, b) + 100 * CUBE_MESH.get(f"{min(a, b)}{max(a, b)}", 0),
    "random": lambda a, b: random.Random(f"{min(a, b)} {max(a, b)}").choice([10, 20, 50, 110, 220]),
}


def chooser(link, count):
    gpus = (
        Gpu(str(a), a, "T4", links={str(b): link(a, b) for b in range(count) if b != a}) for a in range(count)
    )
    result = plan_of({}, Node(tuple(gpus)))

    def choose(free, required, size):
        return sorted(map(int, prefer(result, GPU, list(map(str, free)), list(map(str, required)), size)))

    return choose


def score(link, group):
    return sum(link(a, b) for a, b in combinations(group, 2))


def best(link, free, required, size):
    return max(score(link, group) for group in combinations(free, size) if set(required) <= set(group))


@pytest.mark.parametrize("link", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_every_request_on_8_gpus_gets_the_best_linked_group(link):
    """Scores are the stock plugin's, so no choice of stock's can be better linked."""
    link = cache(link)
    choose = chooser(link, 8)
    for free in (free for count in range(1, 9) for free in combinations(range(8), count)):
        for size in range(1, len(free) + 1):
            for required in ((), free[-1:], free[: size // 2]):
                chosen = choose(free, required, size)
                assert len(set(chosen)) == size
                assert set(required) <= set(chosen) <= set(free)
                assert score(link, chosen) == best(link, free, required, size)


@pytest.mark.parametrize("size", [2, 4, 8, 13])
@pytest.mark.parametrize("name", ["bridged pairs", "random"])
def test_16_gpus_get_the_best_linked_group(name, size):
    link = cache(TOPOLOGIES[name])
    assert score(link, chooser(link, 16)(range(16), (), size)) == best(link, range(16), (), size)


def test_larger_node_still_gets_a_close_group():
    assert score(pcie, chooser(pcie, 32)(range(1, 32), (), 8)) >= 0.85 * score(pcie, range(8))


def test_small_request_keeps_good_groups_free():
    choose = chooser(pcie, 8)
    assert choose([0, 1, 2, 3, 5], (), 1) == [5]
    assert choose([0, 1, 2, 3, 6, 7], (), 2) == [6, 7]


def picks(policy, used, size):
    result = plan_of(shared(gpu=4) | {"flags": {"plugin": {"sharedDevicesAllocationPolicy": policy}}})
    free = [
        offer.device_id(n) for offer, taken in zip(result.offers, used, strict=True) for n in range(taken, 4)
    ]
    counts = Counter(map(uuid_of, prefer(result, GPU, free, [], size)))
    return [counts[offer.unit.uuid] for offer in result.offers]


def test_replicas_spread_or_pack():
    assert (picks("distributed", (0, 0), 2), picks("distributed", (2, 0), 2)) == ([1, 1], [0, 2])
    assert (picks("packed", (0, 0), 3), picks("packed", (0, 2), 3)) == ([3, 0], [1, 2])


def test_slices_spread_over_their_gpus():
    result = plan_of({"flags": {"migStrategy": "mixed"}}, cut("a100-t4", {"1g.5gb": 7}, {"1g.5gb": 7}))
    resource = result.resources["nvidia.com/mig-1g.5gb"]
    chosen = prefer(result, resource.name, list(resource.by_uuid), [], 2)
    assert len({resource.by_uuid[uuid].unit.parent for uuid in chosen}) == 2


@given(st.data(), st.sampled_from([1, 3]), st.integers(-1, 9))
def test_any_request_gets_a_usable_answer(data, replicas, size):
    result = plan_of(shared(gpu=replicas), "a100-t4")
    known = [device.id for device in result.resources[GPU].devices()]
    available = data.draw(st.lists(st.sampled_from([*known, "stranger", f"{known[0]}::9"]), unique=True))
    required = available[: data.draw(st.integers(0, max(size, 0)))]
    chosen = prefer(
        data.draw(st.sampled_from([result, result._replace(resources={})])), GPU, available, required, size
    )
    assert set(required) <= set(chosen) <= set(available)
    assert len(chosen) == len(set(chosen)) == min(max(size, 0), len(available))


def replica_counts(result, available, required, size):
    counts = Counter(map(uuid_of, prefer(result, GPU, available, required, size)))
    return [counts[offer.unit.uuid] for offer in result.offers]


def test_replica_that_the_kubelet_requires_counts_towards_the_spread():
    result = plan_of(shared(gpu=4))
    first, second = result.offers
    free = [*map(first.device_id, range(4)), *map(second.device_id, range(1, 4))]
    assert replica_counts(result, free, [], 2) == [1, 1]
    assert replica_counts(result, free, [first.device_id(0)], 2) == [1, 1]


@given(st.data(), st.sampled_from(["distributed", "packed"]))
def test_requiring_the_first_choices_changes_nothing(data, policy):
    config = shared(gpu=3) | {"flags": {"plugin": {"sharedDevicesAllocationPolicy": policy}}}
    result = plan_of(config, "8xa100")
    known = [device.id for device in result.resources[GPU].devices()]
    available = data.draw(st.lists(st.sampled_from(known), unique=True, min_size=2))
    size = data.draw(st.integers(2, len(available)))
    required = prefer(result, GPU, available, [], size)[: data.draw(st.integers(1, size))]
    assert replica_counts(result, available, required, size) == replica_counts(result, available, [], size)


def test_replicas_that_an_edit_removed_come_last():
    result = plan_of(shared(gpu=2))
    uuid = result.offers[0].unit.uuid
    stale = [f"{uuid}::{replica}" for replica in (3, 2, 1, 0)]
    assert prefer(result, GPU, stale, [], 2) == [f"{uuid}::1", f"{uuid}::0"]


@pytest.mark.parametrize("link", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_node_too_large_to_rank_gets_the_same_choice_in_any_order(link):
    ranked = chooser(link, 16)
    searched = chooser(link, 17)
    draw = random.Random(1)
    for _ in range(40):
        free = draw.sample(range(16), draw.randint(2, 12))
        size = draw.randint(1, len(free))
        required = free[: draw.randrange(size)]
        assert ranked(free, required, size) == searched(sorted(free), required, size)


def test_faulty_gpu_is_not_chosen_while_the_kubelet_still_lists_it():
    uuids = [offer.unit.uuid for offer in plan_of({}, "8xa100").offers]
    result = plan_of({}, "8xa100", faults={uuids[0]: "XID 79"})
    assert sorted(prefer(result, GPU, uuids, [], 7)) == sorted(uuids[1:])

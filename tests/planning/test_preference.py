import random
from collections import Counter
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.model import Gpu, Node, uuid_of
from nvdp.planning.preference import prefer
from tests.support.configs import cut, plan_of, shared

GPU = "nvidia.com/gpu"
# NVLinks between the GPUs of a DGX-1.
CUBE_MESH = {"01": 1, "02": 1, "03": 2, "04": 2, "12": 2, "13": 1, "15": 2, "23": 2, "26": 1, "37": 1}
CUBE_MESH |= {"45": 1, "46": 1, "47": 2, "56": 2, "57": 1, "67": 2}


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

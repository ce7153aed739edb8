from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from nvdp.model import Gpu, Node
from nvdp.planning.allocation import allocate
from nvdp.planning.facts import Mps
from nvdp.support.errors import InputError
from tests.support.configs import by_memory, codes_of, cut, offered, plan_of, settings_of, shared
from tests.support.faults import xid_fault

NODE = catalog.load("workstation")


@pytest.mark.parametrize(("compute", "most"), [((6, 1), 16), ((7, 0), 48), ((8, 9), 48)])
def test_replicas_are_limited_to_the_clients_that_mps_serves(compute, most):
    node = replace(NODE, gpus=(replace(NODE.gpus[0], compute=compute),))
    assert offered(plan_of(shared("mps", gpu=most), node)) == {"gpu": most}
    (error,) = plan_of(shared("mps", gpu=most + 1), node).errors
    assert (error.code, error.facts["most"]) == ("MpsTooManyReplicas", most)


def test_one_replica_starts_no_daemon_and_is_warned_about():
    result = plan_of(shared("mps", gpu=1))
    assert (offered(result), result.mps_daemons, codes_of(result)) == ({"gpu": 2}, {}, ["MpsOneReplica"])
    assert codes_of(plan_of(shared(gpu=1))) == []


CARDS = Node(
    tuple(
        Gpu(f"GPU-{n}", n, product, memory_mib=mib, compute=compute)
        for n, (product, mib, compute) in enumerate(
            [("A100", 81920, (8, 0)), ("T4", 15360, (7, 5)), ("P4", 7680, (6, 1)), ("P600", 2048, (6, 1))]
        )
    )
)
PART = "nvidia.com/part"


@pytest.mark.parametrize(
    ("config", "replicas", "counts"),
    [
        (by_memory("8GB"), [10, 2, 1, 1], {"part": 13, "gpu": 1}),
        (by_memory("8GB", "timeSlicing"), [10, 2, 1, 1], {"part": 13, "gpu": 1}),
        (by_memory("256Mi"), [48, 48, 16, 8], {"part": 120}),
        (by_memory("256Mi", "timeSlicing"), [320, 60, 30, 8], {"part": 418}),
        (by_memory("20GB", devices=1), [4, 1, 1, 1], {"part": 4, "gpu": 3}),
    ],
)
def test_each_card_gives_as_many_replicas_of_the_size_as_fit(config, replicas, counts):
    result = plan_of(config, CARDS)
    assert ([offer.replicas for offer in result.offers], offered(result)) == (replicas, counts)
    assert (result.errors, "TooSmallToShare" in codes_of(result)) == ((), False)


@pytest.mark.parametrize(
    ("rule", "most", "lowered"), [({}, 100, ["10", "50", None]), ({"threads": 30}, 30, [None] * 3)]
)
def test_every_card_gets_the_size_and_its_own_share_of_threads(rule, most, lowered):
    result = plan_of(by_memory("8GB", **rule), CARDS)
    daemon = result.mps_daemons[PART]
    assert [daemon.limits_on(gpu.uuid) for gpu in CARDS.gpus] == [(7629, most)] * 3 + [None]
    answers = [allocate(result, PART, [offer.device_id(0)]) for offer in result.offers[:3]]
    assert [answer.envs.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") for answer in answers] == lowered


def test_fault_of_the_smallest_card_changes_no_limit_of_the_others():
    before = plan_of(by_memory("8GB"), CARDS).mps_daemons
    result = plan_of(by_memory("8GB"), CARDS, faults={"GPU-2": xid_fault(79)}, mps=Mps(before, (PART,)))
    assert offered(result) == {"part": 12, "gpu": 1}


def test_card_that_stays_under_the_replicas_name_or_has_no_known_memory_is_warned_of():
    assert "TooSmallToShare" in codes_of(plan_of(by_memory("8GB", "timeSlicing", rename=None), CARDS))
    assert codes_of(plan_of(by_memory("8GB"), Node((Gpu("GPU-0", 0, "Orin"),)))) == ["TooSmallToShare"]


def test_slices_are_time_sliced_by_their_own_memory():
    config = by_memory("4GB", "timeSlicing", name="mig-*") | {"flags": {"migStrategy": "mixed"}}
    assert offered(plan_of(config, cut("8xa100", {"3g.20gb": 1, "1g.5gb": 2})))["part"] == 5 + 2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (by_memory("8GB", replicas=2), 'remove this or "replicas"'),
        (by_memory(None), "replicas"),
        (by_memory("0GB"), "at least 1MiB"),
        (by_memory(8), "write a number and a unit"),
        (by_memory("8GB", "timeSlicing", threads=50), "move the rule to sharing.mps"),
        (by_memory("8GB", threads=0), "1 to 100"),
    ],
)
def test_rule_that_cannot_be_followed_is_refused_with_the_fix(config, words):
    with pytest.raises(InputError, match=words) as refusal:
        settings_of(config)
    assert len(refusal.value.problems) == 1

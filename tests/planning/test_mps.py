from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from nvdp.model import Claim, Gpu, Node
from nvdp.planning.allocation import allocate
from nvdp.planning.facts import Facts, Holders, Mps
from nvdp.planning.plan import kept, plan
from nvdp.support.errors import InputError
from tests.support.configs import by_memory, codes_of, cut, offered, plan_of, settings_of, shared
from tests.support.faults import xid_fault

NODE = catalog.load("workstation")
GPU = "nvidia.com/gpu"


def test_replicas_are_limited_to_the_clients_that_mps_serves():
    assert offered(plan_of(shared("mps", gpu=48))) == {"gpu": 96}
    assert {error.code for error in plan_of(shared("mps", gpu=49)).errors} == {"MpsTooManyReplicas"}


@pytest.mark.parametrize("config", [shared("mps", gpu=2), by_memory("12GB", rename=None)])
def test_card_before_volta_is_left_out_of_mps_and_costs_the_others_nothing(config):
    old, new = replace(NODE.gpus[0], compute=(6, 1)), replace(NODE.gpus[1], compute=(7, 0))
    result = plan_of(config, replace(NODE, gpus=(old, new)))
    assert (offered(result), result.errors, codes_of(result)) == ({"gpu": 2}, (), ["MpsBeforeVolta"])
    assert (result.offers[0].reason.code, result.mps_daemons[GPU].gpus) == ("MpsBeforeVolta", (new.uuid,))


@pytest.mark.parametrize(
    ("trouble", "code"),
    [({"faulty": (GPU,)}, "MpsServerFault"), ({"waiting": {GPU: (7,)}}, "MpsClientWaits")],
)
def test_daemon_that_takes_no_client_keeps_running_and_loses_its_replicas_behind_the_fence(trouble, code):
    settings = settings_of(shared("mps", gpu=2))
    sound = plan(Facts(settings, NODE))
    facts = Facts(settings, NODE, mps=Mps(sound.mps_daemons, (GPU,), **trouble))
    result = plan(facts)
    assert (offered(result), result.mps_daemons, codes_of(result)) == ({}, sound.mps_daemons, [code])
    assert {offer.reason.code for offer in result.offers} == {code}
    assert (offered(kept(sound, facts)), offered(kept(result, facts))) == ({"gpu": 4}, {})

    claim = Claim(GPU, f"{NODE.gpus[0].uuid}::1", "team/first", mps=True)
    restarted = plan(facts._replace(holders=Holders((claim,), readmitting=frozenset({claim.key}))))
    assert [device.id for device in restarted.resources[GPU].devices() if device.healthy] == [claim.device_id]


def test_one_replica_starts_no_daemon_and_is_warned_about():
    result = plan_of(shared("mps", gpu=1))
    assert (offered(result), result.mps_daemons, codes_of(result)) == ({"gpu": 2}, {}, ["MpsOneReplica"])
    assert codes_of(plan_of(shared(gpu=1))) == []


CARDS = Node(
    tuple(
        Gpu(f"GPU-{n}", n, product, memory_mib=mib, reserved_mib=reserved, compute=(7, 5))
        for n, (product, mib, reserved) in enumerate(
            [("A100", 81920, 768), ("A2", 16384, 384), ("T1000", 8192, 256), ("T400", 2048, 256)]
        )
    )
)
PART = "nvidia.com/part"


@pytest.mark.parametrize(
    ("config", "replicas", "counts"),
    [
        (by_memory("8GB"), [10, 2, 1, 1], {"part": 13, "gpu": 1}),
        (by_memory("8GB", "timeSlicing"), [10, 2, 1, 1], {"part": 13, "gpu": 1}),
        (by_memory("256Mi"), [48, 48, 31, 7], {"part": 134}),
        (by_memory("256Mi", "timeSlicing"), [317, 62, 31, 7], {"part": 417}),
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


@pytest.mark.parametrize(
    "config", [by_memory("8GB", rename=None), by_memory("5Gi", rename=None), shared("mps", gpu=4)]
)
@pytest.mark.parametrize("name", catalog.NAMES)
def test_shares_add_up_to_no_more_than_the_driver_leaves(config, name):
    result = plan_of(config, name)
    for offer in result.offers:
        share, _ = result.mps_daemons[GPU].limits_on(offer.unit.uuid)
        assert 0 < share * offer.replicas <= offer.unit.memory_mib - (offer.unit.gpu.reserved_mib or 512)


@pytest.mark.parametrize(("reserved", "replicas"), [(393, 1), (None, 1), (0, 2)])
def test_t4_has_one_share_of_8gb_also_in_a_capture_that_lacks_what_is_reserved(reserved, replicas):
    node = Node((Gpu("GPU-0", 0, "Tesla T4", memory_mib=15360, reserved_mib=reserved),))
    assert offered(plan_of(by_memory("8GB", "timeSlicing"), node)) == {"part": replicas}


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

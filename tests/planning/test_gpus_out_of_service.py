"""A GPU that is cordoned, dead or renumbered costs that GPU, and moves nothing else."""

from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from nvdp.model import Claim, State
from nvdp.planning.allocation import Withheld, allocate
from nvdp.planning.facts import Holders
from nvdp.planning.plan import check
from tests.support.configs import codes_of, cut, offered, partitioned, plan_of, settings_of, shared
from tests.support.faults import xid_fault

GPU = "nvidia.com/gpu"
NODE = catalog.load("8xa100")
FIRST = NODE.gpus[0].uuid
CORDON = {FIRST: "fan\nfailed {0}"}


def without(node, index):
    """The node when this GPU has not answered since the boot."""
    gpus = tuple(gpu for gpu in node.gpus if gpu.index != index)
    return replace(node, gpus=gpus, skipped={str(index): "no answer"}, unreadable=(str(index),))


def counted(*counts, **fields):
    rules = [
        {"name": "gpu", "devices": count, "replicas": 2, "rename": f"pool{number}"}
        for number, count in enumerate(counts)
    ]
    return {"sharing": {"timeSlicing": {"resources": rules}}, **fields}


def names_by_index(result):
    return {offer.unit.index: offer.resource for offer in result.offers}


def test_cordon_withholds_one_gpu_and_its_text_stays_one_line():
    result = plan_of(shared(gpu=2), NODE, cordons=CORDON)
    reason = result.offers[0].reason
    assert (offered(result), result.offers[0].state) == ({"gpu": 14}, State.CORDONED)
    assert (reason.code, reason.message) == ("Cordoned", "taken out of service: fan\\nfailed {0}")
    with pytest.raises(Withheld, match="cordoned"):
        allocate(result, GPU, [f"{FIRST}::0"])


def test_cordon_takes_every_slice_and_puts_off_a_new_layout():
    node = cut("8xa100", {"3g.20gb": 1, "1g.5gb": 2})
    assert offered(plan_of({"flags": {"migStrategy": "mixed"}}, node, cordons=CORDON)) == {"gpu": 7}
    changes = plan_of(partitioned(7), NODE, cordons=CORDON).mig_changes
    assert [change.gpu.index for change in changes] == [1, 2, 3, 4, 5, 6, 7]


def test_fault_outweighs_a_cordon():
    assert (
        plan_of({}, NODE, cordons=CORDON, faults={FIRST: xid_fault(79)}).offers[0].reason.code == "GpuFault"
    )


def test_restarted_kubelet_finds_the_held_replica_of_a_cordoned_gpu_healthy():
    claim = Claim(GPU, f"{FIRST}::1", "team/job")
    holders = Holders((claim,), readmitting=frozenset({claim.key}))
    devices = plan_of(shared(gpu=2), NODE, cordons=CORDON, holders=holders).resources[GPU].devices()
    assert sorted((device.id, device.healthy) for device in devices if FIRST in device.id) == [
        (f"{FIRST}::0", False),
        (f"{FIRST}::1", True),
    ]


@pytest.mark.parametrize("dead", range(8))
@pytest.mark.parametrize(
    ("node", "config"),
    [
        ("8xa100", counted(3)),
        ("8xa100", counted(3, 5)),
        ("a100-t4", counted(3, resources={"gpus": [{"pattern": "*A100*", "name": "a100"}]})),
    ],
)
def test_dead_gpu_renames_no_other(node, config, dead):
    whole = catalog.load(node)
    expected = names_by_index(plan_of(config, whole))
    del expected[str(dead)]
    result = plan_of(config, without(whole, dead))
    assert names_by_index(result) == expected
    assert (result.errors, result.notices, result.skipped[str(dead)].code) == ((), (), "GpuUnreadable")


def test_count_past_what_is_left_shares_what_there_is_and_warns():
    node = replace(NODE, gpus=NODE.gpus[:7])
    check(settings_of(counted(3, 5)), node)
    result = plan_of(counted(3, 5), node)
    assert (offered(result), codes_of(result)) == ({"pool0": 6, "pool1": 8}, ["TooFewDevices"])


def test_config_keeps_the_old_index_and_the_runtime_gets_the_new_one():
    gpus = tuple(replace(gpu, driver_index=gpu.index - 1) for gpu in NODE.gpus[1:4])
    config = {"resources": {"ignore": [2]}, "flags": {"plugin": {"deviceIDStrategy": "index"}}}
    result = plan_of(config, replace(NODE, gpus=gpus))
    assert names_by_index(result) == {"1": GPU, "2": None, "3": GPU}
    assert allocate(result, GPU, [NODE.gpus[3].uuid]).envs == {"NVIDIA_VISIBLE_DEVICES": "2"}

"""Allocate goes on while a plan is being made, and no such allocation is lost."""

import pytest

from nvdp.hardware import catalog
from nvdp.kubelet import plan_store
from nvdp.planning import withdrawals
from nvdp.planning.facts import Facts
from nvdp.planning.holders.allocation_state import Checkpoint, KubeletSnapshot, Listing, observe
from nvdp.planning.plan import plan
from tests.support.configs import named, offered, partitioned, settings_of, shared

NODE = catalog.load("8xa100")
REPLICA = f"{NODE.gpus[0].uuid}::2"
START = observe(None, KubeletSnapshot(0, "run", Checkpoint(1, ()), Listing()))
IDLE = observe(START, KubeletSnapshot(5, "run", Checkpoint(2, ()), Listing()))


def facts_of(config):
    return Facts(settings_of(config), NODE)


@pytest.fixture
def store(monkeypatch):
    """A store in which a pod takes a replica in the middle of the next plan."""
    store = plan_store.PlanStore(clock=lambda: 5.0)
    store.replan(facts_of(shared(gpu=3)), IDLE)

    def interrupted(facts):
        monkeypatch.undo()
        store.allocate("nvidia.com/gpu", [[REPLICA]])
        return plan(facts)

    monkeypatch.setattr(withdrawals, "plan", interrupted)
    return store


@pytest.mark.parametrize(
    "config", [named(a100="*") | shared(a100=3), shared(gpu=2), shared("mps", gpu=3), partitioned(7)]
)
def test_allocation_during_a_change_of_form_keeps_its_gpu_back(store, config):
    result = store.replan(facts_of(config), IDLE)
    assert [claim.device_id for claim in result.offers[0].holders] == [REPLICA]
    assert result.offers[0].state == "waiting"
    assert NODE.gpus[0] not in [change.gpu for change in result.mig_changes]


def test_allocation_that_the_new_plan_grants_too_counts_for_the_plan_after(store):
    assert offered(store.replan(facts_of(shared(gpu=4)), IDLE)) == {"gpu": 32}
    assert offered(store.replan(facts_of(named(a100="*")), IDLE)) == {"a100": 7}

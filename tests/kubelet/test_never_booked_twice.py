"""Edits, pods, faults, restarts and crashes in any order, with each of nvdp's threads lagging at will."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nvdp.hardware import catalog
from nvdp.kubelet.plan_store import History, PlanStore
from nvdp.model import Event, Reading, Unit, uuid_of
from nvdp.planning import allocation_state, handover, health
from nvdp.planning.allocation import BadRequest, Withheld
from nvdp.planning.facts import Facts
from nvdp.simulation.node import SimulatedNode
from tests.support.configs import named, partitioned, settings_of, shared
from tests.support.kubelet_model import Booking, KubeletModel

FULL = catalog.load("a100-t4")
NODE = replace(FULL, gpus=FULL.gpus[1:3])
MIXED = {"flags": {"migStrategy": "mixed"}}
CONFIGS = [
    settings_of(MIXED | config)
    for config in (
        {},
        named(t4="*T4", a100="*A100*"),
        shared(gpu=2),
        shared(gpu=3),
        shared(gpu=2, rename=True),
        partitioned(2, key="*A100*"),
        partitioned(3, key="*A100*") | {"sharing": {"timeSlicing": {"replicas": 2}}},
        partitioned("none", key="*A100*"),
    )
]
configs, gpus, numbers = st.sampled_from(CONFIGS), st.sampled_from(NODE.gpus), st.integers(0, 20)


class BusyNode(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.kubelet, self.machine = KubeletModel(), SimulatedNode(NODE)
        self.now, self.pods, self.in_flight, self.health = 100.0, 0, None, {}
        self.parents = {}  # of every GPU and slice that there has been
        self.start_nvdp(History(), {})

    def start_nvdp(self, history, admitted):
        self.plans = PlanStore(history, lambda: self.now)
        self.stored = admitted
        self.state = None
        self.sent = {}
        self.jobs = []

    @initialize(config=configs, pod_resources=st.booleans())
    def begin(self, config, pod_resources):
        self.settings, self.kubelet.pod_resources = config, pod_resources
        self.settle()

    @rule(config=configs, heard=st.booleans())
    def edit(self, config, heard):
        self.settings = config
        self.replan()
        if heard:
            self.send_lists()

    @rule()
    def read(self):
        self.now += 0.01
        self.state = allocation_state.observe(self.state, self.kubelet.read(self.now), self.stored)

    @rule()
    def replan(self):
        if self.state:
            changing = frozenset(job.gpu.uuid for job in self.jobs)
            facts = Facts(self.settings, self.machine.node, health.faults(self.health), changing=changing)
            self.jobs += self.plans.replan(facts, self.state).mig_changes
            self.parents |= {unit.uuid: unit.parent for unit in self.machine.node.units()}

    @rule()
    def send_lists(self):
        if self.state and self.kubelet.up:
            plan = self.plans.plan
            lists = {name: list(resource.devices()) for name, resource in plan.resources.items()}
            for name, devices in (dict.fromkeys(self.sent, ()) | lists).items():
                if devices != self.sent.get(name) or allocation_state.wants_rewrite(plan, self.state):
                    self.kubelet.receive(name, devices)
            self.sent = lists

    @rule()
    def repartition(self):
        while self.jobs:
            job = self.jobs.pop()
            assert job.gpu.uuid not in map(self.parent_of, self.bookings()), "a held GPU was repartitioned"
            self.machine.repartition(job)

    @precondition(lambda self: self.kubelet.has_pods and not self.in_flight)
    @rule(pick=numbers, init_only=st.booleans(), recorded=st.booleans())
    def admit(self, pick, init_only, recorded):
        if free := self.kubelet.free():
            booking = Booking(*free[pick % len(free)], init_only)
            self.now += 0.01
            with suppress(BadRequest, Withheld):
                self.plans.allocate(booking.resource, [[booking.device_id]])
                assert self.parent_of(booking) not in health.faults(self.health), "a sick GPU was handed out"
                self.in_flight = booking
            if recorded:
                self.land()

    @rule()
    def land(self):
        if self.in_flight:
            self.pods += 1
            self.kubelet.record(f"default/pod-{self.pods}", self.in_flight)
            self.in_flight = None

    @precondition(lambda self: self.kubelet.running)
    @rule(pick=numbers)
    def end_pod(self, pick):
        self.kubelet.end(sorted(self.kubelet.running)[pick % len(self.kubelet.running)])

    @rule(gpu=gpus)
    def fail(self, gpu):
        self.health = health.step(self.health, self.settings, NODE, [Event(gpu.uuid, 79)], None, self.now)
        self.replan()

    @rule(ready=st.booleans())
    def restart_kubelet(self, ready):
        self.in_flight, self.sent = None, {}
        self.kubelet.stop()
        self.read()
        self.kubelet.start()
        self.kubelet.has_pods = ready

    @rule(keeps_state=st.booleans())
    def crash_nvdp(self, keeps_state):
        self.land()  # the kubelet records an answer faster than a process starts
        self.kubelet.healthy = {}
        self.start_nvdp(*((self.plans.history, self.state.admitted) if keeps_state else (History(), {})))
        self.read()
        self.replan()
        self.send_lists()

    @rule(seconds=st.sampled_from([0, 3, 15]))
    def turn(self, seconds):
        if seconds >= allocation_state.PENDING_SECONDS:
            self.land()
            self.kubelet.has_pods = True
        self.now += seconds
        well = {gpu.uuid: Reading(recovery_action=0) for gpu in NODE.gpus}
        self.health = health.step(self.health, self.settings, NODE, [], well, self.now)
        for step in (self.read, self.replan, self.send_lists, self.repartition):
            step()

    @rule()
    def settle(self):
        for _ in range(3):
            self.turn(15)

    def bookings(self):
        return [*self.kubelet.running.values(), *filter(None, [self.in_flight])]

    def parent_of(self, booking):
        return self.parents[uuid_of(booking.device_id)]

    @invariant()
    def no_gpu_has_incompatible_holders(self):
        for a, b in combinations(self.bookings(), 2):
            uuids = {uuid_of(a.device_id), uuid_of(b.device_id)}
            if len(uuids) == 1:
                replicas = "::" in a.device_id and "::" in b.device_id and a.device_id != b.device_id
                assert replicas and a.resource == b.resource, f"booked twice: {a} and {b}"
            elif self.parent_of(a) == self.parent_of(b):
                assert self.parent_of(a) not in uuids, f"booked twice: {a} and {b}"

    def teardown(self):
        if not hasattr(self, "settings"):
            return
        self.kubelet.pod_resources = True
        for _ in range(8):
            self.turn(700)
        held = set(map(self.parent_of, self.bookings()))
        idle = [gpu for gpu in self.machine.node.gpus if gpu.uuid not in held]
        offered = {uuid_of(each) for ids in self.kubelet.healthy.values() for each in ids}
        assert {unit.uuid for gpu in idle for unit in Unit.slices(gpu) or [Unit.whole(gpu)]} <= offered


def test_no_gpu_is_booked_twice_and_every_idle_one_is_offered_in_the_end():
    run_state_machine_as_test(BusyNode, settings=settings(max_examples=300, stateful_step_count=40))


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [(handover, "wait_for_holders", lambda *_: None), (allocation_state, "still_pending", lambda *_: {})],
    ids=["no hand-over", "no pending allocations"],
)
def test_the_model_catches_a_plugin_that_is_wrong(monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    quick = settings(max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=r"booked twice|was repartitioned"):
        run_state_machine_as_test(BusyNode, settings=quick)

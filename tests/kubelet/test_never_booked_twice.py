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
from nvdp.model import Event, Reading, Unit, token_number, uuid_of
from nvdp.planning.allocation import BadRequest, Withheld
from nvdp.planning.facts import Facts
from nvdp.planning.faults import health
from nvdp.planning.holders import allocation_state
from nvdp.planning.holders.processes import ProcessListing
from nvdp.planning.steps import handover
from nvdp.simulation.node import SimulatedNode
from tests.support.configs import named, partitioned, settings_of, shared
from tests.support.kubelet_model import Booking, KubeletModel

FULL = catalog.load("a100-t4")
NODE = replace(FULL, gpus=FULL.gpus[1:3])
MIXED = {"flags": {"migStrategy": "mixed"}}
ALIASED = {"resources": {"aliases": ["any"]}}
T4_APART = {"gpus": [{"pattern": "*T4", "name": "t4"}]}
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
        ALIASED,
        ALIASED | shared(gpu=2),
        {"resources": T4_APART | {"aliases": ["{model}", {"name": "any", "of": "t4"}]}},
    )
]
configs = st.sampled_from(CONFIGS)
gpus = st.sampled_from(NODE.gpus)
numbers = st.integers(0, 20)


class BusyNode(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.kubelet = KubeletModel()
        self.machine = SimulatedNode(NODE)
        self.now = 100.0
        self.pods = 0
        self.in_flight = None
        self.has_lost_checkpoint = False
        self.health = {}
        self.cordons = {}
        self.listing = ProcessListing()
        self.parents = {}  # of every GPU and slice that there has been
        self.start_nvdp(History(), {})

    def start_nvdp(self, history, admitted):
        self.plans = PlanStore(history, lambda: self.now)
        self.stored = admitted
        self.state = None
        self.sent = {}
        self.changes = []

    @initialize(config=configs, pod_resources=st.booleans(), is_old_kubelet=st.booleans())
    def begin(self, config, pod_resources, is_old_kubelet):
        self.settings = config
        self.kubelet.pod_resources = pod_resources
        self.kubelet.keeps_last_pod = is_old_kubelet
        self.kubelet.other_pods = {"kube-system/nvdp"}
        self.settle()

    @rule(config=configs, heard=st.booleans())
    def edit(self, config, heard):
        self.settings = config
        self.replan()
        if heard:
            self.send_lists()

    @rule(gpu=gpus)
    def toggle_cordon(self, gpu):
        self.cordons = dict.fromkeys(self.cordons.keys() ^ {gpu.uuid}, "a fan")
        self.replan()

    @rule()
    def read_kubelet(self):
        self.now += 0.01
        self.state = allocation_state.observe(self.state, self.kubelet.read(self.now), self.stored)

    @rule()
    def list_processes(self):
        self.now += 0.01
        pids = {unit.uuid: frozenset() for unit in self.machine.node.units()}
        for booking in self.kubelet.running.values():
            pids[uuid_of(booking.device_id)] |= {id(booking)}
        self.listing = ProcessListing(pids, self.now)

    @rule()
    def replan(self):
        if self.state:
            facts = Facts(
                self.settings,
                self.machine.node,
                health.faults(self.health),
                changing=frozenset(change.gpu.uuid for change in self.changes),
                cordons=self.cordons,
            )
            self.changes += self.plans.replan(facts, self.state, self.listing).mig_changes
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
        while self.changes:
            change = self.changes.pop()
            assert change.gpu.uuid not in map(self.parent_of, self.bookings()), "a held GPU was repartitioned"
            self.machine.repartition(change)
            self.list_processes()

    @precondition(lambda self: self.kubelet.has_pods and not self.in_flight)
    @rule(pick=numbers, init_only=st.booleans(), with_alias=st.booleans(), recorded=st.booleans())
    def admit(self, pick, init_only, with_alias, recorded):
        free = self.kubelet.free()
        devices = [key for key in free if token_number(key[1]) is None]
        if not devices:
            return
        resource, device_id = devices[pick % len(devices)]
        aliases = {name for name, alias in self.plans.plan.resources.items() if alias.base == resource}
        tokens = [key for key in free if with_alias and key[0] in aliases and key not in devices]
        booking = Booking(resource, device_id, init_only, tokens[pick % len(tokens)] if tokens else None)
        self.now += 0.01
        with suppress(BadRequest, Withheld):
            answers = [self.plans.allocate(name, [[wanted]])[0] for name, wanted in booking.keys]
            assert not any(answer.envs.get("NVIDIA_VISIBLE_DEVICES") for answer in answers[1:])
            assert self.parent_of(booking) not in health.faults(self.health), "a sick GPU was handed out"
            assert self.parent_of(booking) not in self.cordons, "a cordoned GPU was handed out"
            self.in_flight = booking
        if recorded:
            self.record()

    @rule()
    def record(self):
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

    @rule()
    def reset_faulty_gpus(self):
        lost = dict.fromkeys(health.faults(self.health), Reading(lost=True))
        self.health = health.step(self.health, self.settings, NODE, [], lost, self.now)

    @rule()
    def damage_checkpoint(self):
        self.kubelet.damage_checkpoint()

    # Only nvdp's own record then knows the holders. It cannot keep two pods off one replica of the same name.
    @precondition(lambda self: self.kubelet.pod_resources and "::" not in str(self.bookings()))
    @rule(ready=st.booleans())
    def restart_kubelet_without_its_checkpoint(self, ready):
        self.settle()
        self.kubelet.lose_checkpoint()
        self.has_lost_checkpoint = True
        self.restart_kubelet(ready)
        for step in (self.send_lists, self.read_kubelet, self.replan, self.send_lists):
            step()

    @precondition(lambda self: not self.kubelet.is_damaged)
    @rule(ready=st.booleans())
    def restart_kubelet(self, ready):
        self.in_flight = None
        self.sent = {}
        self.kubelet.stop()
        self.read_kubelet()
        self.kubelet.start()
        self.kubelet.has_pods = ready

    @rule(keeps_state=st.booleans())
    def crash_nvdp(self, keeps_state):
        self.record()  # the kubelet records an answer faster than a process starts
        self.kubelet.healthy = {}
        keeps_state |= self.has_lost_checkpoint
        self.start_nvdp(*((self.plans.history, self.state.admitted) if keeps_state else (History(), {})))
        for step in (self.list_processes, self.read_kubelet, self.replan, self.send_lists):
            step()

    @rule(seconds=st.sampled_from([0, 3, 15]))
    def turn(self, seconds):
        if seconds >= allocation_state.PENDING_SECONDS:
            self.record()
            self.kubelet.has_pods = True
        self.now += seconds
        well = {gpu.uuid: Reading(recovery_action=0) for gpu in NODE.gpus}
        self.health = health.step(self.health, self.settings, NODE, [], well, self.now)
        for step in (self.list_processes, self.read_kubelet, self.replan, self.send_lists, self.repartition):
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

    def check_that_every_token_holder_could_restart(self):
        resources = self.plans.plan.resources
        for alias, token in filter(None, (booking.token for booking in self.bookings())):
            assert alias in resources, f"{alias} was dropped under a pod"
            if resources[alias].tokens.capacity:
                assert token in self.kubelet.healthy[alias], f"{token} is held, but not healthy"

    def teardown(self):
        if not hasattr(self, "settings"):
            return
        self.kubelet.pod_resources = True
        self.cordons = {}
        self.settle()
        self.check_that_every_token_holder_could_restart()
        self.reset_faulty_gpus()
        for _ in range(8):
            self.turn(700)
        held = set(map(self.parent_of, self.bookings()))
        if self.kubelet.keeps_last_pod:
            # nvdp cannot know that this one is dead unless it saw the pod listed.
            held |= set(map(self.parent_of, self.kubelet.booked()))
        idle = [gpu for gpu in self.machine.node.gpus if gpu.uuid not in held]
        offered = {uuid_of(device_id) for ids in self.kubelet.healthy.values() for device_id in ids}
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
    monkeypatch.delattr(BusyNode, "teardown")  # so that only a double booking counts as caught
    quick = settings(max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=r"booked twice|was repartitioned"):
        run_state_machine_as_test(BusyNode, settings=quick)

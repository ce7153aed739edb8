"""Edits, pods, faults, restarts and crashes in any order, with each of nvdp's threads lagging at will.

The reconciler, the plan store and the fence are the real ones. The kubelet, the API server, the driver and
`nvdp mps-daemon` are models.
"""

import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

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

from nvdp.features.steering import admission
from nvdp.hardware import catalog
from nvdp.model import Event, Reading, State, Unit, token_number, uuid_of
from nvdp.planning import withdrawals
from nvdp.planning.allocation import BadRequest, Withheld
from nvdp.planning.holders import allocation_state
from nvdp.planning.matching import NoCardFits
from nvdp.planning.steps import handover
from tests.support.api_model import bound_pod, container
from tests.support.configs import MIXED_ALIASES, named, partitioned, shared
from tests.support.kubelet_model import Booking
from tests.support.reconciled import Reconciled

FULL = catalog.load("a100-t4")
NODE = replace(FULL, gpus=FULL.gpus[1:3])
MIXED = {"flags": {"migStrategy": "mixed"}}
ALIASED = {"resources": {"aliases": ["any"]}}
BY_MODEL = {"resources": {"aliases": ["{model}"]}}
T4_APART = {"gpus": [{"pattern": "*T4", "name": "t4"}]}
CONFIGS = [
    MIXED | config
    for config in (
        {},
        named(t4="*T4", a100="*A100*"),
        shared(gpu=2),
        shared(gpu=3),
        shared(gpu=2, rename=True),
        partitioned(2, key="*A100*"),
        partitioned(3, key="*A100*") | {"sharing": {"timeSlicing": {"replicas": 2}}},
        partitioned("none", key="*A100*"),
        shared("mps", gpu=2),
        shared("mps", gpu=3),
        ALIASED,
        BY_MODEL,
        BY_MODEL | shared(gpu=2),
        BY_MODEL | partitioned(2, key="*A100*"),
        BY_MODEL | partitioned("none", key="*A100*"),
        ALIASED | shared(gpu=2),
        {"resources": T4_APART | {"aliases": ["{model}", {"name": "any", "of": "t4"}]}},
    )
]
MODELS = {"nvidia.com/a100": NODE.gpus[0].uuid, "nvidia.com/t4": NODE.gpus[1].uuid}
configs = st.sampled_from(CONFIGS)
gpus = st.sampled_from([gpu.uuid for gpu in NODE.gpus])
numbers = st.integers(0, 20)


def ids_of(offer):
    return set(map(offer.device_id, range(offer.replicas))) if offer.state is State.OFFERED else set()


class BusyNode(RuleBasedStateMachine):
    start_with = None  # a config and the switches, in place of drawn ones

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.node = None
        self.pods = 0
        self.in_flight = None
        self.has_lost_checkpoint = False
        self.parents = {}  # of every GPU and slice that there has been

    @initialize(
        config=configs, pod_resources=st.booleans(), is_old_kubelet=st.booleans(), switches=st.integers(0, 2)
    )
    def begin(self, config, pod_resources, is_old_kubelet, switches):
        config, switches = self.start_with or (config, switches)
        fence, mixed = switches >= 1, switches >= 2
        node = self.node = Reconciled(
            self.folder, NODE, fence=fence, fence_seconds=10**6, overrides=MIXED_ALIASES if mixed else {}
        )
        node.workers.held_back = {"reconciler", "kubelet-watcher", "lists", "driver", "mps"}
        self.driver, self.kubelet = node.driver, node.kubelet
        self.kubelet.pod_resources = pod_resources
        self.kubelet.keeps_last_pod = is_old_kubelet
        self.kubelet.other_pods = {"kube-system/nvdp"}
        self.config = config
        node.start(config, seconds=0)
        self.settle()

    @property
    def plans(self):
        return self.node.parts.plans

    @property
    def faulty(self):
        return self.node.reconciler.view.faults

    @rule(config=configs, heard=st.booleans(), drained=st.booleans())
    def edit(self, config, heard, drained):
        self.config = config
        self.node.edit(config, seconds=0)
        self.replan()
        if drained and self.node.api:
            self.node.workers.advance(1.1)
            self.replan()
        if heard:
            self.send_lists()

    @rule(gpu=gpus)
    def toggle_cordon(self, gpu):
        cordons = self.node.parts.cordons
        cordons.uncordon(gpu) if gpu in cordons.reasons else cordons.cordon(gpu, "a fan")
        self.replan()

    @rule()
    def read_kubelet(self):
        self.node.workers.advance(0.01)
        self.kubelet.watcher.read_now()

    @rule()
    def list_processes(self):
        self.node.workers.advance(0.01)
        pids = {}
        for booking in self.kubelet.running.values():
            uuid = uuid_of(booking.device_id)
            pids[uuid] = pids.get(uuid, frozenset()) | {id(booking)}
        self.driver.processes = pids
        self.driver.poll(self.node.clock())

    @rule()
    def replan(self):
        before = self.plans.plan
        zero_since = dict(self.node.api.zero_since) if self.node.api else None
        self.node.mps.report(self.node.clock())
        self.node.reconciler.reconcile()
        self.node.workers.advance()
        assert "SideJobFailed" not in self.node.warning_codes()
        self.parents |= {unit.uuid: unit.parent for unit in self.driver.node.units()}
        if zero_since is not None:
            self.check_that_only_a_fault_withdraws_unfenced(before, zero_since)

    def check_that_only_a_fault_withdraws_unfenced(self, before, zero_since):
        after = self.plans.plan
        awaited = {name for pod in self.node.api.pods for name in pod.spec.requests()}
        is_faulty = self.is_faulty
        for name, resource in before.resources.items():
            now_offered = after.resources[name].offers if name in after.resources else ()
            stay = {each for offer in now_offered for each in ids_of(offer)}
            lost = [offer for offer in resource.offers if not ids_of(offer) <= stay and not is_faulty(offer)]
            devices = before.resources[resource.base].offers if resource.tokens.healthy else ()
            # A partial alias also gives up tokens while an admission waits, which test_steering.py covers.
            tokens = sum(
                len(ids_of(offer)) for offer in devices if not (is_faulty(offer) or resource.carriers)
            )
            if lost or tokens > (after.resources[name].tokens.healthy if name in after.resources else 0):
                is_drained = (
                    zero_since.get(name, float("inf")) <= self.node.clock() - 1 and name not in awaited
                )
                assert is_drained, f"{name} was withdrawn unfenced"

    def is_faulty(self, offer):
        """A device that the kubelet would book twice cannot wait either."""
        holders = self.plans.holders
        gpu = offer.unit.parent
        claims = [claim for claim in holders.claims if self.parents.get(uuid_of(claim.device_id)) == gpu]
        is_unsafe = holders.unknown or any(claim.forgotten for claim in claims)
        return gpu in self.faulty or (offer.sharing == "mps" and self.node.mps.is_dead) or is_unsafe

    @rule()
    def send_lists(self):
        self.kubelet.get_lists()

    @rule()
    def repartition(self):
        if change := self.driver.change:
            assert change.gpu.uuid not in map(self.parent_of, self.bookings()), "a held GPU was repartitioned"
            self.driver.finish_change()
            self.list_processes()

    @rule(is_dead=st.booleans())
    def run_mps_daemon(self, is_dead=False):
        self.record()
        self.node.mps.obey()
        self.node.mps.is_dead = is_dead
        self.replan()

    @precondition(lambda self: self.node.api)
    @rule(pick=numbers)
    def update_node_and_bind_a_pod(self, pick):
        """The kubelet's update restores the counts for a moment, in which a pod can be bound."""
        counts = {name: len(device_ids) for name, device_ids in self.kubelet.healthy.items()}
        self.node.api.kubelet_writes(counts)
        if names := [name.removeprefix("nvidia.com/") for name, count in counts.items() if count]:
            self.node.api.bind(bound_pod("on-its-way", container(**{names[pick % len(names)]: 1})))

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
        token = tokens[pick % len(tokens)] if tokens else None
        if resource in self.plans.plan.resources and self.plans.plan.resources[resource].is_steered:
            device_id = self.steer(
                resource, [each for name, each in devices if name == resource], token, init_only
            )
            if device_id is None:
                return
        booking = Booking(resource, device_id, init_only, token)
        self.node.workers.advance(0.01)
        with suppress(BadRequest, Withheld):
            answers = [self.plans.allocate(name, [[wanted]])[0] for name, wanted in booking.keys]
            assert not any(answer.envs.get("NVIDIA_VISIBLE_DEVICES") for answer in answers[1:])
            gpu = self.parent_of(booking)
            assert gpu not in self.faulty, "a sick GPU was handed out"
            is_cordoned = gpu in self.node.parts.cordons.reasons and not self.plans.losing
            assert not is_cordoned, "a cordoned GPU was handed out"
            if token and self.would_start(booking):
                assert gpu == MODELS.get(token[0], gpu), "a container started on a card that lacks its alias"
            is_mps = "CUDA_MPS_PIPE_DIRECTORY" in answers[0].envs
            daemons = [name for name, daemon in self.node.mps.running.items() if gpu in daemon.gpus]
            assert daemons == ([resource] if is_mps else []), "the GPU is not in the MPS daemon that it needs"
            self.in_flight = booking._replace(mps=is_mps)
        if recorded:
            self.record()

    @precondition(lambda self: self.kubelet.has_pods and not self.in_flight)
    @rule(config=configs, pick=numbers, with_alias=st.booleans())
    def edit_between_two_admissions(self, config, pick, with_alias):
        """Single rules would seldom fall into this order, in which nvdp has not read the kubelet."""
        self.admit(pick, init_only=False, with_alias=with_alias, recorded=True)
        self.edit(config, heard=True, drained=True)
        self.admit(pick, init_only=False, with_alias=with_alias, recorded=True)

    def would_start(self, booking):
        """With the pod in sight the choice itself must be right. Otherwise PreStartContainer may stop it."""
        alias = self.plans.plan.resources[booking.token[0]]
        if alias.carriers and (self.node.parts.steering._is_blind() or not self.kubelet.pod_resources):
            return uuid_of(booking.device_id) in alias.carriers
        return alias.tokens.capacity > 0

    def steer(self, base, available, token, init_only):
        """The kubelet's call for a preference, during which nvdp's other threads go on."""
        names = [base, *(token[:1] if token else ())]
        asked = container(**{name.removeprefix("nvidia.com/"): 1 for name in names})
        pod = bound_pod(
            f"pod-{self.pods + 1}", *([] if init_only else [asked]), init=[asked] if init_only else []
        )
        self.kubelet.other_pods.add(pod.metadata.path)
        self.node.api.bind(*self.node.api.pods, pod)
        call = self.node.parts.steering.steer(base, available, [], 1)
        try:
            while True:
                next(call)
                self.node.workers.advance(0.6)
                self.replan()
                self.send_lists()
        except StopIteration as answer:
            return answer.value[0]
        except NoCardFits:
            return None
        finally:
            self.kubelet.other_pods.remove(pod.metadata.path)
            self.node.api.bind(*self.node.api.pods[:-1])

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
        self.driver.raise_event(Event(gpu, 79))
        self.replan()

    @rule()
    def reset_faulty_gpus(self):
        self.driver.readings = dict.fromkeys(self.faulty, Reading(lost=True))
        self.list_processes()
        self.replan()
        self.driver.readings = {gpu.uuid: Reading(recovery_action=0) for gpu in NODE.gpus}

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
        self.kubelet.stop()
        self.read_kubelet()
        self.kubelet.start()
        self.kubelet.has_pods = ready

    @rule(keeps_state=st.booleans())
    def crash_nvdp(self, keeps_state):
        self.record()  # the kubelet records an answer faster than a process starts
        self.kubelet.healthy = {}
        self.driver.change = None
        if not (keeps_state or self.has_lost_checkpoint):
            for name in ("served.json", "holders.json"):
                (self.node.options.state_dir / name).unlink(missing_ok=True)
        self.node.start(self.config, seconds=0)
        for step in (self.list_processes, self.read_kubelet, self.replan, self.send_lists):
            step()

    @rule(seconds=st.sampled_from([0, 3, 15]))
    def turn(self, seconds):
        if seconds >= allocation_state.PENDING_SECONDS:
            self.record()
            self.kubelet.has_pods = True
            self.node.mps.obey()
            if self.node.api:
                self.node.api.bind()
        self.node.workers.advance(seconds)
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
            # A partial alias loses a token with its card, and has it back for a restarted kubelet.
            offers = resources[resources[alias].base].offers if resources[alias].carriers else ()
            if resources[alias].tokens.capacity and all(offer.state is State.OFFERED for offer in offers):
                assert token in self.kubelet.healthy[alias], f"{token} is held, but not healthy"

    def teardown(self):
        try:
            if self.node:
                self.check_that_every_idle_gpu_is_offered_in_the_end()
        finally:
            shutil.rmtree(self.folder)

    def check_that_every_idle_gpu_is_offered_in_the_end(self):
        self.kubelet.pod_resources = True
        for gpu in NODE.gpus:
            self.node.parts.cordons.uncordon(gpu.uuid)
        self.settle()
        self.check_that_every_token_holder_could_restart()
        self.reset_faulty_gpus()
        for _ in range(8):
            self.turn(700)
        held = set(map(self.parent_of, self.bookings()))
        if self.kubelet.keeps_last_pod:
            # nvdp cannot know that this one is dead unless it saw the pod listed.
            held |= set(map(self.parent_of, self.kubelet.booked()))
        if any(booking.mps for booking in (*self.bookings(), *self.kubelet.booked())):
            return  # no GPU joins or leaves an MPS daemon that has a client
        idle = [gpu for gpu in self.driver.node.gpus if gpu.uuid not in held]
        offered = {uuid_of(device_id) for ids in self.kubelet.healthy.values() for device_id in ids}
        assert {unit.uuid for gpu in idle for unit in Unit.slices(gpu) or [Unit.whole(gpu)]} <= offered


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "nvdp")


def test_no_gpu_is_booked_twice_and_every_idle_one_is_offered_in_the_end():
    run_state_machine_as_test(BusyNode, settings=settings(max_examples=300, stateful_step_count=40))


def test_the_model_catches_a_plugin_that_takes_any_free_card(monkeypatch):
    """A search would be slow to find it, since most of its steps leave this config."""
    monkeypatch.setattr(admission, "match", lambda cards, need, *_: cards.free[: need.size])
    node = BusyNode()
    node.begin(MIXED | BY_MODEL, pod_resources=True, is_old_kubelet=False, switches=2)
    with pytest.raises(AssertionError, match="lacks its alias"):
        node.admit(1, init_only=False, with_alias=True, recorded=True)
    shutil.rmtree(node.folder)


@pytest.mark.parametrize(
    ("module", "name", "broken", "start_with"),
    [
        (handover, "wait_for_holders", lambda *_: None, ({}, 0)),
        (allocation_state, "still_pending", lambda *_: {}, ({}, 0)),
        (withdrawals, "losing_devices", lambda *_: frozenset(), ({}, 1)),
    ],
    ids=["no hand-over", "no pending allocations", "no fence"],
)
def test_the_model_catches_a_plugin_that_is_wrong(monkeypatch, module, name, broken, start_with):
    monkeypatch.setattr(BusyNode, "start_with", start_with)
    monkeypatch.setattr(module, name, broken)
    monkeypatch.setattr(BusyNode, "check_that_every_idle_gpu_is_offered_in_the_end", lambda _: None)
    quick = settings(max_examples=500, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=r"booked twice|was repartitioned|withdrawn unfenced"):
        run_state_machine_as_test(BusyNode, settings=quick)

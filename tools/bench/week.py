"""This module simulates a week of a mixed fleet, to count how long pods wait beside a card that they may use.

The controller's own state, choice and second try run against a model of the scheduler and of ResourceQuota.
The other rule is that of 0.2.0: the first alias of the quota that has room, whatever the nodes say.
"""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from statistics import mean

import msgspec
from msgspec.structs import replace

from nvdp.controller.webhook import second_try
from nvdp.controller.webhook.cluster_state import ClusterState
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import pod_marks
from nvdp.kube import objects
from nvdp.kube.objects import Quantity
from tools.bench.rows import row

HOUR, DAY = 3600, 86400
GPU = "nvidia.com/gpu"
T4, A100, H100 = (f"{GPU}-{model}" for model in ("t4", "a100", "h100"))
NODES = {T4: (24, 4), A100: (12, 8), H100: (6, 8)}  # how many, and the cards of each
# Two teams have each quota. Together they may ask for 1.5 times the fleet.
QUOTAS = [{T4: 24, A100: 20}, {A100: 28, H100: 16}, {H100: 20, A100: 24}, {T4: 48}]
_SERVICE_SHARE = 0.5
_JOB_SHAPES = {(1, 1): 60, (1, 2): 15, (1, 4): 15, (4, 1): 6, (2, 4): 4}  # by pods and cards, in percent
_MEAN_JOB_SECONDS = 2 * HOUR
_DRAIN_SECONDS = 2 * HOUR
_SCALING_SECONDS = 600
_ROUND_SECONDS = 2  # the controller's
_UNSCHEDULABLE = objects.PodStatus(
    conditions=(objects.ApiCondition("PodScheduled", "False", "Unschedulable"),)
)


@dataclass(eq=False)
class _Owner:
    team: str
    name: str
    cards: int
    wanted: int
    seconds: float | None = None  # a Job's pods run this long
    pods: list["_Pod"] = field(default_factory=list)


@dataclass(eq=False)
class _Pod:
    owner: _Owner
    model: str
    stored: objects.Pod
    node: str | None = None


def _amounts(counts):
    return {name: Quantity(amount) for name, amount in counts.items()}


class _Week:
    def __init__(self, seed, load, has_controller):
        self._has_controller = has_controller
        self._now = 0.0
        self._events = []
        self._numbers = count()
        self._state = ClusterState(ResourceNames())
        self._free = {f"{model}/{n}": cards for model, (nodes, cards) in NODES.items() for n in range(nodes)}
        self._drained = set()
        self._quotas = {f"team-{number}": quota for number, quota in enumerate(QUOTAS * 2)}
        self._used = Counter()
        self._owners = []
        self._waits = {}
        self.held_seconds = self.waited_seconds = self.waited_by_services = 0
        for node in self._free:
            self._put_node(node)
        for team, quota in self._quotas.items():
            self._put_quota(team, quota)
        self._plan(random.Random(seed), load * sum(self._free.values()))

    def _plan(self, draw, mean_cards):
        """Each team's demand follows its quota's size. A service swings by half of its mean in a day."""
        cards_of_job = sum(pods * cards * share for (pods, cards), share in _JOB_SHAPES.items()) / 100
        for team, quota in self._quotas.items():
            demand = (
                mean_cards * sum(quota.values()) / sum(sum(each.values()) for each in self._quotas.values())
            )
            self._owners.append(service := _Owner(team, f"service-of-{team}", 1, 0))
            phase = draw.uniform(0, DAY / 4)
            for at in range(0, 7 * DAY, _SCALING_SECONDS):
                swing = 1 + math.sin(2 * math.pi * (at + phase) / DAY) / 2
                self._at(at, self._scale, service, round(demand * _SERVICE_SHARE * swing))
            at = 0
            while (
                at := at + draw.expovariate(demand * (1 - _SERVICE_SHARE) / cards_of_job / _MEAN_JOB_SECONDS)
            ) < 7 * DAY:
                ((pods, cards),) = draw.choices(list(_JOB_SHAPES), list(_JOB_SHAPES.values()))
                job = _Owner(
                    team, f"job-{next(self._numbers)}", cards, pods, draw.expovariate(1 / _MEAN_JOB_SECONDS)
                )
                self._at(at, self._submit, job)
        for day in range(7):
            at, node = (day + draw.random()) * DAY, draw.choice(list(self._free))
            self._at(at, self._drain, node)
            self._at(at + _DRAIN_SECONDS, self._uncordon, node)

    def run(self):
        while self._now < 7 * DAY:
            while self._events and self._events[0][0] <= self._now:
                _, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            self._settle()
            if self._has_controller and self._try_again():
                self._settle()
            beside_free = [pod for pod in self._pods() if not pod.node and self._has_free_card(pod)]
            movable = [pod for pod in beside_free if pod.owner.seconds is None]
            seconds = (self._events[0][0] if self._events else 7 * DAY) - self._now
            seconds = min(seconds, _ROUND_SECONDS) if movable and self._has_controller else seconds
            self.held_seconds += seconds * sum(pod.owner.cards for pod in self._pods() if pod.node)
            self.waited_seconds += seconds * sum(pod.owner.cards for pod in beside_free)
            self.waited_by_services += seconds * len(movable)
            self._now += seconds
        return self

    def _at(self, at, action, *arguments):
        heapq.heappush(self._events, (at, next(self._numbers), action, arguments))

    def _pods(self):
        return (pod for owner in self._owners for pod in owner.pods)

    def _scale(self, service, wanted):
        service.wanted = wanted
        for pod in sorted(service.pods, key=lambda pod: not pod.node)[wanted:]:
            self._remove(pod)

    def _submit(self, job):
        self._owners.append(job)
        spec = objects.ControllerSpec(parallelism=job.wanted)
        self._state.put_job(
            f"{job.team}/{job.name}", objects.Controller(objects.Metadata(uid=job.name), spec)
        )

    def _finish(self, pod):
        if pod in pod.owner.pods:
            self._remove(pod)
            pod.owner.wanted -= 1
            if not pod.owner.wanted:
                self._owners.remove(pod.owner)

    def _drain(self, node):
        self._drained.add(node)
        self._put_node(node)
        for pod in [pod for pod in self._pods() if pod.node == node]:
            self._remove(pod)

    def _uncordon(self, node):
        self._drained.discard(node)
        self._put_node(node)

    def _settle(self):
        """Waiting pods are tried first, and then each new one as it is made."""
        for pod in self._pods():
            if not pod.node:
                self._schedule(pod)
        for owner in self._owners:
            while len(owner.pods) < owner.wanted and (pod := self._create(owner)):
                self._schedule(pod)

    def _create(self, owner):
        with_room = [model for model in self._quotas[owner.team] if self._has_room(owner, model)]
        if not with_room:
            return None
        kind, group = ("Job", "batch/v1") if owner.seconds else ("ReplicaSet", "apps/v1")
        name = f"pod-{next(self._numbers)}"
        reference = objects.Owner(kind, owner.name, True, group, owner.name)
        metadata = objects.Metadata(name, owner.team, name, owner_references=(reference,))
        spec = objects.PodSpec((objects.Container("main", objects.Resources(_amounts({GPU: owner.cards}))),))
        model = with_room[0]
        if self._has_controller:
            siblings = self._state.siblings(metadata, self._now)
            decision = self._state.admission(objects.Pod(metadata, spec)).decide(spec, metadata, siblings)
            model, spec = decision.choices[0].best.name, decision.spec
            if model not in with_room:
                return None
            given = msgspec.json.encode(pod_marks.Given(models={model: GPU}, request=name)).decode()
            metadata = replace(metadata, annotations={pod_marks.GIVEN: given})
        owner.pods.append(pod := _Pod(owner, model, objects.Pod(metadata, spec)))
        self._used[owner.team, model] += owner.cards
        return pod

    def _schedule(self, pod):
        """To the node with most free cards, since the default scheduler spreads."""
        if node := max(self._nodes_for(pod, pod.model), key=self._free.get, default=None):
            pod.node = node
            self._free[node] -= pod.owner.cards
            self._put_pod(pod, spec=replace(pod.stored.spec, node_name=node), status=objects.PodStatus())
            if pod.owner.seconds:
                self._at(self._now + pod.owner.seconds, self._finish, pod)
        elif pod.stored.status != _UNSCHEDULABLE:
            self._put_pod(pod, status=_UNSCHEDULABLE)

    def _remove(self, pod):
        pod.owner.pods.remove(pod)
        self._used[pod.owner.team, pod.model] -= pod.owner.cards
        if pod.node:
            self._free[pod.node] += pod.owner.cards
        self._state.put_pod(pod.stored.metadata.path, None)

    def _try_again(self):
        waits, moves = {}, []
        for line, pods in second_try.lines(list(self._state.waiting.values())).items():
            wait = self._waits.get(line, second_try.Wait())
            waits[line], more = second_try.step(self._state, pods, wait, 10 - len(moves), self._now)
            moves += more
        self._waits = waits
        second_try.release(self._state, moves)
        for pod in [pod for pod in self._pods() if any(pod.stored is move.pod for move in moves)]:
            self._remove(pod)
        return moves

    def _has_room(self, owner, model):
        return self._used[owner.team, model] + owner.cards <= self._quotas[owner.team][model]

    def _nodes_for(self, pod, model):
        own = (node for node in self._free if node.startswith(model) and node not in self._drained)
        return (node for node in own if self._free[node] >= pod.owner.cards)

    def _has_free_card(self, pod):
        models = (model for model in self._quotas[pod.owner.team] if self._has_room(pod.owner, model))
        return any(any(self._nodes_for(pod, model)) for model in models)

    def _put_pod(self, pod, **fields):
        pod.stored = replace(pod.stored, **fields)
        if self._has_controller:
            self._state.put_pod(pod.stored.metadata.path, pod.stored)

    def _put_node(self, name):
        model = name.rpartition("/")[0]
        amounts = _amounts({GPU: NODES[model][1], model: NODES[model][1], "pods": 110})
        spec = objects.NodeSpec(unschedulable=name in self._drained)
        self._state.put_node(
            name, objects.ApiNode(objects.Metadata(name), spec, objects.NodeState(amounts, amounts))
        )

    def _put_quota(self, team, limits):
        annotations = {
            "nvdp.local/assign": " ".join(limits),
            "nvdp.local/only-with-alias": " ".join(f"{GPU}={model}" for model in limits),
        }
        metadata = objects.Metadata(
            "gpus", team, labels={"nvdp.local/closed": "true"}, annotations=annotations
        )
        hard = {f"requests.{name}": limit for name, limit in (limits | {GPU: sum(limits.values())}).items()}
        self._state.put_quota(
            metadata.path, objects.ResourceQuota(metadata, objects.QuotaSpec(_amounts(hard)))
        )


def week(bench):
    cards = sum(nodes * each for nodes, each in NODES.values())
    for load in (0.6, 0.75, 0.9):
        for has_controller, rule in ((False, "0.2.0's rule"), (True, "the controller")):
            weeks = [_Week(seed, load, has_controller).run() for seed in range(bench.rounds)]
            held = mean(each.held_seconds for each in weeks)
            waited = mean(each.waited_seconds for each in weeks)
            by_services = mean(each.waited_by_services for each in weeks)
            work = (
                f"Waiting beside a free card at {load:.0%} demand under {rule} (% of hours held; "
                f"{waited / HOUR:,.0f} card-hours, {by_services / HOUR:,.0f} by services; "
                f"{held / (7 * DAY * cards):.0%} held)"
            )
            yield row(work, 100 * waited / held, most=1 if has_controller else None, is_ratio=False)

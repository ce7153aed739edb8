"""This module carries out the verdicts of `evictions`, and tells each pod what became of it."""

import logging
import time
from math import inf

from prometheus_client import Counter, Gauge

from nvdp.controller.parts import ControllerParts
from nvdp.controller.recovery import evictions
from nvdp.controller.recovery.evictions import Action, Evictions, Fleet, Ground, Policy, Verdict
from nvdp.controller.recovery.facts import NodeFacts, PodFacts, pod_facts
from nvdp.features.switches import EVICT_ON_FAULT, EVICT_OVER_SHARE
from nvdp.kube.client.api import PODS, ApiFailure
from nvdp.kube.client.events import Target
from nvdp.kube.objects import Object, Pod
from nvdp.kube.removal import RETRY_SECONDS
from nvdp.support.errors import one_line
from nvdp.support.workers import NEVER, Clock

log = logging.getLogger(__name__)

SWITCHES = {Ground.FAULT: EVICT_ON_FAULT, Ground.OVER_SHARE: EVICT_OVER_SHARE}
_LOOK_SECONDS = 1.0  # nothing says when the Lease or the watches come back
_PAUSE_SECONDS = 0.2  # between two steps, so that a storm of changes leaves time for the webhook
_MOST_EVICTIONS_IN_A_STEP = 20  # the brake must be able to stop the rest


class Evictor:
    def __init__(self, parts: ControllerParts, unix_time: Clock = time.time) -> None:
        grounds = frozenset(ground for ground, switch in SWITCHES.items() if switch in parts.options.switches)
        self._policy = Policy(grounds, parts.options.evict_grace_seconds)
        self._parts = parts
        self._unix_time = unix_time
        # These four are written by the watches, under their lock.
        self._troubled: dict[str, NodeFacts] = {}
        self._cards = 0
        self._pods: dict[str, PodFacts] = {}  # by UID
        self._uids: dict[str, str] = {}  # by "namespace/name"
        self._state = Evictions()
        self._stepped_at = -inf
        self._retry_at: dict[str, float] = {}  # by UID, as is the next
        self._told: dict[str, str] = {}  # the reason of the pod's last Event
        self._evicted = Counter(
            "nvdp_controller_evictions",
            "Pods that this replica has evicted.",
            ["cause"],
            registry=parts.metrics,
        )
        for ground in grounds:
            self._evicted.labels(ground)
        about = "1 while so many GPUs have failed together that no pod is evicted."
        brake = Gauge("nvdp_controller_eviction_brake", about, registry=parts.metrics)
        brake.set_function(lambda: self._state.outbreak is not None)
        self._job = parts.workers.side_job("evictor", self._step)

    def put_node(self, name: str, before: NodeFacts, after: NodeFacts) -> None:
        self._cards += after.cards - before.cards
        self._troubled.pop(name, None)
        if after.is_troubled:
            self._troubled[name] = after
        if self._troubled or before.is_troubled:
            self._job.wake()

    def put_pod(self, path: str, pod: Pod | None) -> None:
        after = pod_facts(path, pod) if pod else None
        before = self._pods.get(self._uids.get(path, ""))
        if after == before:
            return
        if after:
            self._pods[after.uid], self._uids[path] = after, after.uid
        else:
            del self._uids[path]
        if before and not (after and after.uid == before.uid):
            del self._pods[before.uid]
        if any(each and each.node in self._troubled for each in (before, after)):
            self._job.wake()

    def _step(self, now: float) -> float:
        if now < self._stepped_at + _PAUSE_SECONDS:
            return self._stepped_at + _PAUSE_SECONDS
        if not self._parts.watches.is_current:
            self._state = evictions.unseeing(self._state)
            return now + _LOOK_SECONDS
        self._stepped_at = now
        with self._parts.watches.lock:
            fleet = Fleet(dict(self._troubled), self._cards, self._pods.get)
        before = self._state
        self._state, verdicts, due_at = evictions.step(before, fleet, self._policy, now, self._unix_time())
        if self._state.outbreak and not before.outbreak:
            log.warning("the brake is on, and no pod is evicted: %s", self._state.outbreak)
        elif before.outbreak and not self._state.outbreak:
            log.info("the brake is off, since fewer GPUs are faulty")
        cases = self._state.cases
        self._told = {uid: reason for uid, reason in self._told.items() if uid in cases}
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in cases}
        return min(due_at, self._carry_out(verdicts, now))

    def _carry_out(self, verdicts: list[Verdict], now: float) -> float:
        due_at = NEVER
        requests = 0
        # The longest wait comes first, or pods that their budgets hold would use up every step.
        for verdict in sorted(verdicts, key=lambda each: self._retry_at.get(each.pod.uid, -inf)):
            if not self._parts.election.is_leader:
                return now + _LOOK_SECONDS
            retry_at = self._retry_at.get(verdict.pod.uid, -inf)
            if retry_at == NEVER:
                continue  # it is evicted, and the watch has yet to show that
            if verdict.action is Action.SPARE:
                self._tell(
                    verdict, "GpuEvictionSkipped", f"nvdp does not evict this pod, because {verdict.why_not}"
                )
            elif verdict.action is Action.HOLD:
                words = f"nvdp evicts no pod until fewer GPUs are faulty, because {verdict.why_not}"
                self._tell(verdict, "GpuEvictionHeld", words)
            else:
                if now >= retry_at and requests < _MOST_EVICTIONS_IN_A_STEP:
                    requests += 1
                    retry_at = NEVER if self._evict(verdict) else now + RETRY_SECONDS
                    self._retry_at[verdict.pod.uid] = retry_at
                due_at = min(due_at, max(retry_at, now))
        return due_at

    def _evict(self, verdict: Verdict) -> bool:
        """A refusal concerns this pod alone."""
        api = self._parts.client.api(SWITCHES[verdict.ground].purpose("evict pods"))
        try:
            refusal = api.evict(Object(metadata=verdict.pod.metadata))
        except ApiFailure as failure:
            refusal = one_line(failure.answer.message)
        if refusal is None:
            self._evicted.labels(verdict.ground).inc()
            self._tell(verdict, "GpuEvicted", "nvdp has evicted this pod")
        else:
            self._tell(
                verdict, "GpuEvictionBlocked", f"nvdp cannot evict this pod yet, and keeps trying ({refusal})"
            )
        return refusal is None

    def _tell(self, verdict: Verdict, reason: str, words: str) -> None:
        pod = verdict.pod
        if self._told.get(pod.uid) != reason:
            self._told[pod.uid] = reason
            message = one_line(f"{words}. Its {verdict.trouble}")
            log.warning("%s: %s", pod.path, message)
            self._parts.events.add(Target.of(PODS, pod.metadata), reason, message)

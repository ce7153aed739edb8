"""This module works out who holds each device. It combines four sources, since no single one says.

- The kubelet's checkpoint has every allocation, init containers too, but is not rewritten when a pod ends.
- PodResources names the pods, but omits init containers and is empty just after a kubelet restart.
- A pending allocation, nvdp's note of an Allocate call, covers the moment before either knows of it.
- nvdp's own record of admitted pods outlasts a checkpoint that is damaged or lost.

A device is held if any of them says so. A dead pod leaves the checkpoint because a PodResources call
makes the kubelet forget it, and the next device list makes the kubelet write the file.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from nvdp.model import Claim
from nvdp.planning.facts import Holders, OtherPlugins, ServedAs

PENDING_SECONDS = 10.0
_OVERTAKE_SECONDS = 1.0
_SETTLE_SECONDS = 2.0
_RESTART_SECONDS = 60.0  # the longest that a restarted kubelet is taken to be admitting its pods again
_OTHER_PLUGIN_RETURN_SECONDS = 5.0
_UNREADABLE_SECONDS = 10.0  # a device list mends a damaged checkpoint well within this
_LONGEST_ADMISSION_SECONDS = 60.0
_LONGEST_INIT_SECONDS = 3600.0  # past this, only its processes speak for a forgotten init container

PendingAllocations = dict[Claim, float]  # with the time of the Allocate call


class Checkpoint(NamedTuple):
    version: object
    claims: tuple[Claim, ...] | None  # None: the file is there, but unreadable


class Listing(NamedTuple):
    """The answer of PodResources."""

    pods: frozenset[str] = frozenset()
    claims: tuple[Claim, ...] = ()


class KubeletSnapshot(NamedTuple):
    """One reading of the kubelet. The listing is taken before the checkpoint."""

    at: float
    kubelet: str | None = None  # differs from one run of the kubelet to the next; None while it is down
    checkpoint: Checkpoint | None = None
    listing: Listing | None = None
    blind_spot: str = ""
    others: OtherPlugins = OtherPlugins()

    @property
    def recorded(self) -> tuple[Claim, ...] | None:
        return self.checkpoint.claims if self.checkpoint else None


@dataclass(frozen=True)
class AdmittedPod:
    """nvdp's own record of a pod that the checkpoint has shown. It is stored, by the pod's UID."""

    claims: tuple[Claim, ...]
    first_seen: float
    name: str | None = (
        None  # PodResources never ties a name to a pod whose init containers alone have devices
    )
    listed_by: str | None = None  # the last run of the kubelet that listed the pod
    recorded_by: str | None = None  # the last run that is known to have had its allocations
    ended: bool = False  # kubelets before 1.32 keep their last pod in the checkpoint, dead or not
    forgotten: bool = False  # the kubelet came back without its allocations
    possible_names: frozenset[str] = frozenset()  # while it has no name: the pods that it may be


class ApiPod(NamedTuple):
    """A pod that the daemon's watch has shown. One that it has not may just be newer than the watch."""

    name: str
    is_gone: bool = False


class KubeletRestart(NamedTuple):
    at: float
    awaited: frozenset[str]  # the pods that ran before
    back_at: float = inf  # when all of them were listed again
    admitted_at: float = inf  # when the API server's pods were; the kubelet admits those in one batch


@dataclass(frozen=True)
class AllocationState:
    snapshot: KubeletSnapshot
    started_at: float
    admitted: dict[str, AdmittedPod] = field(default_factory=dict)
    first_seen: dict[Claim, float] = field(default_factory=dict)
    pods: dict[str, float] = field(default_factory=dict)  # with the time when each was first listed
    api_pods: dict[str, ApiPod] = field(default_factory=dict)  # of the admitted ones, by UID
    written_after: float = -inf  # the checkpoint is known to be newer than this
    unreadable_since: float = inf
    restart: KubeletRestart | None = None

    @property
    def complete(self) -> bool:
        """Whether a device that no source shows is really idle."""
        snapshot = self.snapshot
        if snapshot.recorded is not None:
            # An earlier plugin's last Allocate may not have reached the file yet.
            settled = snapshot.listing is not None and snapshot.at - self.started_at >= _SETTLE_SECONDS
            return self.written_after > -inf or settled
        if snapshot.listing is None:
            return False
        if snapshot.checkpoint is None:
            return self.restart is None or not self.restart.awaited
        # A file that stays unreadable has a format that nvdp does not know, and waiting cannot help.
        return self.restart is None and snapshot.at - self.unreadable_since >= _UNREADABLE_SECONDS


def observe(
    state: AllocationState | None,
    snapshot: KubeletSnapshot,
    stored: Mapping[str, AdmittedPod] | None = None,
    live_pods: Mapping[str, str] | None = None,
) -> AllocationState:
    """The state after one more snapshot.

    `stored` is an earlier process's record, for the first. `live_pods` has the names by UID of the node's
    pods that have not ended, while the API server is watched.
    """
    before = state or AllocationState(snapshot, snapshot.at, dict(stored or {}))
    restart = _restart_at_start(before) if state is None else _restart(before, snapshot)
    just_restarted = restart and snapshot.at - restart.at < _OTHER_PLUGIN_RETURN_SECONDS
    if just_restarted and not snapshot.others.sockets:
        snapshot = snapshot._replace(others=before.snapshot.others)  # a starting kubelet deletes every socket

    is_unreadable = snapshot.checkpoint is not None and snapshot.recorded is None
    after = replace(
        before,
        snapshot=snapshot,
        written_after=before.snapshot.at if _is_rewritten(before, snapshot) else before.written_after,
        unreadable_since=min(before.unreadable_since, snapshot.at) if is_unreadable else inf,
        pods=_pods(before, snapshot, restart),
        api_pods=_api_pods(before, live_pods),
        restart=restart,
    )
    admitted = _admitted_pods(before, after)
    api_pods = {uid: pod for uid, pod in after.api_pods.items() if uid in admitted}
    after = replace(after, admitted=admitted, api_pods=api_pods)

    claims = [*(snapshot.listing.claims if snapshot.listing else ())]
    claims += [claim for pod in after.admitted.values() if not pod.ended for claim in pod.claims]
    first_seen = {claim: before.first_seen.get(claim, snapshot.at) for claim in claims}
    return replace(after, first_seen=first_seen if after.complete else before.first_seen | first_seen)


def is_news(before: AllocationState, after: AllocationState) -> bool:
    """Whether a plan may differ. While the kubelet restarts, it can do so by time alone."""
    timeless = replace(after, snapshot=after.snapshot._replace(at=before.snapshot.at))
    return timeless != before or after.complete != before.complete or after.restart is not None


def _is_rewritten(before: AllocationState, snapshot: KubeletSnapshot) -> bool:
    earlier = before.snapshot.checkpoint
    if snapshot.checkpoint is None:
        return False
    return earlier is None or snapshot.checkpoint.version != earlier.version


def _pods(
    before: AllocationState, snapshot: KubeletSnapshot, restart: KubeletRestart | None
) -> dict[str, float]:
    if snapshot.listing is None:
        return before.pods
    listed = {name: before.pods.get(name, snapshot.at) for name in snapshot.listing.pods}
    return before.pods | listed if restart else listed


def _api_pods(before: AllocationState, live_pods: Mapping[str, str] | None) -> dict[str, ApiPod]:
    if live_pods is None:
        return before.api_pods
    earlier = {uid: pod._replace(is_gone=True) for uid, pod in before.api_pods.items()}
    return earlier | {uid: ApiPod(name) for uid, name in live_pods.items()}


def _restart_at_start(state: AllocationState) -> KubeletRestart | None:
    snapshot = state.snapshot
    of_earlier_run = [pod for pod in state.admitted.values() if pod.listed_by != snapshot.kubelet]
    if snapshot.listing and snapshot.listing.pods and not of_earlier_run:
        return None
    return KubeletRestart(snapshot.at, frozenset(pod.name for pod in of_earlier_run if pod.name))


def _restart(before: AllocationState, snapshot: KubeletSnapshot) -> KubeletRestart | None:
    restart = before.restart
    if snapshot.kubelet is None or snapshot.kubelet != before.snapshot.kubelet:
        awaited = frozenset(before.pods) | (restart.awaited if restart else frozenset())
        restart = KubeletRestart(snapshot.at, awaited)
    if restart is None:
        return None
    listing = snapshot.listing or Listing()
    if _awaits_holders(before.admitted, snapshot):
        return restart
    if listing.pods and listing.pods >= restart.awaited:
        restart = restart._replace(back_at=min(restart.back_at, snapshot.at))
    # Static pods come back at once, and the others only when the API server answers.
    of_static_pods = {claim.key for claim in snapshot.recorded or () if _is_static(claim.pod_uid)}
    if any(claim.key not in of_static_pods for claim in listing.claims):
        restart = restart._replace(admitted_at=min(restart.admitted_at, snapshot.at))
    ends_at = restart.at + _RESTART_SECONDS
    if restart.admitted_at < inf:
        ends_at = max(ends_at, restart.admitted_at + _SETTLE_SECONDS)
    return restart if snapshot.at < min(ends_at, restart.back_at + _SETTLE_SECONDS) else None


def _is_static(pod_uid: str) -> bool:
    """A static pod's UID is a hash of its manifest, where any other's is a UUID with dashes."""
    return bool(pod_uid) and "-" not in pod_uid


def _awaits_holders(admitted: Mapping[str, AdmittedPod], snapshot: KubeletSnapshot) -> bool:
    """Whether the checkpoint has a pod that an earlier run of the kubelet listed, and this one has not."""
    if snapshot.listing is None:
        return False
    recorded = {claim.pod_uid for claim in snapshot.recorded or ()}
    return any(
        uid in recorded and pod.listed_by != snapshot.kubelet and pod.name not in snapshot.listing.pods
        for uid, pod in admitted.items()
        if pod.name
    )


def _admitted_pods(before: AllocationState, after: AllocationState) -> dict[str, AdmittedPod]:
    snapshot = after.snapshot
    if snapshot.recorded is None:
        return {uid: _with_presence(pod, after) for uid, pod in before.admitted.items()}

    claims_by_uid: dict[str, list[Claim]] = defaultdict(list)
    for claim in snapshot.recorded:
        claims_by_uid[claim.pod_uid].append(claim)
    listed = snapshot.listing.claims if snapshot.listing else ()
    names = {(claim.key, claim.container): claim.holder for claim in listed}
    # The listing is the older reading, so a name in it may belong to the pod before.
    taken_names = {pod.name for pod in before.admitted.values()}
    is_own_write = snapshot.kubelet == before.snapshot.kubelet and _is_rewritten(before, snapshot)

    admitted = {}
    for uid, claims in claims_by_uid.items():
        pod = before.admitted.get(uid) or AdmittedPod((), snapshot.at)
        pod = replace(pod, claims=tuple(claims), forgotten=False)
        name = next(filter(None, (names.get((claim.key, claim.container)) for claim in claims)), None)
        if name and pod.name is None and (uid in before.admitted or name not in taken_names):
            pod = replace(pod, name=name)
        if snapshot.kubelet and (name or is_own_write or uid not in before.admitted):
            pod = replace(pod, recorded_by=snapshot.kubelet)
        admitted[uid] = _with_presence(pod, after)
    for uid, pod in before.admitted.items():
        if uid not in admitted and _is_forgotten(pod, after):
            admitted[uid] = replace(_with_presence(pod, after), forgotten=True)
    return admitted


def _with_presence(pod: AdmittedPod, state: AllocationState) -> AdmittedPod:
    """A pod has ended once the very kubelet process that listed it lists it no more."""
    snapshot = state.snapshot
    if snapshot.listing is None or snapshot.kubelet is None:
        return pod
    if pod.name:
        may_be_listed = pod.name in snapshot.listing.pods
    else:
        pod = replace(pod, possible_names=_possible_names(pod, state, snapshot.listing))
        earliest = pod.first_seen - _LONGEST_ADMISSION_SECONDS
        may_be_listed = any(state.pods[name] >= earliest for name in snapshot.listing.pods)
    if may_be_listed:
        return replace(pod, listed_by=snapshot.kubelet, ended=False)
    return replace(pod, ended=pod.ended or pod.listed_by == snapshot.kubelet)


def _possible_names(pod: AdmittedPod, state: AllocationState, listing: Listing) -> frozenset[str]:
    """Without the API server's word, the pods that arrived with it.

    Pods that nvdp finds at its start may be of any age, so they count only if nothing else is known.
    """
    for claim in pod.claims:
        if watched := state.api_pods.get(claim.pod_uid):
            return frozenset({watched.name})
    if pod.possible_names and pod.first_seen < state.started_at:
        return pod.possible_names
    arrivals = {
        name for name in listing.pods if abs(state.pods[name] - pod.first_seen) <= _LONGEST_ADMISSION_SECONDS
    }
    if pod.first_seen > state.started_at:
        arrivals = {name for name in arrivals if state.pods[name] > state.started_at}
    return pod.possible_names | arrivals


def _is_forgotten(pod: AdmittedPod, state: AllocationState) -> bool:
    """Whether a pod that has left the checkpoint may still run, because the kubelet lost that file.

    PodResources never names a pod whose init containers alone have devices. So such a pod counts while any
    of its possible names is listed, for an hour at most.
    """
    snapshot = state.snapshot
    if pod.ended or pod.recorded_by == snapshot.kubelet:
        return False
    may_be_in_init = pod.name is None and snapshot.at < pod.first_seen + _LONGEST_INIT_SECONDS
    if snapshot.listing is None:
        return state.restart is not None or (pod.forgotten and (pod.name is not None or may_be_in_init))
    if may_be_in_init and pod.possible_names & snapshot.listing.pods:
        return True
    if pod.name in snapshot.listing.pods:
        # With devices, it is a new pod of the same name.
        return not any(claim.holder == pod.name for claim in snapshot.listing.claims)
    has_ended = pod.name is not None and pod.listed_by == snapshot.kubelet
    return state.restart is not None and not has_ended


def still_pending(pending: PendingAllocations, state: AllocationState) -> PendingAllocations:
    """The allocations that the kubelet has neither recorded nor had ample time to."""
    if not pending:
        return {}
    known_until = state.written_after
    if state.snapshot.recorded is None:
        known_until = state.snapshot.at if state.complete else -inf
    listed_at: dict[tuple[str, str], float] = {}
    recorded_at: dict[tuple[str, str], float] = {}
    for claim, seen in state.first_seen.items():
        times = listed_at if claim.listed else recorded_at
        times[claim.key] = max(seen, times.get(claim.key, -inf))

    def is_known(claim: Claim, at: float) -> bool:
        # Checkpoint writes can land out of order, so an older one may yet replace a fresh record.
        has_lasted = state.snapshot.at >= at + _OVERTAKE_SECONDS
        return listed_at.get(claim.key, -inf) >= at or (has_lasted and recorded_at.get(claim.key, -inf) >= at)

    return {
        claim: at
        for claim, at in pending.items()
        if known_until < at + PENDING_SECONDS and not is_known(claim, at)
    }


def holders(state: AllocationState, pending: PendingAllocations, served: dict[str, ServedAs]) -> Holders:
    known = _merged_claims(state)
    # Not knowing is never idle: whatever was on offer may have been taken.
    presumed = [
        Claim(last.resource, last.device_id, "a pod that may have taken it", mps=last.mps)
        for last in (() if state.complete else served.values())
    ]
    unrecorded = [
        claim
        for claim in (*pending, *presumed)
        if claim.key not in known or known[claim.key].mps != claim.mps
    ]
    is_unreadable = state.unreadable_since < inf
    return Holders(
        claims=(*known.values(), *unrecorded),
        forms=served,
        unknown=is_unreadable and not state.complete and not served,
        blind_spot=state.snapshot.blind_spot
        or ("the kubelet's checkpoint is unreadable" if is_unreadable else ""),
        readmitting=_readmitting(state),
        others=state.snapshot.others,
    )


def _merged_claims(state: AllocationState) -> dict[tuple[str, str], Claim]:
    """One claim for each device: the pod's name from PodResources, and the rest from the checkpoint."""
    merged = {claim.key: claim for claim in reversed(state.first_seen) if claim.listed}
    for claim in state.first_seen:
        if claim.listed:
            continue
        pod = state.admitted.get(claim.pod_uid)
        known = merged.get(claim.key)
        if known is None:
            holder = pod.name if pod and pod.name else claim.holder
            merged[claim.key] = claim._replace(holder=holder, forgotten=bool(pod and pod.forgotten))
        elif known.mps is None:
            merged[claim.key] = claim._replace(holder=known.holder, container=known.container, listed=True)
    return dict(sorted(merged.items()))


def _readmitting(state: AllocationState) -> frozenset[tuple[str, str]]:
    """The devices without which a restarted kubelet would reject a running pod, checkpoint or not.

    That of a pod that is gone would only draw new pods, which Allocate must refuse.
    """
    restart = state.restart
    if restart is None or state.snapshot.at >= restart.admitted_at + _SETTLE_SECONDS:
        return frozenset()
    gone = {uid: pod.name for uid, pod in state.api_pods.items() if pod.is_gone}
    return frozenset(
        claim.key
        for claim, seen in state.first_seen.items()
        if seen <= restart.at
        and not (claim.holder in gone.values() if claim.listed else claim.pod_uid in gone)
    )


def may_be_listed(claim: Claim, state: AllocationState) -> bool:
    """PodResources lists a pod whose init container has the device, but does not say that it has it."""
    snapshot = state.snapshot
    pod = state.admitted.get(claim.pod_uid)
    return claim.listed or bool(
        pod and snapshot.listing and pod.listed_by == snapshot.kubelet and not pod.ended
    )


def still_held(claims: Iterable[Claim], listing: Listing | None) -> set[str]:
    """The device IDs of those claims that a fresh listing does not show to have ended."""
    listed = {claim.key for claim in listing.claims} if listing else None
    return {claim.device_id for claim in claims if listed is None or not claim.listed or claim.key in listed}


def wants_rewrite(awaited: Sequence[Claim], state: AllocationState) -> bool:
    """Whether a fresh checkpoint could mend a damaged one, or drop a dead pod that something waits for."""
    snapshot = state.snapshot
    if snapshot.listing is None:
        return False
    if snapshot.recorded is None:
        return bool(awaited) or not state.complete
    if state.restart and _awaits_holders(state.admitted, snapshot):
        return True
    recorded = {claim.key for claim in snapshot.recorded}
    # A pending allocation has no UID, and it too ends only with a newer checkpoint.
    return any(not claim.listed and (claim.key in recorded or not claim.pod_uid) for claim in awaited)

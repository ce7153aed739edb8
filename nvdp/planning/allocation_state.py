"""What nvdp believes about who holds what, from sources that are each wrong in their own way.

- The kubelet's checkpoint has every booking, init containers too, but is not rewritten when a pod ends.
- PodResources names the pods, but omits init containers and is empty just after a kubelet restart.
- A grant, nvdp's own note of an Allocate, covers the moment before either knows of it.

A device is held if any of them says so. A dead pod leaves the checkpoint because a PodResources call
makes the kubelet forget it, and the next device list makes the kubelet write the file.
"""

from math import inf
from typing import NamedTuple

from nvdp.model import EMPTY, Claim, Plan
from nvdp.planning.facts import Holders, OtherPlugins, ServedAs

GRANT_SECONDS = 10.0
_OVERTAKE_SECONDS = 1.0
_SETTLE_SECONDS = 2.0
_RESTART_SECONDS = 60.0
_RIVAL_RETURN_SECONDS = 5.0


class Checkpoint(NamedTuple):
    version: object
    claims: tuple[Claim, ...] | None  # None: there, but unreadable


class Listing(NamedTuple):
    pods: frozenset[str] = frozenset()
    claims: tuple[Claim, ...] = ()


class KubeletSnapshot(NamedTuple):
    """One reading of the kubelet. The listing is taken before the checkpoint."""

    at: float
    kubelet: object | None = None  # differs from one run of the kubelet to the next; None while it is down
    checkpoint: Checkpoint | None = None
    listing: Listing | None = None
    blind_spot: str = ""
    others: OtherPlugins = OtherPlugins()


class Restart(NamedTuple):
    at: float
    awaited: frozenset[str]  # the pods that ran before
    back_at: float = inf  # when all of them were listed again
    admitted_at: float = inf  # when a pod with devices was; the kubelet admits its pods in one batch


class AllocationState(NamedTuple):
    look: KubeletSnapshot
    opened_at: float
    first_seen: dict[Claim, float] = EMPTY
    written_after: float = -inf  # the checkpoint is known to be newer than this
    pods: frozenset[str] = frozenset()
    restart: Restart | None = None

    @property
    def recorded(self) -> tuple[Claim, ...] | None:
        return self.look.checkpoint.claims if self.look.checkpoint else None

    @property
    def complete(self) -> bool:
        """Whether a device that no source shows is really idle."""
        listed = self.look.listing is not None
        if self.recorded is not None:
            # An earlier plugin's last Allocate may not have reached the file yet.
            settled = listed and self.look.at - self.opened_at >= _SETTLE_SECONDS
            return self.written_after > -inf or settled
        if self.restart is None:
            return listed
        return listed and self.look.checkpoint is None and not self.restart.awaited


def observe(book: AllocationState | None, look: KubeletSnapshot) -> AllocationState:
    """The book after one more look."""
    before = book or AllocationState(look, look.at)
    restart = _restart(book, look)
    if restart and look.at - restart.at < _RIVAL_RETURN_SECONDS and not look.others.sockets:
        look = look._replace(others=before.look.others)  # a starting kubelet deletes every socket
    rewritten = look.checkpoint and (
        not before.look.checkpoint or look.checkpoint.version != before.look.checkpoint.version
    )
    after = AllocationState(
        look,
        before.opened_at,
        written_after=before.look.at if rewritten else before.written_after,
        pods=look.listing.pods if look.listing and not restart else before.pods,
        restart=restart,
    )
    claims = (*(look.listing.claims if look.listing else ()), *(after.recorded or ()))
    first_seen = {claim: before.first_seen.get(claim, look.at) for claim in claims}
    return after._replace(first_seen=first_seen if after.complete else before.first_seen | first_seen)


def _restart(book: AllocationState | None, look: KubeletSnapshot) -> Restart | None:
    if book is None:
        return None if look.listing and look.listing.pods else Restart(look.at, frozenset())
    restart = book.restart
    if look.kubelet is None or look.kubelet != book.look.kubelet:
        restart = Restart(look.at, book.pods)
    if restart and look.listing and look.listing.pods and look.listing.pods >= restart.awaited:
        restart = restart._replace(back_at=min(restart.back_at, look.at))
    if restart and look.listing and look.listing.claims:
        restart = restart._replace(admitted_at=min(restart.admitted_at, look.at))
    if restart and look.at < min(restart.at + _RESTART_SECONDS, restart.back_at + _SETTLE_SECONDS):
        return restart
    return None


def unsettled(grants: dict[Claim, float], book: AllocationState) -> dict[Claim, float]:
    """The grants that the kubelet has neither recorded nor had ample time to."""
    if not grants:
        return {}
    known_until = book.written_after
    if book.recorded is None:
        known_until = book.look.at if book.complete else -inf
    sightings: dict[tuple[str, str], list[tuple[Claim, float]]] = {}
    for claim, seen in book.first_seen.items():
        sightings.setdefault(claim[:2], []).append((claim, seen))

    def is_recorded(grant: Claim, at: float) -> bool:
        # Checkpoint writes can land out of order, so an older one may yet replace a fresh record.
        lasted = book.look.at >= at + _OVERTAKE_SECONDS
        return any(seen >= at and (claim.listed or lasted) for claim, seen in sightings.get(grant[:2], ()))

    return {g: at for g, at in grants.items() if known_until < at + GRANT_SECONDS and not is_recorded(g, at)}


def holders(book: AllocationState, grants: dict[Claim, float], forms: dict[str, ServedAs]) -> Holders:
    merged: dict[tuple[str, str], Claim] = {}
    for claim in sorted(book.first_seen, key=lambda claim: not claim.listed):
        first = merged.setdefault(claim[:2], claim)
        if first.mps is None:
            merged[claim[:2]] = first._replace(mps=claim.mps, channels=claim.channels)
    # Not knowing is never idle: whatever was on offer may have been taken.
    presumed = [
        Claim(form.resource, form.device_id, "a pod that may have taken it", mps=form.mps)
        for form in (() if book.complete else forms.values())
    ]
    unrecorded = [c for c in (*grants, *presumed) if c[:2] not in merged or merged[c[:2]].mps != c.mps]
    unreadable = book.look.checkpoint is not None and book.recorded is None
    return Holders(
        claims=(*merged.values(), *unrecorded),
        forms=forms,
        unknown=unreadable and not book.complete and not forms,
        blind_spot=book.look.blind_spot or ("the kubelet's checkpoint is unreadable" if unreadable else ""),
        readmitting=_readmitting(book),
        others=book.look.others,
    )


def _readmitting(book: AllocationState) -> frozenset[tuple[str, str]]:
    restart = book.restart
    if restart is None or book.look.at >= restart.admitted_at + _SETTLE_SECONDS:
        return frozenset()
    return frozenset(claim[:2] for claim, seen in book.first_seen.items() if seen <= restart.at)


def wants_rewrite(plan: Plan, book: AllocationState) -> bool:
    """Whether something waits on a record that a fresh checkpoint might drop."""
    can_help = book.look.listing is not None and book.look.checkpoint is not None
    return can_help and any(not claim.listed for claim in plan.old_claims)

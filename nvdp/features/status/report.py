"""This module declares all that a daemon has to publish after a pass."""

from typing import NamedTuple

from msgspec.structs import replace

from nvdp.kube.published import NodeStatus


class Condition(NamedTuple):
    type: str
    status: str  # "True", "False" or "Unknown"
    reason: str
    message: str


class PodNotice(NamedTuple):
    """A warning for one pod, which gets it once as an Event while it stays in the reports."""

    pod: str  # its UID, or else "namespace/name"
    reason: str
    message: str
    uuid: str = ""  # the GPU or slice, for a fault


class ApplicationXid(NamedTuple):
    uuid: str
    xid: int
    times: int  # since the daemon's start
    notices: tuple[PodNotice, ...]  # for the pods that hold the device now


class NodeReport(NamedTuple):
    """Only `status` goes into the annotation."""

    status: NodeStatus
    conditions: tuple[Condition, ...]
    notices: tuple[PodNotice, ...] = ()
    application_xids: tuple[ApplicationXid, ...] = ()
    present: frozenset[str] | None = None  # each device's UUID, index and address; None before the first plan

    def status_after(self, before: NodeStatus) -> NodeStatus:
        """After a reboot, nvdp may start several times before a driver can show that a fault is gone."""
        if self.present:
            return self.status
        unjudged = (device for device in before.faults() if device not in self.status.faults())
        return replace(self.status, earlier_faults=tuple(dict.fromkeys(unjudged)))

    def dated_after(self, before: NodeStatus, unix_time: float) -> NodeStatus:
        """The status to publish. A broken card keeps its date through a restart, and so holds the brake."""
        status = self.status_after(before)
        known = before.broken if before.boot_id == status.boot_id else ()
        if not self.present:
            return replace(status, broken=known)
        since = {card.index: card.since for card in known}
        dated = (replace(card, since=since.get(card.index, int(unix_time))) for card in status.broken)
        return replace(status, broken=tuple(dated))

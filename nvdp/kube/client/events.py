"""This module derives Events from two published statuses, and sends them sparingly.

The earlier status may be one that another daemon left on the Node, which is why a restart repeats nothing.
An Event's name is a hash of what it says, so a repeat raises the count of the first one.
"""

import time
from collections.abc import Iterator
from hashlib import sha256
from http import HTTPStatus
from typing import NamedTuple

from nvdp.kube.client.own_node import ApiObject, Feature, OwnNode
from nvdp.kube.objects import Pod
from nvdp.kube.published import NodeStatus, WithheldDevice, summary
from nvdp.model import State

FAULT = "GpuFault"
WAITING = "GpuWaiting"
EVICTED = "GpuEvicted"
EVICTION_BLOCKED = "GpuEvictionBlocked"
EVICTION_SKIPPED = "GpuEvictionSkipped"
_WARNINGS = frozenset({FAULT, "GpuConfigRejected", EVICTED, EVICTION_BLOCKED, EVICTION_SKIPPED})
_MOST_MESSAGE_CHARACTERS = 1000
_MOST_REMEMBERED = 256


class Announcement(NamedTuple):
    """What one Kubernetes Event says."""

    reason: str
    message: str


def node_events(before: NodeStatus, after: NodeStatus, present: frozenset[str]) -> Iterator[Announcement]:
    """Every change but a wait. `present` keeps a GPU that has vanished from passing for one that is well."""
    for line in summary(_entered(before, after, State.UNHEALTHY)):
        yield Announcement(FAULT, line)
    if recovered := _left(before, after, present, State.UNHEALTHY):
        yield Announcement("GpuRecovered", f"GPU {recovered}: the fault is gone")
    for line in summary(_entered(before, after, State.CORDONED)):
        yield Announcement("GpuCordoned", line)
    if uncordoned := _left(before, after, present, State.CORDONED):
        yield Announcement("GpuUncordoned", f"GPU {uncordoned}: no longer cordoned")

    config = after.config
    if config.problems and config.problems != before.config.problems:
        yield Announcement("GpuConfigRejected", "keeping the last good config: " + "; ".join(config.problems))
    elif before.config.problems and not config.problems:
        yield Announcement("GpuConfigAccepted", f"config {config.hash} is in force")

    recut: dict[str, list[str]] = {}
    for index in sorted((before.mig.keys() | after.mig.keys()) & present):
        if before.mig.get(index) != after.mig.get(index):
            recut.setdefault(after.mig.get(index, "no MIG"), []).append(index)
    for layout, indexes in recut.items():
        yield Announcement("MigLayoutChanged", f"GPU {', '.join(indexes)}: the layout is now {layout}")


def waits(status: NodeStatus) -> dict[tuple[str, str], WithheldDevice]:
    """By device and reason code. The message is no part of the key, since it changes as each pod ends."""
    return {(_id(device), device.code): device for device in status.withheld if device.state == State.WAITING}


def _id(device: WithheldDevice) -> str:
    return device.uuid or device.index


def _entered(before: NodeStatus, after: NodeStatus, state: State) -> list[WithheldDevice]:
    known = {(_id(device), device.message) for device in before.withheld if device.state == state}
    return [d for d in after.withheld if d.state == state and (_id(d), d.message) not in known]


def _left(before: NodeStatus, after: NodeStatus, present: frozenset[str], state: State) -> str:
    # A fault hides a cordon, and does not end it.
    remaining = [device for device in after.withheld if device.state in (state, State.UNHEALTHY)]
    gone = present - {name for device in remaining for name in (device.index, device.uuid)}
    return ", ".join(d.index for d in before.withheld if d.state == state and _id(d) in gone)


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class EventRecorder:
    def __init__(self, own_node: OwnNode, feature: Feature) -> None:
        self._node = own_node
        self._feature = feature
        self._counts: dict[str, int] = {}  # by the Event's name, oldest first

    def send_to_node(self, event: Announcement, repeats: int) -> None:
        # As the kubelet does, give the name for the UID: that is what `kubectl describe node` searches for.
        target = {"apiVersion": "v1", "kind": "Node", "name": self._node.name, "uid": self._node.name}
        self._send(target, event, repeats)

    def send_to_pod(self, pod: Pod, event: Announcement) -> None:
        target = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.metadata.namespace,
            "name": pod.metadata.name,
            "uid": pod.metadata.uid,
        }
        self._send(target, event, repeats=1)

    def _send(self, target: dict[str, str], event: Announcement, repeats: int) -> None:
        namespace = target.get("namespace", "default")
        name = "nvdp." + sha256(repr((target["uid"], *event)).encode()).hexdigest()[:24]
        now = timestamp()

        def patch(**fields: object) -> ApiObject:
            return self._node.patch_event(self._feature, namespace, name, {"lastTimestamp": now, **fields})

        count = self._counts.get(name, 0)
        if count and patch(count=count + repeats).get("code") == HTTPStatus.NOT_FOUND:
            count = 0
        if not count:
            body = self._body(name, target, event) | {
                "count": repeats,
                "firstTimestamp": now,
                "lastTimestamp": now,
            }
            if self._node.create_event(self._feature, namespace, body).get("code") == HTTPStatus.CONFLICT:
                count = patch().get("count", 0)  # an earlier daemon's; nvdp has no right to get it
                patch(count=count + repeats)
        self._counts.pop(name, None)
        self._counts[name] = count + repeats
        if len(self._counts) > _MOST_REMEMBERED:
            del self._counts[next(iter(self._counts))]

    def _body(self, name: str, target: dict[str, str], event: Announcement) -> ApiObject:
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name},
            "involvedObject": target,
            "type": "Warning" if event.reason in _WARNINGS else "Normal",
            "reason": event.reason,
            "message": event.message[:_MOST_MESSAGE_CHARACTERS],
            "source": {"component": "nvdp", "host": self._node.name},
            "reportingComponent": "nvdp",
            "reportingInstance": self._node.name,
        }

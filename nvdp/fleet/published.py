"""The format of the Node annotation in which each daemon publishes its state.

The daemon writes it and the cluster commands read it, and the two may be of different releases. So a field
that is absent takes its default, and one that is unknown is skipped.
"""

import msgspec

ANNOTATION = "nvdp.local/status"
VERSION = 1
MOST_BYTES = 8192
HEALTHY_CONDITION = "GPUsHealthy"
CONFIG_CONDITION = "GPUConfigInForce"


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Defaults are left out, because every watcher of Nodes receives this text."""


class PublishedConfig(_Part, frozen=True):
    hash: str = ""
    key: str | None = None
    problems: tuple[str, ...] = ()  # why the config on disk is not in force


class PublishedResource(_Part, frozen=True):
    capacity: int = 0
    healthy: int = 0
    cards: int = 0  # the physical GPUs behind it; 0 for an alias or an IMEX domain
    base: str | None = None  # set for an alias


class WithheldDevice(_Part, frozen=True):
    """A GPU or slice that is not offered."""

    index: str
    state: str
    code: str = ""
    message: str = ""
    uuid: str | None = None
    resource: str | None = None
    waits_for: tuple[str, ...] = ()  # pods, as "namespace/name"


class PublishedWarning(_Part, frozen=True):
    code: str
    message: str


class NodeStatus(_Part, frozen=True):
    version: int
    nvdp: str  # the release that wrote it
    boot_id: str = ""  # stale once it differs from the Node's status.nodeInfo.bootID
    stopped: bool = False  # the daemon has ended, and no other has written since
    config: PublishedConfig = PublishedConfig()
    resources: dict[str, PublishedResource] = {}
    withheld: tuple[WithheldDevice, ...] = ()
    warnings: tuple[PublishedWarning, ...] = ()  # the driver's problem and unoffered aliases among them
    omitted: int = 0  # entries that were dropped to keep within MOST_BYTES

"""A config after reading: checked, complete and frozen. `where` is a rule's place, for messages."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nvdp.config.selectors import Address, Pattern
from nvdp.model import Layout, Sharing


class Flags(NamedTuple):
    """The settings that a command-line flag or a variable can also give."""

    mig_strategy: str = "none"
    fail_on_init_error: bool = True
    driver_root: str = "/"
    dev_root: str = ""
    container_driver_root: str = "/driver-root"
    container_dev_root: str = ""
    mps_root: str = "/run/nvidia/mps"
    gdrcopy: bool = False
    gds: bool = False
    mofed: bool = False
    discovery: str = "auto"
    pass_device_specs: bool | None = None
    list_strategies: tuple[str, ...] = ("envvar",)
    id_strategy: str = "uuid"
    allocation_policy: str = "distributed"
    numa_scope: str = "node"
    cdi_annotation_prefix: str = "cdi.k8s.io/"
    cdi_hook_path: str = "/usr/bin/nvidia-ctk"
    cdi_feature_flags: tuple[str, ...] = ()
    cdi_disabled_hooks: tuple[str, ...] = ()
    default_gpu_name: str = "nvidia.com/gpu"
    imex_channels: tuple[int, ...] = ()
    imex_required: bool = False
    disabled_checks: tuple[str, ...] = ()
    enabled_checks: tuple[str, ...] = ()
    no_timestamp: bool = False

    @property
    def host_dev_root(self) -> str:
        return self.dev_root or self.driver_root

    @property
    def uses_cdi(self) -> bool:
        return any(strategy.startswith("cdi-") for strategy in self.list_strategies)


@dataclass(frozen=True)
class NamingRule:
    pattern: Pattern
    name: str
    devices: tuple[Address, ...] | None = None
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class AliasRule:
    name: str  # with its domain; may have placeholders
    of: str = "nvidia.com/gpu"
    patterns: tuple[Pattern, ...] = ()  # a device must match one, if there are any
    min_memory_bytes: int = 0
    where: str = field(default="", compare=False)


class Naming(NamedTuple):
    ignore: tuple[Address | Pattern, ...] = ()
    gpus: tuple[NamingRule, ...] = ()
    mig: tuple[NamingRule, ...] = ()
    default_mig: str | None = None
    aliases: tuple[AliasRule, ...] = ()


@dataclass(frozen=True)
class SharingRule:
    strategy: Sharing
    name: str  # may be a pattern
    replicas: int
    devices: tuple[Address, ...] | int | None = None  # a list, a count, or all
    rename: str | None = None
    rename_by_default: bool = False
    one_per_request: bool = False
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class PartitionRule:
    key: str
    layout: Layout
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Domain:
    name: str
    channel: int
    replicas: int
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Settings:
    flags: Flags = field(default_factory=Flags)
    naming: Naming = field(default_factory=Naming)
    sharing: tuple[SharingRule, ...] = ()
    partitions: tuple[PartitionRule, ...] = ()
    domains: tuple[Domain, ...] = ()
    ignore_xids: tuple[int, ...] = ()
    fatal_xids: tuple[int, ...] = ()
    warnings: tuple[str, ...] = field(default=(), compare=False)

"""This module declares every config key, on the attribute that holds its value once it is read.

Settings are checked, complete and frozen. A rule's `where` is its place in the file, for messages. After a
change here, `make reference` writes the JSON Schema and the reference pages again.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

from nvdp.config import names
from nvdp.config.document import Scalar, entries, is_null
from nvdp.config.fields import INVALID_VALUE, Field, Invalid
from nvdp.config.keys import MISSING_KEY, Key, Values, ValueType, given, keys_of, mapping_of, sections_of
from nvdp.config.selectors import LONGEST_PATTERN, Address, Pattern
from nvdp.config.value_types import (
    ADDRESS_OR_PATTERN,
    AUTO_ON_OFF,
    BOOLEAN,
    BOOLEAN_OR_AUTO,
    CHANNEL,
    DEVICES,
    DEVICES_OR_COUNT,
    FOR_FEATURE_DISCOVERY,
    GPU_NAME,
    HEALTH_CHECK,
    LAYOUT_SCHEMA,
    MEMORY,
    MIG_NAME,
    MOST_RULES,
    NAME_OR_PATTERN,
    PATH,
    PATTERN,
    PATTERNS,
    REPLICAS,
    TEXT,
    XID,
    integer,
    list_of,
    name,
    one_of,
    read_layout,
    rules_of,
    within_limit,
)
from nvdp.model import Check, Layout, Sharing
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

SHARES_NOTHING = ReasonType(
    "EmptySharingSection",
    '{where}: shares nothing; add "resources", or "replicas" for every resource',
    "A sharing strategy has options but no rule, so every GPU stays whole. Add a rule or remove the section.",
)

_MOST_ALIASES = 100  # each one is a socket and a stream to the kubelet
_MOST_DOMAINS = 4096
_MOST_XIDS = 10_000
_DEVICE_WORDS = "id ids index indices indexes uuid uuids gpu gpus deviceids"
_NAME_WORDS = "resource resourcename"
_PATTERN_WORDS = "match model product glob profile"
_REPLICA_WORDS = "count shares slices"

# `one_of` reads its value in lower case, and the checks' names have capitals.
_CHECK_NAMES = {check.lower(): check.value for check in Check}
_CHECK = replace(
    one_of(*_CHECK_NAMES.values()),
    parse=lambda field: _CHECK_NAMES.get(field.text().lower()) or field.choice(*Check),
)

# The formatter would give each argument a line of its own, and triple the length of this file.
# fmt: off


class Flags(NamedTuple):
    """The settings that a command-line flag or a variable can also give."""

    mig_strategy: Annotated[str, Key(
        "flags.migStrategy", one_of("none", "single", "mixed"),
        "how MIG devices are offered: none, single or mixed",
        flag="--mig-strategy", variable="MIG_STRATEGY", chart="migStrategy",
    )] = "none"
    fail_on_init_error: Annotated[bool, Key(
        "flags.failOnInitError", BOOLEAN,
        "exit if the driver is absent at start; false waits for it",
        flag="--fail-on-init-error", variable="FAIL_ON_INIT_ERROR", chart="failOnInitError",
    )] = True
    driver_root: Annotated[str, Key(
        "flags.nvidiaDriverRoot", PATH,
        "the driver's root on the host",
        flag="--driver-root --nvidia-driver-root", variable="NVIDIA_DRIVER_ROOT", chart="nvidiaDriverRoot",
    )] = "/"
    dev_root: Annotated[str, Key(
        "flags.nvidiaDevRoot", PATH,
        "the host folder that holds the driver's dev/, if not the driver's root",
        flag="--dev-root --nvidia-dev-root", variable="NVIDIA_DEV_ROOT", chart="nvidiaDevRoot",
    )] = ""
    container_driver_root: Annotated[str, Key(
        "flags.plugin.containerDriverRoot", PATH,
        "where the driver's root is mounted for nvdp",
        flag="--driver-root-ctr-path --container-driver-root",
        variable="DRIVER_ROOT_CTR_PATH CONTAINER_DRIVER_ROOT",
    )] = "/driver-root"
    container_dev_root: Annotated[str, Key(
        "", PATH,
        "where the folder that holds the driver's dev/ is mounted for nvdp",
        flag="--dev-root-ctr-path", variable="DEV_ROOT_CTR_PATH",
    )] = ""
    driver_ready_file: Annotated[str, Key(
        "", PATH,
        "the GPU Operator's driver-ready file, whose roots then replace the four above",
        flag="--driver-ready-file", variable="DRIVER_READY_FILE",
    )] = ""
    mps_root: Annotated[str, Key(
        "flags.mpsRoot", PATH,
        "the host folder for MPS pipes, logs and shared memory",
        flag="--mps-root", variable="MPS_ROOT", chart="mps.root",
    )] = "/run/nvidia/mps"
    gdrcopy: Annotated[bool, Key(
        "flags.gdrcopyEnabled", BOOLEAN,
        "give GPU containers GDRCopy",
        flag="--gdrcopy-enabled", variable="GDRCOPY_ENABLED", chart="gdrcopyEnabled",
    )] = False
    gds: Annotated[bool, Key(
        "flags.gdsEnabled", BOOLEAN,
        "give GPU containers GPUDirect Storage",
        flag="--gds-enabled", variable="GDS_ENABLED", chart="gdsEnabled",
    )] = False
    mofed: Annotated[bool, Key(
        "flags.mofedEnabled", BOOLEAN,
        "give GPU containers the MOFED devices",
        flag="--mofed-enabled", variable="MOFED_ENABLED", chart="mofedEnabled",
    )] = False
    discovery: Annotated[str, Key(
        "flags.deviceDiscoveryStrategy", one_of("auto", "nvml", "tegra"),
        "how GPUs are found: auto, nvml or tegra",
        flag="--device-discovery-strategy",
        variable="DEVICE_DISCOVERY_STRATEGY", chart="deviceDiscoveryStrategy",
    )] = "auto"
    pass_device_specs: Annotated[bool | None, Key(
        "flags.plugin.passDeviceSpecs", BOOLEAN,
        "hand device nodes to the kubelet; unset, it is on where a node has several names",
        flag="--pass-device-specs", variable="PASS_DEVICE_SPECS", chart="compatWithCPUManager",
    )] = None
    list_strategies: Annotated[tuple[str, ...], Key(
        "flags.plugin.deviceListStrategy",
        list_of(one_of("envvar", "volume-mounts", "cdi-annotations", "cdi-cri"), empty_is_unset=True),
        "how a container gets its devices: any of envvar, volume-mounts, cdi-annotations, cdi-cri",
        flag="--device-list-strategy", variable="DEVICE_LIST_STRATEGY", chart="deviceListStrategy",
    )] = ("envvar",)
    id_strategy: Annotated[str, Key(
        "flags.plugin.deviceIDStrategy", one_of("uuid", "index"),
        "how the runtime is told of a device: uuid or index",
        flag="--device-id-strategy", variable="DEVICE_ID_STRATEGY", chart="deviceIDStrategy",
    )] = "uuid"
    allocation_policy: Annotated[str, Key(
        "flags.plugin.sharedDevicesAllocationPolicy", one_of("distributed", "packed"),
        "where replicas and slices go: distributed (the least used GPU) or packed (the most used)",
        flag="--shared-devices-allocation-policy", variable="SHARED_DEVICES_ALLOCATION_POLICY",
    )] = "distributed"
    numa_scope: Annotated[str, Key(
        "flags.plugin.numaScope", one_of("node", "socket"),
        "which NUMA nodes count as near a GPU: node or socket",
        flag="--numa-scope", variable="NUMA_SCOPE",
    )] = "node"
    cdi_annotation_prefix: Annotated[str, Key(
        "flags.plugin.cdiAnnotationPrefix", TEXT,
        "the prefix of CDI annotation keys",
        flag="--cdi-annotation-prefix", variable="CDI_ANNOTATION_PREFIX",
    )] = "cdi.k8s.io/"
    cdi_hook_path: Annotated[str, Key(
        "flags.plugin.nvidiaCTKPath", PATH,
        "the host program that CDI hooks run",
        flag="--nvidia-cdi-hook-path --nvidia-ctk-path",
        variable="NVIDIA_CDI_HOOK_PATH NVIDIA_CTK_PATH", chart="cdi.nvidiaHookPath",
    )] = "/usr/bin/nvidia-ctk"
    cdi_feature_flags: Annotated[tuple[str, ...], Key(
        "", list_of(TEXT),
        "feature flags for nvidia-ctk",
        flag="--cdi-feature-flags", variable="CDI_FEATURE_FLAGS", chart="cdi.featureFlags",
    )] = ()
    cdi_disabled_hooks: Annotated[tuple[str, ...], Key(
        "", list_of(TEXT),
        "hooks to leave out of CDI specs, or all",
        flag="--cdi-disable-hooks", variable="CDI_DISABLE_HOOKS",
    )] = ()
    default_gpu_name: Annotated[str, Key(
        "resources.defaultGpuName", GPU_NAME,
        "the name for GPUs that no rule takes, such as gpu-{model}",
        flag="--default-gpu-name", variable="DEFAULT_GPU_NAME", chart="defaultGpuName",
    )] = "nvidia.com/gpu"
    imex_channels: Annotated[tuple[int, ...], Key(
        "imex.channelIDs", list_of(CHANNEL, _MOST_DOMAINS),
        "IMEX channels that every GPU container gets",
        flag="--imex-channel-ids", variable="IMEX_CHANNEL_IDS",
    )] = ()
    imex_required: Annotated[bool, Key(
        "imex.required", BOOLEAN,
        "offer no GPU while one of those channels is missing",
        flag="--imex-required", variable="IMEX_REQUIRED",
    )] = False
    disabled_checks: Annotated[tuple[str, ...], Key(
        "", list_of(HEALTH_CHECK),
        "XIDs that withdraw nothing, or xids, or all",
        flag="--disable-healthchecks", variable="DP_DISABLE_HEALTHCHECKS",
    )] = ()
    enabled_checks: Annotated[tuple[str, ...], Key(
        "", list_of(HEALTH_CHECK),
        "XIDs that withdraw a GPU whatever else is set, or all",
        flag="--enable-healthchecks", variable="DP_ENABLE_HEALTHCHECKS",
    )] = ()
    no_timestamp: Annotated[bool, Key(
        "flags.gfd.noTimestamp", BOOLEAN,
        "leave gfd.timestamp out of the labels file",
        flag="--no-timestamp", variable="GFD_NO_TIMESTAMP", chart="noTimestamp gfd.noTimestamp",
    )] = False
    memory_limits: Annotated[str, Key(
        "", AUTO_ON_OFF,
        "have the driver hold a container to a share of one size: auto, on or off",
        flag="--memory-limits", variable="MEMORY_LIMITS", chart="memoryLimits",
    )] = "auto"
    default_alias: Annotated[str, Key(
        "", replace(GPU_NAME, parse=lambda field: field.text() and GPU_NAME(field)),
        "an alias for whole GPUs, such as gpu-{model}, unless a config has aliases or names its GPUs itself",
        flag="--default-alias", variable="DEFAULT_ALIAS", chart="defaultAlias",
    )] = ""
    mixed_aliases: Annotated[bool | Literal["auto"], Key(
        "", BOOLEAN_OR_AUTO,
        "offer an alias also where it fits only some devices of its base, or with auto only where that hides "
        "no difference in their NUMA nodes; the daemon needs --fence for it",
        flag="--mixed-aliases", variable="MIXED_ALIASES", chart="mixedAliases.enabled",
    )] = False

    @property
    def host_dev_root(self) -> str:
        return self.dev_root or self.driver_root

    @property
    def uses_cdi(self) -> bool:
        return any(strategy.startswith("cdi-") for strategy in self.list_strategies)


@dataclass(frozen=True)
class NamingRule:
    pattern: Annotated[Pattern, Key(
        "pattern", PATTERN, "the product names that the rule takes; needed unless devices is given",
        mistaken_as=_PATTERN_WORDS,
    )]
    name: Annotated[str, Key(
        "name", GPU_NAME, "the name that they are offered under", required=True, mistaken_as=_NAME_WORDS,
    )]
    devices: Annotated[tuple[Address, ...] | None, Key(
        "devices", DEVICES, "narrows the rule to these devices", unset="`all`", mistaken_as=_DEVICE_WORDS,
    )] = None
    where: str = field(default="", compare=False)


class _MigRuleKeys(NamingRule):
    pattern: Annotated[Pattern, Key(
        "pattern", PATTERN, "the profiles that the rule takes, such as 1g.*; needed unless devices is given",
        mistaken_as=_PATTERN_WORDS,
    )]
    name: Annotated[str, Key(
        "name", MIG_NAME, "the name that the slices are offered under",
        required=True, mistaken_as=_NAME_WORDS,
    )]


def _naming_rules(declaring: type) -> ValueType:
    def build(entry: Field, values: Values) -> NamingRule:
        if not values.keys() & {"pattern", "devices"}:
            entry.error(MISSING_KEY, key="pattern")
        return NamingRule(**{"pattern": Pattern("*"), **given(values)}, where=entry.where)

    rule = mapping_of(declaring, build)
    either = {"anyOf": [{"required": ["pattern"]}, {"required": ["devices"]}]}
    return rules_of(replace(rule, schema=rule.schema | either))


@dataclass(frozen=True)
class AliasRule:
    name: Annotated[str, Key(
        "name", MIG_NAME, "the alias; an entry that is plain text gives this alone",
        required=True, mistaken_as=f"alias {_NAME_WORDS}",
    )]
    of: Annotated[str, Key(
        "of", name(), "the base: the real resource that the alias stands beside",
        mistaken_as="base for aliasof target",
    )] = "nvidia.com/gpu"
    patterns: Annotated[tuple[Pattern, ...], Key(
        "patterns", PATTERNS, "every device of the base must match one of these",
        unset="any device", mistaken_as=f"pattern models products {_PATTERN_WORDS}",
    )] = ()
    min_memory_bytes: Annotated[int, Key(
        "minMemory", MEMORY, "every device of the base must have this much; GB is decimal and GiB binary",
        unset="any size", mistaken_as="memory vram minvram minimummemory",
    )] = 0
    is_default: bool = False  # nobody asked for it, so it causes no error and no warning
    where: str = field(default="", compare=False)


def _alias_rules() -> ValueType:
    whole = mapping_of(AliasRule)

    def parse(entry: Field) -> object:
        if not isinstance(entry.value, Scalar):
            return whole(entry)
        alias, has_base, base = (part.strip() for part in entry.text().partition("="))
        if has_base and not (alias and base):
            raise Invalid(f"{quoted(entry.text())} is not NAME or NAME=BASE")
        rule = AliasRule(names.template(alias, "product", "model", "profile"), where=entry.where)
        return replace(rule, of=names.template(base)) if has_base else rule

    rule = replace(whole, parse=parse, schema={"anyOf": [MIG_NAME.schema, whole.schema]})
    return rules_of(rule, _MOST_ALIASES, commas=True)


class Naming(NamedTuple):
    ignore: Annotated[tuple[Address | Pattern, ...], Key(
        "resources.ignore", list_of(ADDRESS_OR_PATTERN), "devices to leave out", mistaken_as="exclude skip",
    )] = ()
    gpus: Annotated[tuple[NamingRule, ...], Key(
        "resources.gpus", _naming_rules(NamingRule),
        "rules that name whole GPUs in place of nvidia.com/gpu; the first match wins",
    )] = ()
    mig: Annotated[tuple[NamingRule, ...], Key(
        "resources.mig", _naming_rules(_MigRuleKeys), "rules that name MIG slices; the first match wins",
    )] = ()
    default_mig: Annotated[str | None, Key(
        "resources.defaultMigName", MIG_NAME, "the name for slices that no rule takes",
        unset="`gpu` under `single`, `mig-{profile}` under `mixed`",
    )] = None
    aliases: Annotated[tuple[AliasRule, ...], Key(
        "resources.aliases", _alias_rules(),
        "names to offer beside a real one, such as gpu-{model}, or NAME=BASE; the flag adds to the file's",
        flag="--alias", variable="NVDP_ALIAS", chart="aliases", adds=True, mistaken_as="alias",
    )] = ()
    # The real names that this config and the other keys of its ConfigMap give without a placeholder.
    # An alias's placeholder never produces one of them. Empty where there is no alias.
    reserved: frozenset[str] = frozenset()
    # The aliases of the other keys that a placeholder in one of this config's real names could produce.
    aliases_elsewhere: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SharingRule:
    strategy: Sharing
    name: Annotated[str, Key(
        "name", NAME_OR_PATTERN, "the resource to share, after naming",
        required=True, mistaken_as=_NAME_WORDS,
    )]
    replicas: Annotated[int | None, Key(
        "replicas", REPLICAS, "replicas of each device; 1 means not shared",
        unset="as many as `memory` gives", mistaken_as=_REPLICA_WORDS,
    )] = None
    memory_bytes: Annotated[int | None, Key(
        "memory", MEMORY, "in place of replicas: the size of one, so that each device gives as many as fit",
    )] = None
    threads: Annotated[int | None, Key(
        "threads", integer(1, 100), "for MPS, the percentage of a GPU's threads that one process may use",
        unset="an equal share",
    )] = None
    devices: Annotated[tuple[Address, ...] | int | None, Key(
        "devices", DEVICES_OR_COUNT, "which of its devices: 2 is two devices, and [2] is GPU 2",
        unset="`all`", mistaken_as=_DEVICE_WORDS,
    )] = None
    rename: Annotated[str | None, Key("rename", GPU_NAME, "the name for the replicas")] = None
    rename_by_default: bool = False
    one_per_request: bool = False
    where: str = field(default="", compare=False)

    @property
    def shares(self) -> bool:
        return self.replicas != 1


def _sharing_rule(entry: Field, values: Values) -> Values | None:
    """A key that was given but is wrong has been reported, and is None here."""
    if "replicas" in values and "memory_bytes" in values:
        problem = 'each device gives as many replicas as fit; remove this or "replicas"'
        entry.at("memory").error(INVALID_VALUE, problem=problem)
    elif "replicas" not in values and "memory_bytes" not in values:
        entry.error(MISSING_KEY, key="replicas")
    elif (size := values.get("memory_bytes")) is not None and size < 1 << 20:
        problem = "a replica needs at least 1MiB; write a size such as 8GB"
        entry.at("memory").error(INVALID_VALUE, problem=problem)
    elif values.get("replicas") or size:
        return given(values) | {"where": entry.where}
    return None


_SHARING_RULE = mapping_of(SharingRule, _sharing_rule)
_ONE_AMOUNT = {"oneOf": [{"required": ["replicas"]}, {"required": ["memory"]}]}


class _Strategy(NamedTuple):
    """What `sharing.timeSlicing` or `sharing.mps` says. It is folded into its rules."""

    rename_by_default: Annotated[bool, Key(
        "renameByDefault", BOOLEAN, "add .shared to the name where a rule has no rename",
    )] = False
    one_per_request: Annotated[bool | None, Key(
        "failRequestsGreaterThanOne", BOOLEAN, "fail a container that asks for more than one replica",
        unset="`false`; for MPS `true`",
    )] = None
    rules: Annotated[tuple[Values, ...], Key(
        "resources", rules_of(replace(_SHARING_RULE, schema=_SHARING_RULE.schema | _ONE_AMOUNT)),
        "the sharing rules",
    )] = ()
    replicas: Annotated[int | None, Key(
        "replicas", REPLICAS, "in place of resources: share every resource", mistaken_as=_REPLICA_WORDS,
    )] = None


def _sharing_rules(strategy: Sharing) -> ValueType:
    def build(section: Field, values: Values) -> tuple[SharingRule, ...]:
        read = _Strategy(**given(values))
        rules = read.rules
        if read.replicas is not None:
            if rules:
                problem = 'this shares every resource; remove it or "resources"'
                section.at("replicas").error(INVALID_VALUE, problem=problem)
            rules = ({"name": "*", "replicas": read.replicas, "where": section.where},)
        elif entries(section.value) and not section.at("resources").items():
            section.warn(SHARES_NOTHING)
        for entry in section.at("resources").items() if strategy is not Sharing.MPS else ():
            if not is_null(entry.at("threads").value):
                problem = "time-slicing cannot limit threads; remove it, or move the rule to sharing.mps"
                entry.at("threads").error(INVALID_VALUE, problem=problem)
        only_one = strategy is Sharing.MPS if read.one_per_request is None else read.one_per_request
        return tuple(
            SharingRule(strategy, **rule, rename_by_default=read.rename_by_default, one_per_request=only_one)
            for rule in rules
        )

    return mapping_of(_Strategy, build)


@dataclass(frozen=True)
class PartitionRule:
    key: str
    layout: Layout
    where: str = field(default="", compare=False)


def _partition_rules(section: Field) -> tuple[PartitionRule, ...]:
    if not within_limit(section, len(entries(section.value))):
        return ()
    rules = []
    for member in section.members():
        if len(member.key) > LONGEST_PATTERN:
            member.field.error(INVALID_VALUE, problem=f"shorten this key to {LONGEST_PATTERN} characters")
        elif (layout := read_layout(member.field)) is not None:
            rules.append(PartitionRule(member.key.strip(), layout, member.field.where))
    return tuple(rules)


_LAYOUTS = ValueType(
    _partition_rules,
    {"type": "object", "additionalProperties": LAYOUT_SCHEMA, "maxProperties": MOST_RULES},
    f"mapping of up to {MOST_RULES} keys",
)


@dataclass(frozen=True)
class Domain:
    name: Annotated[str, Key(
        "name", name(), "the resource that gives the channel", required=True, mistaken_as=_NAME_WORDS,
    )]
    channel: Annotated[int, Key("channel", CHANNEL, "the IMEX channel", required=True)]
    replicas: Annotated[int, Key(
        "replicas", REPLICAS, "how many containers on a node may hold it", mistaken_as=_REPLICA_WORDS,
    )] = 16
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Settings:
    flags: Flags = field(default_factory=Flags)
    naming: Naming = field(default_factory=Naming)
    sharing: Annotated[
        tuple[SharingRule, ...],
        Key("sharing.timeSlicing", _sharing_rules(Sharing.TIME_SLICING), "sharing by turns", adds=True),
        Key("sharing.mps", _sharing_rules(Sharing.MPS), "sharing through MPS", adds=True),
    ] = ()
    partitions: Annotated[tuple[PartitionRule, ...], Key(
        "partitioning.mig", _LAYOUTS,
        "MIG layouts by model, pattern, address or all; each a count, a profile, counts by profile, or none",
    )] = ()
    domains: Annotated[tuple[Domain, ...], Key(
        "imex.domains", rules_of(mapping_of(Domain), _MOST_DOMAINS), "IMEX channels offered as resources",
    )] = ()
    ignore_xids: Annotated[tuple[int, ...], Key(
        "health.ignoreXids", list_of(XID, _MOST_XIDS),
        "XIDs that withdraw no GPU, whatever NVIDIA's catalogue says",
    )] = ()
    fatal_xids: Annotated[tuple[int, ...], Key(
        "health.fatalXids", list_of(XID, _MOST_XIDS),
        "XIDs that withdraw a GPU, whatever NVIDIA's catalogue says",
    )] = ()
    withdraw_for: Annotated[tuple[str, ...], Key(
        "health.withdrawFor", list_of(_CHECK),
        "the checks that withdraw a GPU; the others only report",
    )] = (Check.ROW_REMAP_FAILURE.value,)
    ignore_checks: Annotated[tuple[str, ...], Key(
        "health.ignoreChecks", list_of(_CHECK), "checks that neither report nor withdraw",
    )] = ()
    warnings: tuple[Reason, ...] = field(default=(), compare=False)


# fmt: on

# These are checked, and give no setting.
_VERSION = Key("version", one_of("v1"), "the format's version")
_FEATURE_DISCOVERY_KEYS = tuple(
    Key(f"flags.{path}", FOR_FEATURE_DISCOVERY, "only GPU Feature Discovery reads this; nvdp warns")
    for path in (
        "useNodeFeatureAPI",
        "gfd.oneshot",
        "gfd.sleepInterval",
        "gfd.outputFile",
        "gfd.machineTypeFile",
    )
)

KEYS = (_VERSION, *keys_of(Flags), *keys_of(Naming), *keys_of(Settings), *_FEATURE_DISCOVERY_KEYS)
SECTIONS = tuple(sections_of(KEYS))
FLAG_KEYS = tuple(key for key in KEYS if key.flag)

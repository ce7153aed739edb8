"""One table of the settings that the file, a variable and the command line can each give."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nvdp.config import names
from nvdp.config.fields import Field, Invalid
from nvdp.support.errors import quoted

HIGHEST_CHANNEL = (1 << 20) - 1


class Flag(NamedTuple):
    attribute: str  # of Flags
    key: str  # its place in the file, if it has one
    options: str
    variables: str
    parse: Callable[[Field], object]
    help: str


def one_of(*options: str) -> Callable[[Field], str]:
    return lambda field: field.choice(*options)


def _path(field: Field) -> str | None:
    text = field.text()
    if text and not (text.startswith("/") and text.isprintable()):
        raise Invalid(f"{quoted(text)} is not an absolute path")
    return text or None


def _each(field: Field, parse: Callable[[Field], object]) -> tuple[object, ...]:
    values = (word.read(parse) for word in field.words())
    return tuple(dict.fromkeys(value for value in values if value is not None))


def _list_strategies(field: Field) -> tuple[object, ...] | None:
    return _each(field, one_of("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")) or None


def _words(field: Field) -> tuple[object, ...]:
    return _each(field, Field.text)


def _channels(field: Field) -> tuple[object, ...]:
    return _each(field, lambda word: word.integer(0, HIGHEST_CHANNEL))


def _checks(field: Field) -> tuple[object, ...]:
    def check(word: Field) -> str | None:
        text = word.text().lower()
        if re.fullmatch(r"all|xids|[0-9]{1,9}", text):
            return text.lstrip("0") or "0"
        word.warn(f"{quoted(text)} is ignored; use XID numbers, xids or all")
        return None

    return _each(field, check)


def _gpu_name(field: Field) -> str:
    return names.template(field.text(), "product", "model")


LISTS = (_list_strategies, _words, _channels, _checks)

# fmt: off
FLAGS = (
    Flag("mig_strategy", "flags.migStrategy", "--mig-strategy", "MIG_STRATEGY",
         one_of("none", "single", "mixed"), "how MIG devices are offered: none, single or mixed"),
    Flag("fail_on_init_error", "flags.failOnInitError", "--fail-on-init-error", "FAIL_ON_INIT_ERROR",
         Field.boolean, "exit if the driver is absent at start; false waits for it"),
    Flag("driver_root", "flags.nvidiaDriverRoot", "--driver-root --nvidia-driver-root", "NVIDIA_DRIVER_ROOT",
         _path, "the driver's root on the host"),
    Flag("dev_root", "flags.nvidiaDevRoot", "--dev-root --nvidia-dev-root", "NVIDIA_DEV_ROOT",
         _path, "the host folder that holds the driver's dev/, if not the driver's root"),
    Flag("container_driver_root", "flags.plugin.containerDriverRoot",
         "--driver-root-ctr-path --container-driver-root", "DRIVER_ROOT_CTR_PATH CONTAINER_DRIVER_ROOT",
         _path, "where the driver's root is mounted for nvdp"),
    Flag("container_dev_root", "", "--dev-root-ctr-path", "DEV_ROOT_CTR_PATH",
         _path, "where the folder that holds the driver's dev/ is mounted for nvdp"),
    Flag("mps_root", "flags.mpsRoot", "--mps-root", "MPS_ROOT",
         _path, "the host folder for MPS pipes, logs and shared memory"),
    Flag("gdrcopy", "flags.gdrcopyEnabled", "--gdrcopy-enabled", "GDRCOPY_ENABLED",
         Field.boolean, "give GPU containers GDRCopy"),
    Flag("gds", "flags.gdsEnabled", "--gds-enabled", "GDS_ENABLED",
         Field.boolean, "give GPU containers GPUDirect Storage"),
    Flag("mofed", "flags.mofedEnabled", "--mofed-enabled", "MOFED_ENABLED",
         Field.boolean, "give GPU containers the MOFED devices"),
    Flag("discovery", "flags.deviceDiscoveryStrategy", "--device-discovery-strategy",
         "DEVICE_DISCOVERY_STRATEGY", one_of("auto", "nvml", "tegra"), "auto, nvml or tegra"),
    Flag("pass_device_specs", "flags.plugin.passDeviceSpecs", "--pass-device-specs", "PASS_DEVICE_SPECS",
         Field.boolean, "hand device nodes to the kubelet; unset, it is on where a node has several names"),
    Flag("list_strategies", "flags.plugin.deviceListStrategy", "--device-list-strategy",
         "DEVICE_LIST_STRATEGY", _list_strategies, "any of envvar, volume-mounts, cdi-annotations, cdi-cri"),
    Flag("id_strategy", "flags.plugin.deviceIDStrategy", "--device-id-strategy", "DEVICE_ID_STRATEGY",
         one_of("uuid", "index"), "how the runtime is told of a device: uuid or index"),
    Flag("allocation_policy", "flags.plugin.sharedDevicesAllocationPolicy",
         "--shared-devices-allocation-policy", "SHARED_DEVICES_ALLOCATION_POLICY",
         one_of("distributed", "packed"), "where replicas and slices go: distributed or packed"),
    Flag("numa_scope", "flags.plugin.numaScope", "--numa-scope", "NUMA_SCOPE",
         one_of("node", "socket"), "which NUMA nodes count as near a GPU: node or socket"),
    Flag("cdi_annotation_prefix", "flags.plugin.cdiAnnotationPrefix", "--cdi-annotation-prefix",
         "CDI_ANNOTATION_PREFIX", Field.text, "the prefix of CDI annotation keys"),
    Flag("cdi_hook_path", "flags.plugin.nvidiaCTKPath", "--nvidia-cdi-hook-path --nvidia-ctk-path",
         "NVIDIA_CDI_HOOK_PATH NVIDIA_CTK_PATH", _path, "the host program that CDI hooks run"),
    Flag("cdi_feature_flags", "", "--cdi-feature-flags", "CDI_FEATURE_FLAGS",
         _words, "feature flags for nvidia-ctk"),
    Flag("cdi_disabled_hooks", "", "--cdi-disable-hooks", "CDI_DISABLE_HOOKS",
         _words, "hooks to leave out of CDI specs, or all"),
    Flag("default_gpu_name", "resources.defaultGpuName", "--default-gpu-name", "DEFAULT_GPU_NAME",
         _gpu_name, "the name for GPUs that no rule takes, such as gpu-{model}"),
    Flag("imex_channels", "imex.channelIDs", "--imex-channel-ids", "IMEX_CHANNEL_IDS",
         _channels, "IMEX channels that every GPU container gets"),
    Flag("imex_required", "imex.required", "--imex-required", "IMEX_REQUIRED",
         Field.boolean, "offer no GPU while one of those channels is missing"),
    Flag("disabled_checks", "", "--disable-healthchecks", "DP_DISABLE_HEALTHCHECKS",
         _checks, "XIDs that withdraw nothing, or xids, or all"),
    Flag("enabled_checks", "", "--enable-healthchecks", "DP_ENABLE_HEALTHCHECKS",
         _checks, "XIDs that withdraw a GPU whatever else is set, or all"),
    Flag("no_timestamp", "flags.gfd.noTimestamp", "--no-timestamp", "GFD_NO_TIMESTAMP",
         Field.boolean, "leave gfd.timestamp out of the labels file"),
)
# fmt: on

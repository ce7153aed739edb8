"""Every key of the file format, by section, and what to tell someone who wrote another."""

from collections.abc import Collection

from nvdp.support.errors import closest

TOP = ("version", "flags", "resources", "sharing", "partitioning", "imex", "health")
FLAGS = (
    *("migStrategy", "failOnInitError", "mpsRoot", "nvidiaDriverRoot", "nvidiaDevRoot", "gdrcopyEnabled"),
    *("gdsEnabled", "mofedEnabled", "useNodeFeatureAPI", "deviceDiscoveryStrategy", "plugin", "gfd"),
)
PLUGIN = (
    *("passDeviceSpecs", "deviceListStrategy", "deviceIDStrategy", "cdiAnnotationPrefix", "nvidiaCTKPath"),
    *("containerDriverRoot", "sharedDevicesAllocationPolicy", "numaScope"),
)
GFD = ("oneshot", "noTimestamp", "sleepInterval", "outputFile", "machineTypeFile")
RESOURCES = ("ignore", "gpus", "mig", "defaultGpuName", "defaultMigName")
NAMING_RULE = ("pattern", "name", "devices")
SHARING = ("timeSlicing", "mps")
STRATEGY = ("renameByDefault", "failRequestsGreaterThanOne", "resources", "replicas")
SHARING_RULE = ("name", "rename", "devices", "replicas")
PARTITIONING = ("mig",)
IMEX = ("channelIDs", "required", "domains")
DOMAIN = ("name", "channel", "replicas")
HEALTH = ("ignoreXids", "fatalXids")

_HOMES = {
    "at the top level": TOP,
    "under flags": FLAGS,
    "under flags.plugin": PLUGIN,
    "under flags.gfd": GFD,
    "under resources": RESOURCES,
    "in an entry of resources.gpus": ("pattern",),
    "under sharing": SHARING,
    "in an entry of sharing.timeSlicing.resources": SHARING_RULE,
    "under sharing.timeSlicing or sharing.mps": STRATEGY,
    "under imex": IMEX,
    "in an entry of imex.domains": DOMAIN,
    "under health": HEALTH,
}
_SYNONYMS = {
    "devices": ("id", "ids", "index", "indices", "indexes", "uuid", "uuids", "gpu", "gpus", "deviceids"),
    "replicas": ("count", "shares", "slices"),
    "pattern": ("match", "model", "product", "glob", "profile"),
    "ignore": ("exclude", "skip"),
    "name": ("resource", "resourcename"),
}


def advice_for(key: str, allowed: Collection[str]) -> str:
    folded = key.lower().replace("-", "").replace("_", "")
    if folded == "migconfigs":
        return "that is mig-parted's format; nvdp takes layouts under partitioning.mig"
    for known in allowed:
        if folded == known.lower() or folded in _SYNONYMS.get(known, ()):
            return f'did you mean "{known}"?'
    for home, keys in _HOMES.items():
        for known in keys:
            if folded == known.lower():
                return f'"{known}" belongs {home}'
    if guess := closest(key, allowed):
        return f'did you mean "{guess}"?'
    return f"the keys here are {', '.join(allowed)}"

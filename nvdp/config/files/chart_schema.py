"""This module declares the values that nvdp's chart takes, and what to set in place of others.

`make reference` writes the chart's values.schema.json and known-values.json from it, and `nvdp plan` knows
the chart's keys by it. The chart's templates refuse an unknown key, because a schema's error cannot say what
to do.
"""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]  # JSON Schema


def _section(**properties: Schema) -> Schema:
    return {"type": ["object"], "properties": properties}


def _text(pattern: str = "") -> Schema:
    return {"type": ["string"], "pattern": pattern} if pattern else {"type": ["string"]}


def _integer(least: int, most: int) -> Schema:
    return {"type": ["integer"], "minimum": least, "maximum": most}


def _or_null(schema: Schema) -> Schema:
    return schema | {"type": [*schema["type"], "null"]}


def _one_of(*words: str | None) -> Schema:
    return {"enum": list(words)}


# Any empty value stands for an empty map or list.
_ANY_TYPE = {"type": ["object", "array", "string", "null"], "maxLength": 0}
_MAP = _ANY_TYPE | {"maxItems": 0}
_LIST = _ANY_TYPE | {"maxProperties": 0}
_BOOLEAN = {"type": ["boolean"]}
_BOOLEAN_OR_NULL = _or_null(_BOOLEAN)
_SWITCH = _section(enabled=_BOOLEAN_OR_NULL)
_TEXT_OR_NULL = _or_null(_text())
_PATH = _text("^/")
_PATH_OR_NULL = _or_null(_text("^(/|$)"))
_STRATEGY = "(envvar|volume-mounts|cdi-annotations|cdi-cri)"
_TEMPLATE = r"([a-z0-9.-]+/)?([A-Za-z0-9_.-]|\{([Mm]odel|[Pp]roduct|[Pp]rofile)\})+"
_NAME = _text(f"^{_TEMPLATE}$")
_ALIAS = _text(f"^{_TEMPLATE}(=([a-z0-9.-]+/)?[A-Za-z0-9_.-]+)?$")
_ALIAS_WITH_BASE = _section(name=_NAME, of=_NAME) | {"required": ["name"], "additionalProperties": False}

VALUES = _section(
    config=_section(
        name=_TEXT_OR_NULL,
        map=_MAP | {"additionalProperties": {"type": ["string", "object"]}},
        default=_TEXT_OR_NULL,
        fallbackStrategies={"type": ["array"], "items": _one_of("named", "single", "empty")},
    ),
    migStrategy=_one_of("none", "single", "mixed", "", None),
    failOnInitError=_BOOLEAN_OR_NULL,
    compatWithCPUManager=_BOOLEAN_OR_NULL,
    deviceListStrategy={
        "type": ["string", "array", "null"],
        "pattern": f"^$|^{_STRATEGY}(, ?{_STRATEGY})*$",
        "items": _text(f"^{_STRATEGY}$"),
    },
    deviceIDStrategy=_one_of("uuid", "index", "", None),
    deviceDiscoveryStrategy=_one_of("auto", "nvml", "tegra", "", None),
    nvidiaDriverRoot=_PATH_OR_NULL,
    nvidiaDevRoot=_PATH_OR_NULL,
    gdrcopyEnabled=_BOOLEAN_OR_NULL,
    gdsEnabled=_BOOLEAN_OR_NULL,
    mofedEnabled=_BOOLEAN_OR_NULL,
    nameOverride=_text(),
    fullnameOverride=_text(),
    namespaceOverride=_text(),
    namespace=_TEXT_OR_NULL,
    selectorLabelsOverride=_MAP,
    allowDefaultNamespace=_BOOLEAN,
    image=_section(
        repository=_text("."),
        tag={"type": ["string", "number", "null"]},
        pullPolicy=_one_of("Always", "IfNotPresent", "Never"),
    ),
    imagePullSecrets=_LIST,
    updateStrategy=_section(type=_one_of("RollingUpdate", "OnDelete"), rollingUpdate=_MAP) | _MAP,
    podAnnotations=_MAP,
    podSecurityContext=_MAP,
    securityContext=_MAP,
    resources=_MAP,
    priorityClassName=_TEXT_OR_NULL,
    runtimeClassName=_TEXT_OR_NULL,
    nodeSelector=_MAP,
    affinity=_MAP,
    tolerations=_LIST,
    devicePlugin=_section(enabled=_BOOLEAN, enableHostNetwork=_BOOLEAN, enableHostPID=_BOOLEAN),
    # The stock chart's other keys here are for a pod that this chart does not need.
    gfd=_section(enabled=_BOOLEAN, noTimestamp=_BOOLEAN_OR_NULL) | {"additionalProperties": True},
    nfd=_MAP,
    mps=_section(
        enabled=_BOOLEAN_OR_NULL,
        root=_PATH,
        enableHostPID=_BOOLEAN,
        enableHostNetwork=_BOOLEAN,
        shmSize=_or_null(_text("^([0-9]+(%|[kMGT]|[KMGT]i)?)?$")),
    ),
    cdi=_section(enabled=_BOOLEAN_OR_NULL, nvidiaHookPath=_PATH_OR_NULL, featureFlags=_TEXT_OR_NULL),
    defaultGpuName=_TEXT_OR_NULL,
    logFormat=_one_of("text", "json"),
    extraEnv=_LIST | {"items": {"type": ["object"], "required": ["name"]}},
    podLabels=_MAP,
    kubelet=_section(root=_PATH, devicePluginsDir=_PATH_OR_NULL),
    stateDir=_PATH,
    partitioning=_section(enabled=_BOOLEAN_OR_NULL),
    imex=_section(createChannels=_BOOLEAN),
    gpuOperator=_section(enabled=_BOOLEAN, toolkitDir=_PATH),
    metrics=_section(
        port=_integer(1, 65535),
        podMonitor=_section(enabled=_BOOLEAN, interval=_text(), labels=_MAP),
        rules=_section(enabled=_BOOLEAN, labels=_MAP),
        dashboard=_section(enabled=_BOOLEAN, namespace=_TEXT_OR_NULL, labels=_MAP),
    ),
    admission=_section(
        aliases=_section(
            enabled=_BOOLEAN_OR_NULL,
            addBase=_BOOLEAN_OR_NULL,
            names=_LIST | {"items": _ALIAS | _ALIAS_WITH_BASE | {"type": ["string", "object"]}},
        ),
        closedQuotas=_section(enabled=_BOOLEAN_OR_NULL, assign=_BOOLEAN_OR_NULL),
        ownNode=_SWITCH,
        defaultModel=_section(enabled=_BOOLEAN, namespaceLabel=_text("^[A-Za-z0-9./_-]+$")),
        denyDeviceVariables=_section(
            enabled=_BOOLEAN, exemptNamespaces={"type": ["array"], "items": _text()}
        ),
    ),
    defaultAlias=_or_null(_text(f"^({_TEMPLATE})?$")),
    memoryLimits={"enum": ["auto", "on", "off", True, False, "", None]},
    aliases=_LIST | {"items": _ALIAS},
    resourceNames=_LIST | {"items": _NAME},
    networkResources=_LIST | {"items": _text(".")},
    fence=_section(enabled=_BOOLEAN_OR_NULL, timeoutSeconds=_integer(1, 600)),
    mixedAliases=_SWITCH,
    status=_SWITCH,
    controller=_section(
        enabled=_BOOLEAN_OR_NULL,
        replicas=_integer(1, 100),
        hostNetwork=_BOOLEAN,
        nodeSelector=_MAP,
        tolerations=_LIST,
        resources=_MAP,
    ),
    recovery=_section(
        evict=_BOOLEAN, graceSeconds=_integer(0, 86400), deleteRejected=_BOOLEAN, evictOverShare=_BOOLEAN
    ),
    remoteCommands=_SWITCH,
    preflight=_section(enabled=_BOOLEAN_OR_NULL, nodeSelector=_MAP),
    viewerRole=_SWITCH,
    extraVolumes=_LIST,
    extraVolumeMounts=_LIST,
    serviceAccount=_section(name=_TEXT_OR_NULL, create=_BOOLEAN_OR_NULL, annotations=_MAP),
    enabled=_BOOLEAN_OR_NULL,
    noTimestamp=_BOOLEAN_OR_NULL,
    sleepInterval=_TEXT_OR_NULL,
    **{"global": _MAP},
)

# A null takes a section's defaults away, and the templates need those of these.
NEVER_NULL = (
    *("config", "image", "devicePlugin", "gfd", "mps", "cdi", "kubelet", "partitioning", "imex"),
    *("gpuOperator", "metrics", "admission"),
)

# Searched for in REPOSITORY:TAG. A mirror keeps the end of the name, or at least the tag.
STOCK_IMAGE = (
    r"nvidia/k8s-device-plugin[:@]|k8s-device-plugin:$|^localhost/nvdp:v0\.[0-9]+\."
    r"|device-plugin:v?0\.([6-9]|[1-9][0-9])\."
)

_CONFIG_KEYS = (
    *("version", "flags", "sharing", "health", "resources.gpus", "resources.mig", "resources.aliases"),
    *("resources.ignore", "resources.defaultGpuName", "resources.defaultMigName", "partitioning.mig"),
    *("imex.channelIDs", "imex.required", "imex.domains"),
    *("config.version", "config.flags", "config.sharing", "config.resources"),
)
# What other charts call the values of a pod, at their top level or under the pod's name.
_OTHER_SPELLINGS = {
    "use extraEnv": ("env", "envs", "envVars", "extraEnvs", "extraEnvVars", "environment", "envFrom"),
    "use extraVolumes": ("volumes",),
    "use extraVolumeMounts": ("volumeMounts",),
    "use serviceAccount.name": ("serviceAccountName",),
    "use podLabels": ("labels", "extraLabels", "commonLabels"),
    "use podAnnotations": ("annotations",),
    "use image.repository": ("repository", "registry"),
    "use image.tag": ("tag",),
    "use image.pullPolicy": ("imagePullPolicy", "pullPolicy"),
    "use imagePullSecrets": ("pullSecrets",),
    "use securityContext": ("containerSecurityContext",),
    "use devicePlugin.enableHostNetwork": ("hostNetwork",),
    "use devicePlugin.enableHostPID": ("hostPID",),
    "use compatWithCPUManager": ("passDeviceSpecs",),
    "use nvidiaDriverRoot": ("driverRoot",),
    "use config.name for a ConfigMap of yours, or config.map for configs": (
        *("configMap", "configMapName", "existingConfigMap", "configFile"),
    ),
    "set the chart's own value for each flag, such as migStrategy or failOnInitError, "
    "or give the flag's variable in extraEnv": ("args", "extraArgs"),
}
# Keys that people bring from other charts, or from the config file. One that is false asks for nothing.
FOREIGN = {
    **{
        f"{place}{key}": fix
        for fix, keys in _OTHER_SPELLINGS.items()
        for key in keys
        for place in ("", "devicePlugin.")
    },
    **dict.fromkeys(_CONFIG_KEYS, "it is a key of the config file, so move it into config.map.default"),
    **dict.fromkeys(("config.data", "config.files"), "use config.map"),
    **dict.fromkeys(
        ("config.configMap", "config.existingConfigMap", "config.configMapName"), "use config.name"
    ),
    "devicePlugin.config": "set config.name or config.map at the top level",
    "devicePlugin.version": "use image.tag",
    "image.registry": "put it before the name in image.repository",
    "image.pullSecrets": "use imagePullSecrets",
    "mig": "that is the GPU Operator's value, so set migStrategy",
    "legacyDaemonsetAPI": "Kubernetes 1.16 removed that API, so set legacyDaemonsetAPI=false",
    "timeSlicing": "it belongs in a config under config.map, below sharing",
}


def closed_sections(schema: Schema = VALUES, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each section that takes no other keys, with its keys. The top level's path is empty."""
    if "properties" in schema and "additionalProperties" not in schema:
        yield path, list(schema["properties"])
    for key, inner in schema.get("properties", {}).items():
        yield from closed_sections(inner, f"{path}.{key}".lstrip("."))

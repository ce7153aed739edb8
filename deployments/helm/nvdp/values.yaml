# The first part has the keys of NVIDIA's nvidia-device-plugin chart, with their meanings.
# A null leaves the setting to the config file.

config:
  name: ""  # an existing ConfigMap, or
  map: {}  # configs by key; the node label nvidia.com/device-plugin.config picks one
  default: ""
  fallbackStrategies: [named, single]

migStrategy: null
failOnInitError: null
compatWithCPUManager: null  # passes device specs, and makes the pod privileged
deviceListStrategy: null
deviceIDStrategy: null
deviceDiscoveryStrategy: null
nvidiaDriverRoot: null
nvidiaDevRoot: null
gdrcopyEnabled: null
gdsEnabled: null
mofedEnabled: null

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
selectorLabelsOverride: {}
allowDefaultNamespace: false

image:
  repository: localhost/nvdp  # none is published: see docs/deployment.md
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

updateStrategy:
  type: RollingUpdate
podAnnotations: {}
podSecurityContext: {}
securityContext: {}  # replaces the one that the chart works out
resources: {}  # empty: requests of 10m CPU and 96Mi
priorityClassName: system-node-critical
runtimeClassName: null
nodeSelector: {}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions:
        - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
      - matchExpressions:
        - {key: feature.node.kubernetes.io/cpu-model.vendor_id, operator: In, values: [NVIDIA]}
      - matchExpressions:
        - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
tolerations:
- {key: CriticalAddonsOnly, operator: Exists}
- {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

devicePlugin:
  enabled: true
  enableHostNetwork: false

gfd:
  enabled: false  # write node labels for a Node Feature Discovery that you install yourself
  noTimestamp: null
nfd: {}

mps:
  enabled: null  # null: if config.map shares with MPS
  root: /run/nvidia/mps
  enableHostPID: true

cdi:
  enabled: null  # mounts the driver root for nvidia-ctk; null: if a value or config.map names cdi-*
  nvidiaHookPath: null
  featureFlags: null

# The rest is nvdp's own.

defaultGpuName: null  # such as "gpu-{model}"
logFormat: text
extraEnv: []
podLabels: {}

kubelet:
  root: /var/lib/kubelet
  devicePluginsDir: ""  # if not <root>/device-plugins
stateDir: /run/nvdp

partitioning:
  enabled: null  # makes the pod privileged; null: if config.map has partitioning
imex:
  createChannels: false  # adds MKNOD, and write access to the driver's /dev

gpuOperator:
  enabled: false

metrics:
  port: 9835
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}

admission:
  defaultModel:  # needs MutatingAdmissionPolicy
    enabled: false
    namespaceLabel: nvidia.com/default-gpu
  denyDeviceVariables:
    enabled: false
    exemptNamespaces: [kube-system, gpu-operator]  # and the release's own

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
resources: {}  # empty: requests of 10m CPU and 128Mi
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
  enableHostPID: true  # nvdp's own: lets it see the processes on a GPU; partitioning always has it

gfd:
  enabled: false  # write node labels for a Node Feature Discovery that you install yourself
  noTimestamp: null
nfd: {}

mps:
  enabled: null  # null: if config.map shares with MPS
  root: /run/nvidia/mps
  enableHostPID: true
  shmSize: 50%  # the limit on MPS clients' shared memory: a share of the node's, or a size such as 8Gi

cdi:
  enabled: null  # mounts the driver root for nvidia-ctk; null: if a value or config.map names cdi-*
  nvidiaHookPath: null
  featureFlags: null

# The rest is nvdp's own. A switch that is null is on, unless the cluster or your other values cannot serve it,
# and then Helm's notes say why. values-minimal.yaml turns them all off.

defaultAlias: "gpu-{model}"  # a name beside nvidia.com/gpu, unless a value or a config gives names or aliases
aliases: []  # further names beside nvidia.com/gpu, or NAME=BASE; they add to each config's
defaultGpuName: null  # a name in place of nvidia.com/gpu, such as "gpu-{model}"
mixedAliases:  # aliases also on a node with two models; needs the fence
  enabled: null  # null: unless that would hide NUMA nodes that differ
memoryLimits: null  # whether the driver holds a share to its size: auto, on or off

fence:  # stops the scheduler before a planned change, so that no pod fails
  enabled: null
  timeoutSeconds: 15  # then the change goes ahead; the pod's grace period is 15 s longer
status:  # Node conditions, Events, and the annotation that the controller and the cluster commands read
  enabled: null
remoteCommands:  # lets `nvdp cordon --on NODE` and the like reach the daemon with no exec
  enabled: null
preflight:  # a hook that checks every config before Helm changes anything
  enabled: null
  nodeSelector: {}  # it needs no GPU

controller:  # gives pods their models, and does the recovery; a cluster needs only one release with it
  enabled: true
  replicas: 2
  hostNetwork: false  # for an API server that cannot reach pods; each replica then needs its own node
  nodeSelector: {}  # it needs no GPU
  tolerations: null  # null: those of `tolerations` that have a key
  resources: {}  # empty: requests of 50m CPU and 128Mi
recovery:  # either kind of eviction turns the status on
  evict: false  # evicts the pods of a faulty GPU, within their disruption budgets
  graceSeconds: 5  # how long the fault must last first
  deleteRejected: false  # deletes the GPU pods that the kubelet has rejected, as it does after a reboot
  evictOverShare: false  # evicts a pod that goes on using more memory than its share
viewerRole:  # roles for people who run the cluster commands
  enabled: null

logFormat: text
extraEnv: []  # for the plugin; an entry replaces the chart's variable of the same name
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
serviceAccount:
  name: ""  # an account of yours for the plugin, which gets the rights that the switches need
  create: null  # null: if one is needed and no name is given
  annotations: {}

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
  toolkitDir: /usr/local/nvidia/toolkit

metrics:
  port: 9835
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  rules:  # a PrometheusRule with the recording rules and the alerts
    enabled: false
    labels: {}
  dashboard:  # a ConfigMap for Grafana's dashboard sidecar; the dashboard needs the rules
    enabled: false
    namespace: ""
    labels: {}  # empty: grafana_dashboard=1

# The policies take every name under nvidia.com, and every name in config.map, as nvdp's own.
resourceNames: []  # further real names, such as those in the ConfigMap of config.name; placeholders work
networkResources: []  # further network devices under nvidia.com, which the policies leave alone; * works

admission:
  aliases:  # refuses a container whose alias and base differ in count
    enabled: null
    names: []  # besides those of `aliases` and config.map: "gpu-{model}", or {name: NAME, of: BASE}
    addBase: null  # the controller adds the base to a container that names only aliases
  closedQuotas:  # a quota from `nvdp quota` refuses the names that it does not list
    enabled: null
    assign: null  # the controller gives a pod a model under `nvdp quota --assign`
  ownNode:  # holds the plugin's rights to write to its own Node and that node's pods
    enabled: true
  defaultModel:  # the controller gives a pod the model that its namespace's label names
    enabled: false
    namespaceLabel: nvidia.com/default-gpu
  denyDeviceVariables:
    enabled: false
    exemptNamespaces: [kube-system, gpu-operator]  # and the release's own; closed quotas exempt them too

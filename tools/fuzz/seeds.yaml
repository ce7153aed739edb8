# Valid inputs that the fuzzer starts from, by target. Others come from config/ and tests/fixtures.
config:
- &values
  migStrategy: mixed
  aliases: ["gpu-{model}"]
  gfd: {enabled: true}
  extraEnv: [{name: DEVICE_LIST_STRATEGY, value: envvar}]
  config:
    default: a
    fallbackStrategies: [named, empty]
    map: {a: "sharing: {mps: {replicas: 2}}", b: {resources: {gpus: [{pattern: "*T4*", name: t4}]}}}
- gpu-operator:
    mig: {strategy: mixed}
    devicePlugin: {enabled: true, config: {name: c, create: true, data: {a: "version: v1"}}}
- kind: List
  items:
  - {kind: ConfigMap, metadata: {name: c}, data: {values.yaml: "migStrategy: none", a: "version: v1"}}
  - kind: HelmRelease
    spec:
      chart: {spec: {chart: nvidia-device-plugin}}
      valuesFrom: [{kind: ConfigMap, name: c}, {kind: ConfigMap, name: c, valuesKey: a, targetPath: config.map.c}]
      values: *values
- kind: Application
  spec:
    sources:
    - chart: nvdp
      helm: {valuesObject: *values, valueFiles: [a.yaml], parameters: [{name: "aliases[0]", value: "{a,b}"}]}
- {kind: HelmChart, spec: {chart: gpu-operator, valuesContent: "mig: {strategy: none}", set: {a.b: 1}}}
- {apiVersion: nvidia.com/v1, kind: ClusterPolicy, spec: {devicePlugin: {env: [{name: MIG_STRATEGY, value: none}]}}}
command-line:
  serve: -mig-strategy=mixed --fail-on-init-error=false --alias a=b --fence --fence-timeout 5s
  plan: "- --node a --node b --all-keys -o=json --imex-channel-ids 1,2"
  quota: a100=1 requests.nvidia.com/gpu=2 -n team
  explain: deployment/a -n team
  cordon: 0 --reason fan
  release: --seconds 30
control:
- {command: cordon, gpu: "0", reason: fan}
- {command: release, seconds: 30}
checkpoint:
  Data:
    PodDeviceEntries:
    - {PodUID: a, ContainerName: c, ResourceName: nvidia.com/t4, DeviceIDs: {"0": ["GPU-00000000-0000-4000-8000-000000000002::1"]}, AllocResp: CgYKAWESAWI=}
    - {PodUID: a, ContainerName: c, ResourceName: nvidia.com/gpu, DeviceIDs: [GPU-00000000-0000-4000-8000-000000000002]}
    - {PodUID: a, ContainerName: c, ResourceName: nvidia.com/big, DeviceIDs: [alias-token-0]}
cdi:
  cdiVersion: 0.5.0
  kind: nvidia.com/gpu
  containerEdits: {mounts: [{hostPath: /usr/lib/libcuda.so.570.1}]}
  devices:
  - {name: GPU-00000000-0000-4000-8000-000000000002, containerEdits: {deviceNodes: [{path: /dev/nvidia2}]}}
  - {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia0}]}}
driver-report:  # a PollReport of hardware/driver/messages.py: an A100 with a slice, a T4, and a GPU that does not answer
- "570.1"
- 12080
- - - - [GPU-00000000-0000-4000-8000-000000000000, NVIDIA A100-SXM4-40GB, "00000000:07:00.0", 0, 40960, [8, 0], [0], [], 12, {}, []]
      - - true
        - false
        - [[0, 19, 1, 4864, 7, 1, [0, 1, 2, 3, 4, 5, 6]], [2, 14, 2, 9856, 3, 2, [0, 2, 4]]]
        - [[MIG-00000000-0000-4000-8000-000000000010, 0, A100 MIG 1g.5gb, 7, 0, 19, 4864, {slices.gi: 1, slices.ci: 1}]]
      - [0123456789abcdef0123456789abcdef, 7]
      - 0
      - 0
      - true
      - {MIG-00000000-0000-4000-8000-000000000010: [4242]}
      - [true, 2, 0, 11, true, 8, 16, false]
    - null
  - - - - GPU-00000000-0000-4000-8000-000000000001
        - Tesla T4
        - "00000000:08:00.0"
        - 1
        - 15360
        - [7, 5]
        - null
        - ["00000000:07:00.0"]
        - 0
        - {GPU-00000000-0000-4000-8000-000000000000: 30}
        - [DeviceGetMemoryAffinity failed]
      - null
      - null
      - null
      - null
      - false
      - {}
    - null
  - [null, the GPU is lost]
- 0
cluster:
  nodes:
  - metadata:
      name: a
      labels:
        nvidia.com/gpu.product: Tesla-T4-SHARED
        nvidia.com/gpu.count: "2"
        nvidia.com/gpu.replicas: "2"
        nvidia.com/gpu.memory: "15360"
        nvidia.com/gpu.compute.major: "7"
        nvidia.com/gpu.sharing-strategy: mps
        nvidia.com/gpu-t4.alias-of: gpu
    spec: {taints: [{key: gpu, effect: NoSchedule}]}
    status:
      capacity: &capacity {nvidia.com/gpu: "4", nvidia.com/gpu-t4: "4"}
      allocatable: *capacity
      conditions: [{type: Ready, status: "True"}]
  - metadata:
      name: b
      labels:
        nvidia.com/mig.capable: "true"
        nvidia.com/gpu.product: NVIDIA-A100-SXM4-40GB
        nvidia.com/gpu.count: "2"
        nvidia.com/gpu.memory: "40960"
        nvidia.com/mig-1g.5gb.product: NVIDIA-A100-SXM4-40GB-MIG-1g.5gb
        nvidia.com/mig-1g.5gb.count: "7"
        nvidia.com/mig-1g.5gb.memory: "4864"
    status: {capacity: &sliced {nvidia.com/gpu: "1", nvidia.com/mig-1g.5gb: "7"}, allocatable: *sliced}
  namespaces:
  - metadata: {name: team, labels: {nvidia.com/default-gpu: gpu-t4}}
  pods:
  - metadata: {name: running, namespace: team, ownerReferences: [{kind: ReplicaSet, name: d-1, controller: true}]}
    spec: {nodeName: a, containers: [&container {name: c, resources: {limits: {nvidia.com/gpu: "1"}}}]}
    status: {phase: Running}
  - metadata: {name: pending, namespace: team}
    spec: &spec
      containers: [{name: c, resources: {limits: {nvidia.com/gpu-t4: "2"}}}]
      initContainers: [*container]
      tolerations: [{key: gpu, operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions: [{key: nvidia.com/gpu.memory, operator: Gt, values: ["1000"]}]
    status: {phase: Pending}
  deployments:
  - {metadata: {name: d, namespace: team}, spec: {replicas: 0, template: {spec: *spec}}}
  resourcequotas:
  - metadata:
      name: q
      namespace: team
      labels: {nvdp.local/closed: "true"}
      annotations: {nvdp.local/only-with-alias: nvidia.com/gpu=nvidia.com/gpu-t4}
    spec:
      hard: {requests.nvidia.com/gpu: "2", limits.nvidia.com/gpu: 1k}
      scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [high]}]}
    status: {used: {requests.nvidia.com/gpu: "1"}}
  validatingadmissionpolicies:
  - metadata:
      name: p
      labels: {nvdp.local/closed-quotas: "true", nvdp.local/adds-base: "true"}
      annotations:
        nvdp.local/aliases: {version: 1, aliases: [{name: "nvidia.com/gpu-{model}"}], networkResources: "rdma.*"}

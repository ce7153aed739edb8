# Generated from the chart by `make static`. Set the image, then: kubectl apply -f nvdp.yaml
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nvdp-controller
      app.kubernetes.io/instance: "nvdp"
      app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "nvidia-device-plugin-daemonset"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "nvidia-device-plugin-daemonset-configs"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
data:
  config.yaml: |
    version: v1
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "nvidia-device-plugin-daemonset"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
rules:
- apiGroups: [""]
  resources: [nodes, pods, namespaces, resourcequotas, limitranges, persistentvolumes, persistentvolumeclaims]
  verbs: [list, watch]
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: ["nvidia-device-plugin-daemonset-controller"], verbs: [get, list, watch, update, patch]}
---
# For people who run status --cluster, plan --cluster, explain, usage and quota. The chart binds it to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "nvidia-device-plugin-daemonset-viewer"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
rules:
- {apiGroups: [""], resources: [nodes, pods, resourcequotas, namespaces, replicationcontrollers], verbs: [get, list]}
- {apiGroups: [""], resources: [events, limitranges, persistentvolumes, persistentvolumeclaims], verbs: [list]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "nvidia-device-plugin-daemonset"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "nvidia-device-plugin-daemonset"}
subjects:
- {kind: ServiceAccount, name: "nvidia-device-plugin-daemonset", namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "nvidia-device-plugin-daemonset-controller"}
subjects:
- {kind: ServiceAccount, name: "nvidia-device-plugin-daemonset-controller", namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: ["nvidia-device-plugin-daemonset-controller"], verbs: [get, list, watch, update, patch]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: ["nvidia-device-plugin-daemonset-controller"], verbs: [get, list, watch, update, patch]}
- {apiGroups: [""], resources: [services], resourceNames: ["nvidia-device-plugin-daemonset-controller"], verbs: [get]}
---
# What `nvdp top --cluster` needs besides. It reaches every pod of its namespace, so it is not in the ClusterRole.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "nvidia-device-plugin-daemonset-viewer"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
rules:
- {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "nvidia-device-plugin-daemonset-controller"}
subjects:
- {kind: ServiceAccount, name: "nvidia-device-plugin-daemonset-controller", namespace: "kube-system"}
---
# It owns the controller's Secret and Lease, so they go when it does.
apiVersion: v1
kind: Service
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
spec:
  selector:
    app.kubernetes.io/name: nvdp-controller
    app.kubernetes.io/instance: "nvdp"
    app.kubernetes.io/component: controller
  ports:
  - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "nvidia-device-plugin-daemonset"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
spec:
  selector:
    matchLabels:
      name: nvidia-device-plugin-ds
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: nvdp
        app.kubernetes.io/name: nvidia-device-plugin
        name: nvidia-device-plugin-ds
    spec:
      enableServiceLinks: false
      priorityClassName: system-node-critical
      tolerations:
      - key: CriticalAddonsOnly
        operator: Exists
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      hostPID: true  # the driver lists only the processes of its caller's PID namespace
      automountServiceAccountToken: true
      serviceAccountName: "nvidia-device-plugin-daemonset"
      serviceAccount: "nvidia-device-plugin-daemonset"
      terminationGracePeriodSeconds: 30  # the fence's time limit, and time to stop
      containers:
      - name: nvdp
        image: "localhost/nvdp:0.3.0"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe pod` shows why it ended
        command: [nvdp, serve]
        env:
        - name: CONFIG_FILE
          value: /config
        - name: DEV_ROOT_CTR_PATH
          value: /host
        - name: FAIL_ON_INIT_ERROR
          value: "false"
        - name: FALLBACK_STRATEGIES
          value: named,single
        - name: FENCE_TIMEOUT
          value: "15"
        - name: LOG_FORMAT
          value: text
        - name: METRICS_ADDRESS
          value: :9835
        - name: MIXED_ALIASES
          value: auto
        - name: MPS_ROOT
          value: /run/nvidia/mps
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: NVDP_FENCE
          value: "true"
        - name: NVIDIA_DRIVER_CAPABILITIES
          value: compute,utility
        - name: NVIDIA_VISIBLE_DEVICES
          value: all
        - name: PUBLISH_STATUS
          value: "true"
        - name: REMOTE_COMMANDS
          value: "true"
        - name: DEFAULT_ALIAS
          value: gpu-{model}
        ports:
        - {name: metrics, containerPort: 9835}
        livenessProbe:  # it asks about nvdp alone: a restart does not cure a sick GPU
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 10m
            memory: 128Mi
        securityContext:
          runAsUser: 0  # the kubelet's folders are root's
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - name: device-plugins
          mountPath: "/var/lib/kubelet/device-plugins"
          readOnly: false
        - name: pod-resources
          mountPath: "/var/lib/kubelet/pod-resources"
          readOnly: true
        - name: state
          mountPath: "/run/nvdp"
          readOnly: false
        - name: dev
          mountPath: "/host/dev"
          readOnly: true
        - {name: config, mountPath: /config, readOnly: true}  # a subPath would never be updated
      volumes:
      - {name: tmp, emptyDir: {}}
      - name: device-plugins
        hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
      - name: pod-resources
        hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
      - name: state
        hostPath: {path: "/run/nvdp", type: DirectoryOrCreate}
      - name: dev
        hostPath: {path: "/dev", type: Directory}
      - {name: config, configMap: {name: "nvidia-device-plugin-daemonset-configs"}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: nvdp-controller
      app.kubernetes.io/instance: "nvdp"
      app.kubernetes.io/component: controller
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: nvdp
        app.kubernetes.io/name: nvdp-controller
        sidecar.istio.io/inject: "false"
    spec:
      serviceAccountName: "nvidia-device-plugin-daemonset-controller"
      enableServiceLinks: false
      hostNetwork: false
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"key":"CriticalAddonsOnly","operator":"Exists"},{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"}]
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: nvdp-controller
                  app.kubernetes.io/instance: "nvdp"
                  app.kubernetes.io/component: controller
        nodeAffinity:  # it should not keep a costly node from being scaled down
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 50
            preference:
              matchExpressions:
              - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: NotIn, values: ["true"]}
      containers:
      - name: controller
        image: "localhost/nvdp:0.3.0"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe pod` shows why it ended
        command: [nvdp, controller]
        args:
        - --pod-namespace=kube-system
        - --metrics-address=:9836
        - "--names={\"aliases\":[],\"defaultModelLabel\":\"\",\"networkResources\":\"^(nvidia\\\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$\",\"notAliases\":[\"nvidia.com/gpu\"],\"version\":1}"
        - --webhook-service=nvidia-device-plugin-daemonset-controller
        - --webhook-port=10250
        - --add-base
        - --assign
        - --closed-quotas
        env:
        - name: LOG_FORMAT
          value: text
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        ports:
        - {name: metrics, containerPort: 9836}
        - {name: webhook, containerPort: 10250}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 5
        lifecycle:
          preStop:  # it answers until the API server has turned to another replica
            exec: {command: [sh, -c, sleep 5]}
        resources:
          requests:
            cpu: 50m
            memory: 128Mi
        securityContext:
          runAsUser: 65534
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
      volumes:
      - {name: tmp, emptyDir: {medium: Memory}}  # its key never reaches a disk
---
# The controller sets each caBundle. The policies do all the enforcing, so a pod passes when it does not answer.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: "nvidia-device-plugin-daemonset-controller"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
webhooks:
- name: gpus.nvdp.local
  clientConfig:
    service: {name: "nvidia-device-plugin-daemonset-controller", namespace: "kube-system", path: /mutate, port: 443}
  admissionReviewVersions: [v1]
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded  # another webhook may add a container
  sideEffects: NoneOnDryRun
  timeoutSeconds: 5
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
  matchConditions:
  - name: asks-for-a-gpu
    expression: "(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?limits.orValue({}).exists(name, (name.matches(\"^(nvidia\\\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$\") ? name in [\"nvidia.com/gpu\",\"nvidia.com/gpu.shared\"] : name.startsWith('nvidia.com/') || name.matches(\"^(nvidia\\\\.com/gpu)(\\\\.shared)?$\"))))"
  - name: not-the-controller  # a LimitRange can give it a GPU
    expression: >-
      request.namespace != "kube-system" || object.spec.?serviceAccountName.orValue('') != "nvidia-device-plugin-daemonset-controller"
- name: variables.nvdp.local
  clientConfig:
    service: {name: "nvidia-device-plugin-daemonset-controller", namespace: "kube-system", path: /mutate, port: 443}
  admissionReviewVersions: [v1]
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded  # another webhook may add a container
  sideEffects: NoneOnDryRun
  timeoutSeconds: 5
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers], scope: Namespaced}
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: ["kube-system","gpu-operator"]
  matchConditions:  # the controller adds one that lists the namespaces with a closed quota
  - name: is-debugged-or-asks-for-no-gpu
    expression: "request.operation == 'UPDATE' || !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?limits.orValue({}).exists(name, (name.matches(\"^(nvidia\\\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$\") ? name in [\"nvidia.com/gpu\",\"nvidia.com/gpu.shared\"] : name.startsWith('nvidia.com/') || name.matches(\"^(nvidia\\\\.com/gpu)(\\\\.shared)?$\"))))"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-aliases"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
    nvdp.local/aliases: "true"
    nvdp.local/adds-base: "true"
  annotations:
    nvdp.local/aliases: "{\"aliases\":[],\"defaultModelLabel\":\"\",\"networkResources\":\"^(nvidia\\\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$\",\"notAliases\":[\"nvidia.com/gpu\"],\"version\":1}"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-device
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?limits.orValue({}).exists(name, name.contains('/')))
  validations:
  - expression: >-
      size((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, [{"nvidia.com/gpu":""}[?name].orValue(name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? "" : "")].all(base, base != '' && string(c.resources.limits[?name].orValue('0')) != string(c.resources.limits[?base].orValue('0'))))).filter(names, size(names) > 0)) == 0
    message: ask for an alias and its base in equal numbers under resources.limits
    messageExpression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').map(name,
        [{"nvidia.com/gpu":""}[?name].orValue(name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? "" : "")].map(base, base != '' && string(c.resources.limits[?name].orValue('0')) != string(c.resources.limits[?base].orValue('0')),
          'container "%s" asks for %s: %s and %s: %s. An alias and its base are the same GPUs, so write "%s: %s" and "%s: %s" under resources.limits'.format([
            c.name, name, string(c.resources.limits[?name].orValue('0')), base, string(c.resources.limits[?base].orValue('0')), name, string(c.resources.limits[?name].orValue('0')), base, string(c.resources.limits[?name].orValue('0'))]) +
          (base in c.resources.limits ? '' : ". nvdp's controller adds a missing base, and may not be answering")).join('')
      ).filter(problem, problem != '')).filter(problems, size(problems) > 0)[0][0]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-closed-quotas"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
    nvdp.local/aliases: "true"
    nvdp.local/closed-quotas: "true"
    nvdp.local/assigns: "true"
  annotations:
    nvdp.local/aliases: "{\"aliases\":[],\"defaultModelLabel\":\"\",\"networkResources\":\"^(nvidia\\\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$\",\"notAliases\":[\"nvidia.com/gpu\"],\"version\":1}"
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-device
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?limits.orValue({}).exists(name, name.contains('/')))
  - name: quota-counts-the-pod
    expression: >-
      [{
        'Terminating': has(object.spec.activeDeadlineSeconds),
        'NotTerminating': !has(object.spec.activeDeadlineSeconds),
        'BestEffort': object.?status.?qosClass.orValue('') == 'BestEffort',
        'NotBestEffort': object.?status.?qosClass.orValue('') != 'BestEffort',
        'PriorityClass': object.spec.?priorityClassName.orValue('') != '',
        'CrossNamespacePodAffinity': ['podAffinity', 'podAntiAffinity'].exists(kind,
          [dyn(object.spec).?affinity[?kind].orValue({})].all(terms,
            (terms.?requiredDuringSchedulingIgnoredDuringExecution.orValue([]) +
              terms.?preferredDuringSchedulingIgnoredDuringExecution.orValue([]).map(weighted, weighted.podAffinityTerm)
            ).exists(term, has(term.namespaceSelector) || size(term.?namespaces.orValue([])) > 0)))
      }].all(podHas,
        dyn(params).?spec.?scopes.orValue([]).all(scope, podHas[?scope].orValue(false)) &&
        dyn(params).?spec.?scopeSelector.?matchExpressions.orValue([]).all(term,
          term.operator in ['In', 'NotIn']
            ? (podHas[?term.scopeName].orValue(false) && object.spec.priorityClassName in term.values) == (term.operator == 'In')
            : podHas[?term.scopeName].orValue(false) == (term.operator == 'Exists')))
  validations:
  - expression: >-
      size((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, !('requests.' + name in dyn(params).?spec.?hard.orValue({})) && (name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? name in ["nvidia.com/gpu","nvidia.com/gpu.shared"] : name.startsWith('nvidia.com/') || name.matches("^(nvidia\\.com/gpu)(\\.shared)?$")))).filter(names, size(names) > 0)) == 0
    reason: Forbidden
    message: this namespace may ask only for the GPU names that its quota lists
    messageExpression: >-
      [dyn(params).?spec.?hard.orValue({})].map(hard, hard.map(key, key.startsWith('requests.') && key.contains('/') && string(hard[key]) != '0',
        string(key).substring(size('requests.')))).map(allowed,
        'the quota "%s" does not list %s, so this namespace may not ask for it. It allows: %s'.format([
          params.metadata.name, (object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, !('requests.' + name in dyn(params).?spec.?hard.orValue({})) && (name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? name in ["nvidia.com/gpu","nvidia.com/gpu.shared"] : name.startsWith('nvidia.com/') || name.matches("^(nvidia\\.com/gpu)(\\.shared)?$")))).filter(names, size(names) > 0)[0][0], size(allowed) > 0 ? allowed.join(', ') : 'no GPU']))[0]
  # Only the scheduler checks that a node has an alias. The kubelet admits a name that its node lacks.
  - expression: >-
      object.spec.?nodeName.orValue('') == '' || [string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ').map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})].all(pairs,
        size((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, pairs.exists(pair, name in [pair.base, pair.alias]) || {"nvidia.com/gpu":""}[?name].orValue(name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? "" : "") != '')).filter(names, size(names) > 0)) == 0)
    reason: Forbidden
    message: this namespace's quota is by model, so a GPU pod may not set nodeName
    messageExpression: >-
      'the quota "%s" is by model, and with nodeName nothing checks the model of the node. Write nodeSelector: {kubernetes.io/hostname: %s} instead'.format([
        params.metadata.name, object.spec.nodeName])
  - expression: >-
      [string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ').map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})].all(pairs,
        size((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, pairs.exists(pair, pair.base == name) && !pairs.exists(pair, pair.base == name && string(c.resources.limits[?pair.alias].orValue('0')) == string(c.resources.limits[?name].orValue('0'))))).filter(names, size(names) > 0)) == 0)
    reason: Forbidden
    message: this namespace's quota allows a GPU only together with one of its aliases
    messageExpression: >-
      [string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ').map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})].map(pairs, [(object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0').filter(name, pairs.exists(pair, pair.base == name) && !pairs.exists(pair, pair.base == name && string(c.resources.limits[?pair.alias].orValue('0')) == string(c.resources.limits[?name].orValue('0'))))).filter(names, size(names) > 0)[0][0]].map(base,
        'the quota "%s" allows %s only together with an alias. Under resources.limits, add the same number of: %s'.format([
          params.metadata.name, base, pairs.map(pair, pair.base == base, pair.alias).join(' or ')])))[0][0] +
      (dyn(params).metadata.?annotations[?'nvdp.local/assign'].hasValue() ? ". nvdp's controller assigns one, and may not be answering" : '')
---
# Whoever may bind a pod chooses its node as nodeName does. A scheduler has that right across the cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-bindings"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [bindings, pods/binding]}
  matchConditions:
  - name: quota-is-by-model
    expression: dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].hasValue()
  validations:
  - expression: authorizer.requestResource.namespace('').check('create').allowed()
    reason: Forbidden
    message: this namespace's quota is by model, so only a scheduler of the whole cluster may bind its pods
---
# The variable gives a container GPUs that no quota counts. The controller drops it before this policy sees the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-visible-devices"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values: ["kube-system","gpu-operator"]
  validations:
  - expression: >-
      (request.kind.kind != 'Pod' ? dyn([]) :
        oldObject == null ? dyn(dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])) :
        dyn(dyn(object).spec.?ephemeralContainers.orValue([]).filter(c,
          !dyn(oldObject).spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name)))).all(c,
        c.?securityContext.?privileged.orValue(false) || !c.?env.orValue([]).exists(e, e.name == 'NVIDIA_VISIBLE_DEVICES' && !(e.?value.orValue('') in ['void', 'none'])))
    reason: Forbidden
    message: this namespace's quota is closed, so a container may not set NVIDIA_VISIBLE_DEVICES; remove it, and ask for the resource under resources.limits
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-own-node"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  annotations:
    nvdp.local/other-names: ""
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
  - {"expression":"request.userInfo.username == \"system:serviceaccount:kube-system:nvidia-device-plugin-daemonset\"","name":"from-nvdp"}
  validations:
  - message: nvdp may change only the Node that its pod runs on
    reason: Forbidden
    expression: object.metadata.name == request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  - message: nvdp may change no label, and no annotation but nvdp.local/status, which needs status.enabled=true, and those of --on, which need remoteCommands.enabled=true
    reason: Forbidden
    expression: >-
      [{'one': dyn(object), 'other': dyn(oldObject)}, {'one': dyn(oldObject), 'other': dyn(object)}].all(pair,
        pair.one.metadata.all(field, field in ['annotations', 'managedFields', 'resourceVersion'] ||
          pair.one.metadata[?field] == pair.other.metadata[?field]) &&
        pair.one.metadata.?annotations.orValue({}).all(key,
          key == 'nvdp.local/status' ||
          key.startsWith('nvdp.local/answer-') ||
          key.startsWith('nvdp.local/request-') && !(key in object.metadata.?annotations.orValue({})) ||
          pair.one.metadata.annotations[?key] == pair.other.metadata.?annotations[?key]))
  - message: nvdp may change only a Node's GPU counts, which needs fence.enabled=true, and its own conditions, which needs status.enabled=true
    reason: Forbidden
    expression: >-
      [{'one': dyn(object), 'other': dyn(oldObject)}, {'one': dyn(oldObject), 'other': dyn(object)}].all(pair,
        pair.one.status.all(field, field in ["allocatable","capacity","conditions"] || pair.one.status[?field] == pair.other.status[?field]) &&
        pair.one.status.?conditions.orValue([]).all(condition, condition.type in ['GPUsHealthy', 'GPUConfigInForce'] ||
          condition in pair.other.status.?conditions.orValue([])))
  - message: nvdp may change only the counts of its own resource names; list a name outside nvidia.com in the chart value resourceNames
    reason: Forbidden
    expression: >-
      [{'one': dyn(object), 'other': dyn(oldObject)}, {'one': dyn(oldObject), 'other': dyn(object)}].all(pair, ['allocatable', 'capacity'].all(field,
        dyn(pair.one.status[?field].orValue({})).all(name,
          dyn(pair.one.status[field])[name] == dyn(pair.other.status[?field].orValue({}))[?name].orValue('') ||
          (name.matches("^(nvidia\\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*|nvidia\\.com/(bf[0-9]?|ib|cx[0-9])[-_].*)$") ? name in ["nvidia.com/gpu","nvidia.com/gpu.shared"] : name.startsWith('nvidia.com/') || name.matches("^(nvidia\\.com/gpu)(\\.shared)?$")))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-own-events"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
  - {"expression":"request.userInfo.username == \"system:serviceaccount:kube-system:nvidia-device-plugin-daemonset\"","name":"from-nvdp"}
  validations:
  - message: nvdp may write only Events of its own, about its own Node, or about a pod with the label nvdp.local/about=pod
    reason: Forbidden
    expression: >-
      [request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')].all(node, node != '' && [dyn(object), dyn(oldObject)].all(event, event == null ||
        event.?source.?host.orValue('') == node && event.source.?component.orValue('') == 'nvdp' &&
        event.?reportingInstance.orValue('') in ['', node] && event.?reportingComponent.orValue('') in ['', 'nvdp'] &&
        !has(event.related) && [event.involvedObject].all(target,
          target.kind == 'Node' && target.name == node && target.?uid.orValue(node) == node ||
          target.kind == 'Pod' && target.?namespace.orValue('') == request.namespace &&
            event.metadata.?labels[?'nvdp.local/about'].orValue('') == 'pod')))
---
# An Event has only a pod's name, so the pods of its namespace are the parameters. They are looked up before
# matchConditions, so only the label keeps other people's Events out of this policy.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "nvidia-device-plugin-daemonset-own-pod-events"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
    objectSelector:
      matchLabels: {nvdp.local/about: pod}
  matchConditions:
  - {"expression":"request.userInfo.username == \"system:serviceaccount:kube-system:nvidia-device-plugin-daemonset\"","name":"from-nvdp"}
  - name: is-the-pod
    expression: >-
      params.metadata.name == object.involvedObject.?name.orValue('') || dyn(params).metadata.uid == object.involvedObject.?uid.orValue('')
  validations:
  - message: nvdp may write Events only about the pods of the node that it runs on
    reason: Forbidden
    expression: params.spec.?nodeName.orValue('-') == request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-aliases"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  policyName: nvidia-device-plugin-daemonset-aliases
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-closed-quotas"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchLabels:
        nvdp.local/closed: "true"
  policyName: nvidia-device-plugin-daemonset-closed-quotas
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-bindings"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchLabels:
        nvdp.local/closed: "true"
  policyName: nvidia-device-plugin-daemonset-bindings
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-visible-devices"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchLabels:
        nvdp.local/closed: "true"
  policyName: nvidia-device-plugin-daemonset-visible-devices
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-own-node"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  policyName: nvidia-device-plugin-daemonset-own-node
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-own-events"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  policyName: nvidia-device-plugin-daemonset-own-events
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "nvidia-device-plugin-daemonset-own-pod-events"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
spec:
  paramRef:
    parameterNotFoundAction: Allow
    selector: {}
  policyName: nvidia-device-plugin-daemonset-own-pod-events
  validationActions:
  - Deny

{{- define "nvdp.pluginFolders" -}}
{{- $v := .root.Values }}
{{- $needs := .needs }}
- name: device-plugins
  host: {{ $v.kubelet.devicePluginsDir | default (print $v.kubelet.root "/device-plugins") | quote }}
  pod: /var/lib/kubelet/device-plugins
  type: Directory
  writable: true
- {name: pod-resources, host: {{ print $v.kubelet.root "/pod-resources" | quote }}, pod: /var/lib/kubelet/pod-resources, type: Directory}
- {name: state, host: {{ quote $v.stateDir }}, pod: /run/nvdp, type: DirectoryOrCreate, writable: true}
{{ include "nvdp.driverFolders" .root }}
{{- if .mountsDev }}
- name: dev
  host: {{ print (coalesce $v.nvidiaDevRoot $v.nvidiaDriverRoot "/") "/dev" | quote }}
  pod: /host/dev
  type: Directory
  writable: {{ .makesNodes }}
{{- end }}
{{- if and $needs.hostRoot .makesNodes }}
# The driver's dev/ is in one of these, and only the Operator knows which.
- {name: dev, host: /dev, pod: /host/dev, type: Directory, writable: true}
- {name: driver-container, host: /run/nvidia, pod: /host/run/nvidia, type: DirectoryOrCreate, writable: true, propagation: HostToContainer}
{{- end }}
{{- if $v.gpuOperator.enabled }}
# At the host's own path, because its nvidia-ctk is a wrapper that names that path.
- {name: toolkit, host: {{ $v.gpuOperator.toolkitDir | default "/usr/local/nvidia/toolkit" | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- if or $needs.cdi $v.config.name }}
- {name: cdi, host: /var/run/cdi, type: DirectoryOrCreate, writable: true}
{{- end }}
{{- if $needs.cdi }}
# Not on the mere chance of CDI, since the kubelet would make this folder, and some hosts' /etc is read-only.
- {name: static-cdi, host: /etc/cdi, type: DirectoryOrCreate}
{{- end }}
{{- if or $needs.mps $v.config.name }}
- {name: mps, host: {{ quote $v.mps.root }}, pod: /mps, type: DirectoryOrCreate, writable: true}
{{- end }}
{{- if $v.gfd.enabled }}
- {name: features, host: /etc/kubernetes/node-feature-discovery/features.d, pod: /features.d, type: DirectoryOrCreate, writable: true}
{{- end }}
{{- if $needs.volumeMounts }}
# How nvdp's own pod gets the driver from a toolkit that ignores NVIDIA_VISIBLE_DEVICES.
- {name: all-gpus, host: /dev/null, pod: /var/run/nvidia-container-devices/all, type: CharDevice}
{{- end }}
{{- end }}

{{- if .Values.devicePlugin.enabled }}
{{- $v := .Values }}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- $on := include "nvdp.switches" . | fromJson }}
{{- $fenceSeconds := ($v.fence).timeoutSeconds | default 15 | int }}
{{- $update := $v.updateStrategy | default dict }}

{{- /* nvdp makes the device nodes of IMEX channels, and of the MIG slices that it cuts. */}}
{{- $makesNodes := or $v.imex.createChannels $needs.partitioning }}
{{- $mountsDev := and (not $needs.hostRoot) (or (not $needs.driverRoot) $v.nvidiaDevRoot $makesNodes) }}
{{- $folders := include "nvdp.pluginFolders" (dict "root" . "needs" $needs "mountsDev" $mountsDev "makesNodes" $makesNodes) | fromYamlArray }}
{{- $capabilities := concat (ternary (list "SYS_ADMIN") list $needs.mig) (ternary (list "MKNOD") list $v.imex.createChannels) }}

{{- $env := merge (include "nvdp.settings" . | fromJson) (dict
  "CONFIG_FILE" (and $needs.configMap "/config")
  "DEV_ROOT_CTR_PATH" (empty $mountsDev | ternary "" "/host")
  "DRIVER_READY_FILE" (ternary "/validations/driver-ready" "" $needs.hostRoot)
  "FENCE_TIMEOUT" (ternary $fenceSeconds "" $on.fence)
  "LABELS_FILE" (ternary "/features.d/nvdp" "" $v.gfd.enabled)
  "LOG_FORMAT" $v.logFormat
  "METRICS_ADDRESS" (printf ":%d" (int $v.metrics.port))
  "NODE_NAME" (ternary (dict "fieldRef" (dict "fieldPath" "spec.nodeName")) "" $needs.api)
  "NVDP_FENCE" (ternary "true" "" $on.fence)
  "NVIDIA_DRIVER_CAPABILITIES" "compute,utility"
  "NVIDIA_MIG_CONFIG_DEVICES" (ternary "all" "" $needs.partitioning)
  "NVIDIA_MIG_MONITOR_DEVICES" (ternary "all" "" $needs.mig)
  "NVIDIA_VISIBLE_DEVICES" "all"
  "PUBLISH_STATUS" (ternary "true" "" $on.status)
  "REMOTE_COMMANDS" (ternary "true" "" $on.remote)) }}

{{- $labels := merge dict (include "nvdp.selector" . | fromYaml) (include "nvdp.identity" . | fromYaml) ($v.podLabels | default dict) }}
{{- if $v.gpuOperator.enabled }}
  {{- /* The Operator's MIG manager waits for pods with this label to go. */}}
  {{- $labels = merge $labels (dict "app" "nvidia-device-plugin-daemonset") }}
{{- end }}

{{- /* `helm template` prints no notes, so they are in the manifest too. */}}
{{- with include "nvdp.notes" . }}
# {{ replace "\n\n" "\n" . | replace "\n" "\n# " }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
spec:
  selector:
    matchLabels:
      {{- include "nvdp.selector" . | nindent 6 }}
  updateStrategy:
    {{- if eq (toString $update.type) "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ ($update.rollingUpdate | default dict).maxUnavailable | default 1 | toJson }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
      {{- with merge dict ($v.podAnnotations | default dict) (include "nvdp.driverAnnotations" (dict "root" . "container" "nvdp") | fromJson) }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "nvdp.placement" (dict "root" . "nodeLabels" dict) | nindent 6 }}
      {{- if $v.devicePlugin.enableHostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if or $v.devicePlugin.enableHostPID $needs.partitioning }}
      hostPID: true  # the driver lists only the processes of its caller's PID namespace
      {{- end }}
      automountServiceAccountToken: {{ $needs.api }}
      {{- include "nvdp.runAs" (include "nvdp.serviceAccount" . | fromJson).name | nindent 6 }}
      {{- if $on.fence }}
      terminationGracePeriodSeconds: {{ add $fenceSeconds 15 }}  # the fence's time limit, and time to stop
      {{- end }}
      {{- if $v.gpuOperator.enabled }}
      {{- include "nvdp.awaitToolkit" . | nindent 6 }}
      {{- end }}
      containers:
      - name: nvdp
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, serve]
        env:
        {{- include "nvdp.env" (dict "own" $env "extra" $v.extraEnv) | nindent 8 }}
        ports:
        - {name: metrics, containerPort: {{ int $v.metrics.port }}}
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
          {{- toYaml ($v.resources | default (dict "requests" (dict "cpu" "10m" "memory" "128Mi"))) | nindent 10 }}
        securityContext:
          {{- if $v.securityContext }}
          {{- toYaml $v.securityContext | nindent 10 }}
          {{- else }}
          {{- include "nvdp.leastPrivilege" (dict "privileged" (or $needs.partitioning $v.compatWithCPUManager) "add" $capabilities) | nindent 10 }}
          {{- end }}
        volumeMounts:
        {{- include "nvdp.volumeMounts" (dict "root" . "folders" $folders) | nindent 8 }}
        {{- if $needs.configMap }}
        - {name: config, mountPath: /config, readOnly: true}  # a subPath would never be updated
        {{- end }}
      volumes:
      {{- include "nvdp.volumes" (dict "root" . "folders" $folders) | nindent 6 }}
      {{- if $needs.configMap }}
      - {name: config, configMap: {name: {{ quote $needs.configMap }}}}
      {{- end }}
{{- end }}

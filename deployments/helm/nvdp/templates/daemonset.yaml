{{- if .Values.devicePlugin.enabled }}
{{- $v := .Values }}
{{- $needs := include "nvdp.needs" . | fromJson }}

{{- /* Host folders: name, path in the pod, path on the host, type, read-only. */}}
{{- $folders := list
  (list "device-plugins" "/var/lib/kubelet/device-plugins" ($v.kubelet.devicePluginsDir | default (clean (printf "%s/device-plugins" $v.kubelet.root))) "Directory" false)
  (list "pod-resources" "/var/lib/kubelet/pod-resources" (clean (printf "%s/pod-resources" $v.kubelet.root)) "Directory" true)
  (list "state" "/run/nvdp" $v.stateDir "DirectoryOrCreate" false) }}
{{- $mountsDev := or (not $needs.driverRoot) $v.nvidiaDevRoot $v.imex.createChannels }}
{{- if $mountsDev }}
  {{- $dev := clean (printf "%s/dev" (or $v.nvidiaDevRoot $v.nvidiaDriverRoot "/")) }}
  {{- $folders = append $folders (list "dev" "/host/dev" $dev "Directory" (not $v.imex.createChannels)) }}
{{- end }}
{{- if $needs.driverRoot }}
  {{- $folders = append $folders (list "driver-root" "/driver-root" $needs.driverRoot "Directory" true) }}
{{- end }}
{{- if or $needs.cdi $v.config.name }}
  {{- $folders = append $folders (list "cdi" "/var/run/cdi" "/var/run/cdi" "DirectoryOrCreate" false) }}
  {{- $folders = append $folders (list "static-cdi" "/etc/cdi" "/etc/cdi" "DirectoryOrCreate" true) }}
{{- end }}
{{- if or $needs.mps $v.config.name }}
  {{- $folders = append $folders (list "mps" "/mps" $v.mps.root "DirectoryOrCreate" false) }}
{{- end }}
{{- if $v.gfd.enabled }}
  {{- $folders = append $folders (list "features" "/features.d" "/etc/kubernetes/node-feature-discovery/features.d" "DirectoryOrCreate" false) }}
{{- end }}
{{- if $needs.volumeMounts }}
  {{- /* How nvdp's own pod gets the driver from a toolkit that ignores NVIDIA_VISIBLE_DEVICES. */}}
  {{- $folders = append $folders (list "all-gpus" "/var/run/nvidia-container-devices/all" "/dev/null" "CharDevice" true) }}
{{- end }}

{{- $labels := merge dict (include "nvdp.selector" . | fromYaml) (include "nvdp.identity" . | fromYaml) ($v.podLabels | default dict) }}
{{- if $v.gpuOperator.enabled }}
  {{- /* The Operator's MIG manager waits for pods with this label to go. */}}
  {{- $labels = merge $labels (dict "app" "nvidia-device-plugin-daemonset") }}
{{- end }}
{{- $capabilities := concat (ternary (list "SYS_ADMIN") list $needs.mig) (ternary (list "MKNOD") list $v.imex.createChannels) -}}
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
    type: {{ $v.updateStrategy.type }}
    {{- if eq $v.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ dig "rollingUpdate" "maxUnavailable" 1 $v.updateStrategy | toJson }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
      {{- with $v.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "nvdp.placement" (dict "root" . "nodeLabels" dict) | nindent 6 }}
      {{- if $v.devicePlugin.enableHostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      automountServiceAccountToken: {{ $needs.label }}
      serviceAccountName: {{ ternary (include "nvdp.fullname" .) "default" $needs.label | quote }}
      {{- if $v.gpuOperator.enabled }}
      initContainers:
      - name: await-toolkit
        {{- include "nvdp.image" . | nindent 8 }}
        command: [sh, -c, "until [ -f /validations/toolkit-ready ]; do sleep 2; done"]
        env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        securityContext:
          {{- include "nvdp.leastPrivilege" (dict "add" list) | nindent 10 }}
        volumeMounts:
        - {name: validations, mountPath: /validations, readOnly: true}
      {{- end }}
      containers:
      - name: nvdp
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, serve]
        env:
        {{- include "nvdp.env" (dict
          "CDI_FEATURE_FLAGS" $v.cdi.featureFlags
          "CONFIG_FILE" (and $needs.configMap "/config")
          "DEFAULT_CONFIG" $v.config.default
          "DEFAULT_GPU_NAME" $v.defaultGpuName
          "DEVICE_DISCOVERY_STRATEGY" $v.deviceDiscoveryStrategy
          "DEVICE_ID_STRATEGY" $v.deviceIDStrategy
          "DEVICE_LIST_STRATEGY" $v.deviceListStrategy
          "DEV_ROOT_CTR_PATH" (empty $mountsDev | ternary "" "/host")
          "FAIL_ON_INIT_ERROR" $v.failOnInitError
          "FALLBACK_STRATEGIES" (and $needs.configMap $v.config.fallbackStrategies)
          "GDRCOPY_ENABLED" $v.gdrcopyEnabled
          "GDS_ENABLED" $v.gdsEnabled
          "GFD_NO_TIMESTAMP" $v.gfd.noTimestamp
          "LABELS_FILE" (ternary "/features.d/nvdp" "" $v.gfd.enabled)
          "LOG_FORMAT" $v.logFormat
          "METRICS_ADDRESS" (printf ":%d" (int $v.metrics.port))
          "MIG_STRATEGY" $v.migStrategy
          "MOFED_ENABLED" $v.mofedEnabled
          "MPS_ROOT" $v.mps.root
          "NVIDIA_CDI_HOOK_PATH" $v.cdi.nvidiaHookPath
          "NVIDIA_DEV_ROOT" $v.nvidiaDevRoot
          "NVIDIA_DRIVER_CAPABILITIES" "compute,utility"
          "NVIDIA_DRIVER_ROOT" $v.nvidiaDriverRoot
          "NVIDIA_MIG_CONFIG_DEVICES" (ternary "all" "" $needs.partitioning)
          "NVIDIA_MIG_MONITOR_DEVICES" (ternary "all" "" $needs.mig)
          "NVIDIA_VISIBLE_DEVICES" "all"
          "PASS_DEVICE_SPECS" $v.compatWithCPUManager
        ) | trim | nindent 8 }}
        {{- if $needs.label }}
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        {{- end }}
        {{- with $v.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        ports:
        - {name: metrics, containerPort: {{ int $v.metrics.port }}}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          {{- toYaml ($v.resources | default (dict "requests" (dict "cpu" "10m" "memory" "96Mi"))) | nindent 10 }}
        securityContext:
          {{- if $v.securityContext }}
          {{- toYaml $v.securityContext | nindent 10 }}
          {{- else }}
          {{- include "nvdp.leastPrivilege" (dict "privileged" (or $needs.partitioning $v.compatWithCPUManager) "add" $capabilities) | nindent 10 }}
          {{- end }}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $needs.configMap }}
        - {name: config, mountPath: /config, readOnly: true}  # a subPath would never be updated
        {{- end }}
        {{- range $folders }}
        - name: {{ index . 0 }}
          mountPath: {{ index . 1 }}
          readOnly: {{ index . 4 }}
          {{- if eq (index . 0) "driver-root" }}
          mountPropagation: HostToContainer
          {{- end }}
        {{- end }}
      volumes:
      - {name: tmp, emptyDir: {}}
      {{- if $needs.configMap }}
      - {name: config, configMap: {name: {{ $needs.configMap | quote }}}}
      {{- end }}
      {{- if $v.gpuOperator.enabled }}
      - {name: validations, hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}}
      {{- end }}
      {{- range $folders }}
      - name: {{ index . 0 }}
        hostPath: {path: {{ index . 2 | quote }}, type: {{ index . 3 }}}
      {{- end }}
{{- end }}

{{- /* The daemon mounts a tmpfs of a bounded size on /mps/shm. Propagation carries it to the host, for the
clients, and from there to the daemon's own /dev/shm. */}}
{{- define "nvdp.mpsFolders" -}}
- {name: mps, host: {{ quote .Values.mps.root }}, pod: /mps, type: DirectoryOrCreate, writable: true, propagation: Bidirectional}
- {name: shm, host: {{ print .Values.mps.root "/shm" | quote }}, pod: /dev/shm, type: DirectoryOrCreate, writable: true, propagation: HostToContainer}
{{ include "nvdp.driverFolders" . }}
{{- end }}

{{- $v := .Values }}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- if and $v.devicePlugin.enabled $needs.mps }}
{{- $folders := include "nvdp.mpsFolders" . | fromYamlArray }}
{{- $env := dict
  "DRIVER_READY_FILE" (ternary "/validations/driver-ready" "" $needs.hostRoot)
  "LOG_FORMAT" $v.logFormat
  "MPS_SHM_SIZE" ($v.mps.shmSize | default "50%")
  "NVIDIA_DRIVER_CAPABILITIES" "compute,utility"
  "NVIDIA_VISIBLE_DEVICES" "all" }}
{{- $labels := dict "app.kubernetes.io/name" "nvdp-mps" "app.kubernetes.io/instance" .Release.Name -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nvdp.mpsName" . | quote }}
  namespace: {{ include "nvdp.namespace" . | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $labels | nindent 6 }}
  updateStrategy:
    type: OnDelete  # ending this pod ends every MPS client on its node
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
      {{- with include "nvdp.driverAnnotations" (dict "root" . "container" "mps") | fromJson }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "nvdp.placement" (dict "root" . "nodeLabels" (ternary (dict "nvidia.com/mps.capable" "true") dict $v.gfd.enabled)) | nindent 6 }}
      hostPID: {{ $v.mps.enableHostPID }}
      hostNetwork: {{ or $v.mps.enableHostNetwork $v.devicePlugin.enableHostNetwork false }}
      automountServiceAccountToken: false
      {{- $account := include "nvdp.onOpenShift" . | empty | ternary $v.serviceAccount (include "nvdp.serviceAccount" . | fromJson) }}
      {{- include "nvdp.runAs" (($account).name | default "default") | nindent 6 }}
      {{- if $v.gpuOperator.enabled }}
      {{- include "nvdp.awaitToolkit" . | nindent 6 }}
      {{- end }}
      containers:
      - name: mps
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, mps-daemon]
        env:
        {{- include "nvdp.env" (dict "own" $env "extra" $v.extraEnv) | nindent 8 }}
        resources:
          requests: {cpu: 10m, memory: 64Mi}
        securityContext:
          {{- include "nvdp.leastPrivilege" (dict "privileged" true) | nindent 10 }}
        volumeMounts:
        {{- include "nvdp.volumeMounts" (dict "root" . "folders" $folders) | nindent 8 }}
      volumes:
      {{- include "nvdp.volumes" (dict "root" . "folders" $folders) | nindent 6 }}
{{- end }}

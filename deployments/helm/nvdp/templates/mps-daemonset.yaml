{{- $v := .Values }}
{{- if and $v.devicePlugin.enabled (include "nvdp.needs" . | fromJson).mps }}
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
    spec:
      {{- include "nvdp.placement" (dict "root" . "nodeLabels" (ternary (dict "nvidia.com/mps.capable" "true") dict $v.gfd.enabled)) | nindent 6 }}
      hostPID: {{ $v.mps.enableHostPID }}
      hostNetwork: {{ or $v.mps.enableHostNetwork $v.devicePlugin.enableHostNetwork false }}
      automountServiceAccountToken: false
      containers:
      - name: mps
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, mps-daemon]
        env:
        {{- include "nvdp.env" (dict "LOG_FORMAT" $v.logFormat "NVIDIA_DRIVER_CAPABILITIES" "compute,utility" "NVIDIA_VISIBLE_DEVICES" "all") | trim | nindent 8 }}
        {{- with $v.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        resources:
          requests: {cpu: 10m, memory: 64Mi}
        securityContext:
          {{- include "nvdp.leastPrivilege" (dict "privileged" true) | nindent 10 }}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: mps, mountPath: /mps}
        - {name: shm, mountPath: /dev/shm}
        {{- if $v.nvidiaDriverRoot }}
        - {name: driver-root, mountPath: /driver-root, readOnly: true}
        {{- end }}
      volumes:
      - {name: tmp, emptyDir: {}}
      - {name: mps, hostPath: {path: {{ $v.mps.root | quote }}, type: DirectoryOrCreate}}
      - {name: shm, hostPath: {path: {{ clean (printf "%s/shm" $v.mps.root) | quote }}, type: DirectoryOrCreate}}
      {{- with $v.nvidiaDriverRoot }}
      - {name: driver-root, hostPath: {path: {{ quote . }}, type: Directory}}
      {{- end }}
{{- end }}

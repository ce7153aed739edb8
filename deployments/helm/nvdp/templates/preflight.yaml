{{- /* Checks every config with the release's own image before Helm changes anything. Hooks run before the
release's ConfigMap is written, so config.map is checked in a copy. */}}
{{- if (.Values.preflight).enabled }}
{{- $v := .Values }}
{{- $name := printf "%s-preflight" (include "nvdp.fullname" . | trunc 53 | trimSuffix "-") }}
{{- $configMap := or $v.config.name (and $v.config.map $name) }}
{{- $account := include "nvdp.serviceAccount" . | fromJson }}
{{- /* It needs no GPU, whatever extraEnv asks for the plugin. */}}
{{- $extraEnv := append ($v.extraEnv | default list) (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- if $v.config.map }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "nvdp.configData" . | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded  # a failed Job stays, with its log
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240  # within Helm's default timeout, if the image cannot be pulled
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nvdp-preflight
        app.kubernetes.io/instance: {{ quote .Release.Name }}
        sidecar.istio.io/inject: "false"  # a Job with a proxy beside it never ends
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- if not $account.create }}
      serviceAccountName: {{ quote $account.name }}
      {{- end }}
      hostNetwork: {{ $v.devicePlugin.enableHostNetwork | default false }}
      nodeSelector: {{ $v.preflight.nodeSelector | default dict | merge (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ $v.tolerations | default list | toJson }}
      imagePullSecrets: {{ $v.imagePullSecrets | default list | toJson }}
      containers:
      - name: preflight
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, plan, --check{{ if $configMap }}, --all-keys, --config-file, /config{{ end }}]
        env:
        {{- include "nvdp.env" (dict "own" (include "nvdp.settings" . | fromJson) "extra" $extraEnv) | nindent 8 }}
        resources:
          requests: {cpu: 10m, memory: 64Mi}
        securityContext:
          {{- if not (include "nvdp.onOpenShift" .) }}{{/* which picks the user itself, and refuses any other */}}
          runAsUser: 65534
          {{- end }}
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        {{- if $configMap }}
        volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
      volumes:
      # Optional, so that a ConfigMap that does not exist fails the check at once instead of stalling the pod.
      - {name: config, configMap: {name: {{ quote $configMap }}, optional: true}}
        {{- end }}
{{- end }}

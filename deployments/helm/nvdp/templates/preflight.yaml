{{- /* Checks every config with the release's own image before Helm changes anything. Hooks run before the
release's ConfigMap is written, so config.map is checked in a copy. */}}
{{- define "nvdp.preflightName" -}}
{{ include "nvdp.fullname" . | trunc 44 | trimSuffix "-" }}-preflight
{{- end }}

{{- define "nvdp.preflightSpec" -}}
{{- $v := .Values }}
{{- $configMap := or $v.config.name (and $v.config.map (include "nvdp.preflightName" .)) }}
{{- if and $v.config.name (not ($v.preflight).enabled) }}
  {{- /* By default a ConfigMap that is missing, or that this release is about to write, must not stop the release. */}}
  {{- $found := lookup "v1" "ConfigMap" (include "nvdp.namespace" .) $v.config.name }}
  {{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name | or (not $found) }}{{ $configMap = "" }}{{ end }}
{{- end }}
{{- $account := include "nvdp.serviceAccount" . | fromJson }}
{{- /* It needs no GPU, whatever extraEnv asks for the plugin. It has none of the plugin's volumes, and the release's
Secrets may not exist yet. */}}
{{- $extraEnv := list }}
{{- range $v.extraEnv | default list }}
  {{- if not (or (eq .name "CONFIG_FILE") (.valueFrom).secretKeyRef (.valueFrom).configMapKeyRef) }}{{ $extraEnv = append $extraEnv . }}{{ end }}
{{- end }}
{{- $extraEnv = append $extraEnv (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") -}}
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
    {{- if and (not $account.create) (lookup "v1" "ServiceAccount" (include "nvdp.namespace" .) $account.name | or ($v.preflight).enabled) }}
    serviceAccountName: {{ quote $account.name }}
    {{- end }}
    hostNetwork: {{ and $v.devicePlugin.enableHostNetwork (not (include "nvdp.onOpenShift" .)) | default false }}
    nodeSelector: {{ ($v.preflight).nodeSelector | default dict | merge (dict "kubernetes.io/os" "linux") | toJson }}
    tolerations: {{ $v.tolerations | default list | toJson }}
    imagePullSecrets: {{ include "nvdp.pullSecrets" . }}
    containers:
    - name: preflight
      {{- include "nvdp.image" . | nindent 6 }}
      command: [nvdp, plan, --check{{ if $configMap }}, --all-keys, --config-file, /config{{ end }}]
      env:
      {{- include "nvdp.env" (dict "own" (include "nvdp.settings" . | fromJson) "extra" $extraEnv) | nindent 6 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      securityContext:
        {{- include "nvdp.noPrivilege" . | nindent 8 }}
      {{- if $configMap }}
      volumeMounts:
      - {name: config, mountPath: /config, readOnly: true}
    volumes:
    # Optional, so that a ConfigMap that does not exist fails the check at once instead of stalling the pod.
    - {name: config, configMap: {name: {{ quote $configMap }}, optional: true}}
      {{- end }}
{{- end }}

{{- if (include "nvdp.switches" . | fromJson).preflight }}
{{- $name := include "nvdp.preflightName" . }}
{{- $spec := include "nvdp.preflightSpec" . }}
{{- if .Values.config.map }}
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
  {{- /* A Job cannot be changed, so under `kubectl apply` another check must be another Job. */}}
  {{- $hash := print $spec (include "nvdp.configData" .) | sha256sum | trunc 8 }}
  {{- include "nvdp.metadataOf" (dict "root" . "name" (print $name "-" $hash)) | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded  # a failed Job stays, with its log
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- $spec | nindent 2 }}
{{- end }}

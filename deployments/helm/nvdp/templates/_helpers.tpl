{{/* Names and selectors are the stock chart's, so that an upgrade from it is a rolling update of one
DaemonSet, and so is the way back. Two plugins on a node at once would fight. */}}
{{- define "nvdp.name" -}}
{{ .Values.nameOverride | default "nvidia-device-plugin" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "nvdp.fullname" -}}
{{- $name := include "nvdp.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "nvdp.mpsName" -}}
{{ include "nvdp.fullname" . | trunc 59 | trimSuffix "-" }}-mps
{{- end }}

{{- define "nvdp.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "nvdp.identity" -}}
app.kubernetes.io/name: {{ include "nvdp.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nvdp.selector" -}}
{{ if .Values.selectorLabelsOverride }}{{ toYaml .Values.selectorLabelsOverride }}{{ else }}{{ include "nvdp.identity" . }}{{ end }}
{{- end }}

{{- define "nvdp.metadata" -}}
name: {{ include "nvdp.fullname" . | quote }}
labels:
  {{- include "nvdp.identity" . | nindent 2 }}
{{- end }}

{{- define "nvdp.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the values and the configs need, as JSON. A config in another ConfigMap cannot be read here,
so it may need MIG, as the stock chart also assumes. */}}
{{- define "nvdp.needs" -}}
{{- $v := .Values }}
{{- $texts := "" }}
{{- range $v.config.map }}
  {{- $texts = printf "%s\n%s" $texts (kindIs "string" . | ternary (toString .) (toYaml .)) }}
{{- end }}
{{- $texts = regexReplaceAll "(?m)(^|\\s)#.*$" (lower $texts) "" }}
{{- $strategies := printf "%s %s" (toString $v.deviceListStrategy) $texts }}
{{- $external := not (empty $v.config.name) }}
{{- $found := dict "configMap" (or $v.config.name (and $v.config.map (printf "%s-configs" (include "nvdp.fullname" .))) "") }}
{{- $_ := set $found "label" (or $external (gt (len ($v.config.map | default dict)) 1) (and (not (empty $v.config.map)) (has "empty" $v.config.fallbackStrategies))) }}
{{- $_ := set $found "mig" (empty $v.migStrategy | ternary (or $external (regexMatch "migstrategy\\W*(single|mixed)" $texts)) (ne (toString $v.migStrategy) "none")) }}
{{- $_ := set $found "volumeMounts" (or $external (contains "volume-mounts" $strategies)) }}
{{- $_ := set $found "partitioning" (regexMatch "\\bpartitioning\\W*:" $texts) }}
{{- $_ := set $found "cdi" (regexMatch "cdi-(cri|annotations)" $strategies) }}
{{- /* Taking MPS out of a config must not stop daemons that still have clients. */}}
{{- $running := lookup "apps/v1" "DaemonSet" (include "nvdp.namespace" .) (include "nvdp.mpsName" .) }}
{{- $_ := set $found "mps" (or (regexMatch "\\bmps\\W*:" $texts) (and $external $v.gfd.enabled) (not (empty $running))) }}
{{- range $part := list "partitioning" "cdi" "mps" }}
  {{- $given := (get $v $part).enabled }}
  {{- if kindIs "bool" $given }}{{ $_ := set $found $part $given }}{{ end }}
{{- end }}
{{- $_ := set $found "driverRoot" (or $v.nvidiaDriverRoot (and $found.cdi "/") "") }}
{{- toJson $found }}
{{- end }}

{{/* The part of a pod's spec that both DaemonSets share. Takes the root and extra node labels. */}}
{{- define "nvdp.placement" -}}
{{- $v := .root.Values }}
{{- $selector := merge dict .nodeLabels ($v.nodeSelector | default dict) }}
{{- if $v.gpuOperator.enabled }}
  {{- /* The Operator changes this label to pause the plugin for a driver upgrade or a MIG change. */}}
  {{- $_ := set $selector "nvidia.com/gpu.deploy.device-plugin" "true" }}
{{- end }}
{{- $fields := dict "nodeSelector" $selector "securityContext" $v.podSecurityContext }}
{{- range $key := list "affinity" "tolerations" "priorityClassName" "runtimeClassName" "imagePullSecrets" }}
  {{- $_ := set $fields $key (get $v $key) }}
{{- end }}
{{- $given := dict "enableServiceLinks" false }}
{{- range $key, $value := $fields }}
  {{- if $value }}{{ $_ := set $given $key $value }}{{ end }}
{{- end }}
{{- toYaml $given }}
{{- end }}

{{/* Variables from a dict; those without a value are left out. */}}
{{- define "nvdp.env" -}}
{{- range $name, $value := . }}
{{- if or (kindIs "bool" $value) $value }}
- name: {{ $name }}
  value: {{ kindIs "slice" $value | ternary (join "," $value) (toString $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nvdp.leastPrivilege" -}}
runAsUser: 0  # the kubelet's folders are root's
readOnlyRootFilesystem: true
{{- if .privileged }}
privileged: true
{{- else }}
allowPrivilegeEscalation: {{ has "SYS_ADMIN" .add }}
capabilities:
  drop: [ALL]
  {{- with .add }}
  add: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

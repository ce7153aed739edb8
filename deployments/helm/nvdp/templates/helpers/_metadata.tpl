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

{{/* It also names a Service, so it has no dot and starts with a letter. */}}
{{- define "nvdp.controllerName" -}}
{{ regexReplaceAll "^[0-9]" (include "nvdp.fullname" .) "nvdp-${0}" | replace "." "-" | trunc 52 | trimSuffix "-" }}-controller
{{- end }}

{{/* The value `namespace` is that of the stock charts before 0.12. */}}
{{- define "nvdp.namespace" -}}
{{ coalesce .Values.namespaceOverride .Values.namespace .Release.Namespace }}
{{- end }}

{{- define "nvdp.identity" -}}
app.kubernetes.io/name: {{ include "nvdp.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nvdp.selector" -}}
{{ if .Values.selectorLabelsOverride }}{{ toYaml .Values.selectorLabelsOverride }}{{ else }}{{ include "nvdp.identity" . }}{{ end }}
{{- end }}

{{/* The name is not the daemon's, or the daemon's selector would match these pods. */}}
{{- define "nvdp.controllerLabels" -}}
app.kubernetes.io/name: nvdp-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: controller
{{- end }}

{{/* Takes the root and a name. */}}
{{- define "nvdp.metadataOf" -}}
name: {{ quote .name }}
labels:
  {{- include "nvdp.identity" .root | nindent 2 }}
{{- end }}

{{- define "nvdp.metadata" -}}
{{ include "nvdp.metadataOf" (dict "root" . "name" (include "nvdp.fullname" .)) }}
{{- end }}

{{/* As JSON: the pod's service account, and whether the chart creates it. */}}
{{- define "nvdp.serviceAccount" -}}
{{- $given := .Values.serviceAccount | default dict }}
{{- $needed := or (include "nvdp.needs" . | fromJson).api (not (empty $given.annotations)) (not (empty (include "nvdp.onOpenShift" .))) }}
{{- $create := kindIs "bool" $given.create | ternary $given.create (and $needed (empty $given.name)) }}
{{- $name := $given.name | default (ternary (include "nvdp.fullname" .) "default" $create) }}
{{- dict "name" $name "create" $create | toJson }}
{{- end }}

{{/* The ConfigMap's data. */}}
{{- define "nvdp.configData" -}}
{{- $data := dict }}
{{- range $key, $config := .Values.config.map }}
  {{- $_ := set $data $key (kindIs "string" $config | ternary $config (toYaml $config)) }}
{{- end }}
{{- toYaml $data }}
{{- end }}

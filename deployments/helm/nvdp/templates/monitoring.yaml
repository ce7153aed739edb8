{{- with .Values.metrics.podMonitor }}
{{- if .enabled }}
{{- if (include "nvdp.switches" $ | fromJson).controller }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "nvdp.controllerName" $ | quote }}
  namespace: {{ include "nvdp.namespace" $ | quote }}
  labels:
    {{- merge (include "nvdp.identity" $ | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nvdp.controllerLabels" $ | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    interval: {{ .interval | quote }}
    honorLabels: true
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "nvdp.fullname" $ | quote }}
  namespace: {{ include "nvdp.namespace" $ | quote }}
  labels:
    {{- merge (include "nvdp.identity" $ | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nvdp.selector" $ | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    interval: {{ .interval | quote }}
    honorLabels: true  # namespace, pod and container name a GPU's holder, not nvdp
    relabelings:
    - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}

{{- with .Values.metrics.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nvdp.fullname" $ | quote }}
  namespace: {{ include "nvdp.namespace" $ | quote }}
  labels:
    {{- merge (include "nvdp.identity" $ | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- $.Files.Get "monitoring/rules.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "nvdp.fullname" $) | quote }}
  namespace: {{ .namespace | default (include "nvdp.namespace" $) | quote }}
  labels:
    {{- merge (include "nvdp.identity" $ | fromYaml) (.labels | default (dict "grafana_dashboard" "1")) | toYaml | nindent 4 }}
data:
  nvdp.json: {{ $.Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}

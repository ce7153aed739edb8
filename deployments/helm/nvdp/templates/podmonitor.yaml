{{- with .Values.metrics.podMonitor }}
{{- if .enabled -}}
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

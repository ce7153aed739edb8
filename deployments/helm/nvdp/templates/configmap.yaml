{{- if .Values.config.map -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" (include "nvdp.needs" . | fromJson).configMap) | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
data:
  {{- include "nvdp.configData" . | nindent 2 }}
{{- end }}

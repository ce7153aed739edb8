{{- with .Values.config.map }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ (include "nvdp.needs" $ | fromJson).configMap | quote }}
  namespace: {{ include "nvdp.namespace" $ | quote }}
  labels:
    {{- include "nvdp.identity" $ | nindent 4 }}
data:
  {{- $data := dict }}
  {{- range $key, $config := . }}
    {{- $_ := set $data $key (kindIs "string" $config | ternary $config (toYaml $config)) }}
  {{- end }}
  {{- toYaml $data | nindent 2 }}
{{- end }}

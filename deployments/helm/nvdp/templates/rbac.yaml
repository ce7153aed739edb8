{{- if and .Values.devicePlugin.enabled (include "nvdp.needs" . | fromJson).label }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "nvdp.fullname" . | quote }}
subjects:
- kind: ServiceAccount
  name: {{ include "nvdp.fullname" . | quote }}
  namespace: {{ include "nvdp.namespace" . | quote }}
{{- end }}

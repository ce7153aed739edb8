{{- /* OpenShift admits a pod that runs as root with host folders only if its account may use this SCC. */}}
{{- if and .Values.devicePlugin.enabled (include "nvdp.onOpenShift" .) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
rules:
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "nvdp.fullname" . | quote }}
subjects:
- kind: ServiceAccount
  name: {{ (include "nvdp.serviceAccount" . | fromJson).name | quote }}
  namespace: {{ include "nvdp.namespace" . | quote }}
{{- end }}

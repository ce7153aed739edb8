{{- $needs := include "nvdp.needs" . | fromJson }}
{{- $account := include "nvdp.serviceAccount" . | fromJson }}
{{- if and .Values.devicePlugin.enabled $account.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $account.name) | nindent 2 }}
  namespace: {{ include "nvdp.namespace" . | quote }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if and .Values.devicePlugin.enabled $needs.api }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get{{ if or $needs.label $needs.fence }}, watch{{ end }}]}
{{- if or $needs.fence $needs.status }}
# RBAC cannot hold these to one node. The own-node policy does that for the writes.
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if $needs.status }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}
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
  name: {{ quote $account.name }}
  namespace: {{ include "nvdp.namespace" . | quote }}
{{- end }}

{{- $viewer := (.Values.viewerRole).enabled }}
{{- if kindIs "bool" $viewer | ternary $viewer $needs.status }}
---
# For people who run status --cluster, plan --cluster, explain, usage and quota. The chart binds it to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" (printf "%s-viewer" (include "nvdp.fullname" .))) | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes, pods, resourcequotas, namespaces, replicationcontrollers], verbs: [get, list]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [get, list]}
{{- end }}

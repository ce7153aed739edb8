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
- {apiGroups: [""], resources: [nodes], verbs: [get{{ if or $needs.label $needs.fence $needs.evict $needs.remote }}, watch{{ end }}]}
{{- /* RBAC cannot hold the rest to one node. The own-node and own-pods policies do that for the writes. */}}
{{- if or $needs.fence $needs.status $needs.remote }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- if or $needs.fence $needs.status $needs.evict $needs.deleteRejected }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if $needs.deleteRejected }}, delete{{ end }}]}
{{- end }}
{{- if $needs.evict }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- if or $needs.status $needs.evict }}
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
- {apiGroups: [""], resources: [events], verbs: [list]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [get, list]}
{{- end }}

{{- $on := include "nvdp.switches" . | fromJson }}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- $namespace := include "nvdp.namespace" . }}
{{- $name := include "nvdp.fullname" . }}
{{- $account := include "nvdp.serviceAccount" . | fromJson }}
{{- if and .Values.devicePlugin.enabled $account.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $account.name) | nindent 2 }}
  namespace: {{ quote $namespace }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if and .Values.devicePlugin.enabled $needs.api }}
---
{{ include "nvdp.roleBinding" (dict "root" . "kind" "ClusterRole" "name" $name "account" $account.name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get{{ if or $needs.label $on.fence $on.remote }}, watch{{ end }}]}
{{- /* RBAC cannot hold the rest to one node. The own-node policies do that for the writes. */}}
{{- if $on.writes }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- if or $on.fence $on.status }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if $on.status }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}
{{- end }}

{{- /* OpenShift admits a pod that runs as root with host folders only if its account may use this SCC. */}}
{{- if and .Values.devicePlugin.enabled (include "nvdp.onOpenShift" .) }}
---
{{ include "nvdp.roleBinding" (dict "root" . "kind" "Role" "name" $name "account" $account.name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
{{- end }}

{{- if $on.controller }}
{{- $controller := include "nvdp.controllerName" . }}
{{- $metadata := include "nvdp.metadataOf" (dict "root" . "name" $controller) }}
{{- $byName := printf "resourceNames: [%q], verbs: [get, list, watch, update, patch]" $controller }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
---
{{ include "nvdp.roleBinding" (dict "root" . "kind" "ClusterRole" "name" $controller "account" $controller) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
- apiGroups: [""]
  resources: [nodes, pods, namespaces, resourcequotas, limitranges, persistentvolumes, persistentvolumeclaims]
  verbs: [list, watch]
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
{{- if or $on.evict $on.evictOverShare }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- if $on.webhook }}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], {{ $byName }}}
{{- end }}
---
{{ include "nvdp.roleBinding" (dict "root" . "kind" "Role" "name" $controller "account" $controller) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
{{- /* RBAC cannot hold `create` to a name. */}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], {{ $byName }}}
{{- if $on.webhook }}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], {{ $byName }}}
- {apiGroups: [""], resources: [services], resourceNames: [{{ quote $controller }}], verbs: [get]}
{{- end }}
{{- if and (.Values.controller).hostNetwork (include "nvdp.onOpenShift" .) }}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [hostnetwork-v2], verbs: [use]}
{{- end }}
{{- end }}

{{- $viewer := (.Values.viewerRole).enabled }}
{{- if kindIs "bool" $viewer | ternary $viewer (or $on.status $on.controller) }}
{{- $metadata := include "nvdp.metadataOf" (dict "root" . "name" (print $name "-viewer")) }}
---
# For people who run status --cluster, plan --cluster, explain, usage and quota. The chart binds it to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
- {apiGroups: [""], resources: [nodes, pods, resourcequotas, namespaces, replicationcontrollers], verbs: [get, list]}
- {apiGroups: [""], resources: [events, limitranges, persistentvolumes, persistentvolumeclaims], verbs: [list]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [get, list]}
---
# What `nvdp top --cluster` needs besides. It reaches every pod of its namespace, so it is not in the ClusterRole.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
- {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
{{- end }}

{{- /* Takes the root, the role's kind and name, and an account of the release's namespace. */}}
{{- define "nvdp.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- include "nvdp.metadataOf" . | nindent 2 }}
  {{- if eq .kind "Role" }}
  namespace: {{ include "nvdp.namespace" .root | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ quote .name }}}
subjects:
- {kind: ServiceAccount, name: {{ quote .account }}, namespace: {{ include "nvdp.namespace" .root | quote }}}
{{- end }}

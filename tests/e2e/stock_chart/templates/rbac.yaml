{{- $name := printf "%s-%s" .Release.Name .Chart.Name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-service-account
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-role
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-role-binding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-role}
subjects:
- {kind: ServiceAccount, name: {{ $name }}-service-account, namespace: {{ .Release.Namespace }}}

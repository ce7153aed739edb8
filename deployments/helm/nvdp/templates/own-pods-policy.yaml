{{- /* The rights to evict and to delete pods cover every pod of the cluster. A pod's token names its node, so
these policies can hold nvdp to the GPU pods of that node. */}}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- if and .Values.devicePlugin.enabled (ne (toString (.Values.admission.ownNode).enabled) "false") }}
{{- $prefix := include "nvdp.fullname" . }}

{{- if $needs.evict }}
{{- $name := printf "%s-evict" $prefix }}
---
# An Eviction has only a pod's name, so the pods of its namespace are the parameters.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
  {{- include "nvdp.cel.fromNvdp" . | nindent 2 }}
  - {name: is-the-pod, expression: params.metadata.name == request.name}
  variables:
  - {name: pod, expression: dyn(params)}
  validations:
  {{- include "nvdp.cel.ownGpuPod" (dict "root" . "verb" "evict") | nindent 2 }}
  - message: nvdp may evict a pod only with its UID as a precondition
    reason: Forbidden
    expression: dyn(object).?deleteOptions.?preconditions.?uid.orValue('') == variables.pod.metadata.uid
---
# Parameters are looked up before matchConditions, so only a label keeps other people's evictions out of it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
  matchResources:
    objectSelector:
      matchLabels: {nvdp.local/eviction: "true"}
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
{{- $name = printf "%s-evict-label" $prefix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
  {{- include "nvdp.cel.fromNvdp" . | nindent 2 }}
  validations:
  - message: nvdp may evict only with the label nvdp.local/eviction, which brings the request under its policy
    reason: Forbidden
    expression: dyn(object).metadata.?labels[?'nvdp.local/eviction'].orValue('') == 'true'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}

{{- if $needs.deleteRejected }}
{{- $name := printf "%s-delete" $prefix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
  {{- include "nvdp.cel.fromNvdp" . | nindent 2 }}
  variables:
  - {name: pod, expression: dyn(oldObject)}
  validations:
  {{- include "nvdp.cel.ownGpuPod" (dict "root" . "verb" "delete") | nindent 2 }}
  - message: nvdp may delete only pods that the kubelet has rejected
    reason: Forbidden
    expression: variables.pod.status.phase == 'Failed' && variables.pod.status.?reason.orValue('').matches('^(UnexpectedAdmissionError|OutOf.+/.+)$')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}

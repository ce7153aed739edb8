{{/* Pieces of CEL for the admission policies and the webhook.

No policy has `variables`, because changing such a policy can crash an API server before 1.36. These templates
name the expressions instead, and `[EXPRESSION].all(name, ...)` gives a value a name inside one. */}}

{{- define "nvdp.cel.containers" -}}
(object.spec.containers + object.spec.?initContainers.orValue([]))
{{- end }}

{{/* The extended resources that the container `c` asks for. A count of 0 asks for nothing. */}}
{{- define "nvdp.cel.asked" -}}
c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0')
{{- end }}

{{/* As text, how many the container `c` asks for. Takes an expression for the name. */}}
{{- define "nvdp.cel.count" -}}
string(c.resources.limits[?{{ . }}].orValue('0'))
{{- end }}

{{/* A list, for each container that has any, of the names that it asks for and that pass a test of `name`. */}}
{{- define "nvdp.cel.askedWhere" -}}
{{ include "nvdp.cel.containers" . }}.map(c, {{ include "nvdp.cel.asked" . }}.filter(name, {{ . }})).filter(names, size(names) > 0)
{{- end }}

{{/* Keeps a policy away from pods that ask for no extended resource, so that it can never hold them up. */}}
{{- define "nvdp.matchNewDevicePods" -}}
matchConstraints:
  resourceRules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
matchConditions:
- name: asks-for-a-device
  expression: >-
    {{ include "nvdp.cel.containers" . }}.exists(c, c.?resources.?limits.orValue({}).exists(name, name.contains('/')))
{{- end }}

{{/* Whether nvdp may offer `name`, today or later. Takes the root, and a list of further names. */}}
{{- define "nvdp.cel.isOwnName" -}}
{{- $names := include "nvdp.names" .root | fromJson }}
{{- $known := concat $names.real (keys $names.aliases) (.further | default list) | uniq | sortAlpha }}
{{- $spelledOut := $known }}
{{- range $known }}{{ $spelledOut = append $spelledOut (print . ".shared") }}{{ end }}
{{- printf "(name.matches(%s) ? name in %s : name.startsWith('nvidia.com/') || name.matches(%s))"
  (include "nvdp.networkPattern" .root | toJson) (toJson $spelledOut) (include "nvdp.anyOf" $known | toJson) }}
{{- end }}

{{/* The base of `name`, or '' if that is no alias. A name that is spelled out outranks a pattern, and a pattern
with more fixed text outranks one with less.

Unless the user has asked for the alias policy, a placeholder stands only for NVIDIA's products. A name such as
gpu-shared may be a real one that the chart cannot see, and a default must not refuse its pods. */}}
{{- define "nvdp.cel.baseOf" -}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $bases := deepCopy $names.aliases }}
{{- range $names.real }}{{ $_ := set $bases . "" }}{{ end }}
{{- $spelledOut := dict }}
{{- $byRank := dict }}
{{- range $name, $base := $bases }}
  {{- if contains "{" $name }}
    {{- $pattern := printf "^%s$" (include "nvdp.pattern" $name) }}
    {{- if and $base (not ($.Values.admission.aliases).enabled) }}{{ $pattern = include "nvdp.knownProductsPattern" $name }}{{ end }}
    {{- $rank := printf "%03d %t %s" (regexReplaceAll `\{[^{}]*\}` $name "" | len) (empty $base) $name }}
    {{- $_ := set $byRank $rank (printf "name.matches(%s) ? %s : " (toJson $pattern) (toJson $base)) }}
  {{- else }}
    {{- $_ := set $spelledOut $name $base }}
  {{- end }}
{{- end }}
{{- $choice := `""` }}
{{- range $byRank }}{{ $choice = print . $choice }}{{ end }}
{{- printf `%s[?name].orValue(name.matches(%s) ? "" : %s)` (toJson $spelledOut) (include "nvdp.networkPattern" . | toJson) $choice }}
{{- end }}

{{/* Whether the quota in `params` counts the pod: every one of its scopes must match, as in Kubernetes. */}}
{{- define "nvdp.cel.quotaCountsPod" -}}
[{
  'Terminating': has(object.spec.activeDeadlineSeconds),
  'NotTerminating': !has(object.spec.activeDeadlineSeconds),
  'BestEffort': object.?status.?qosClass.orValue('') == 'BestEffort',
  'NotBestEffort': object.?status.?qosClass.orValue('') != 'BestEffort',
  'PriorityClass': object.spec.?priorityClassName.orValue('') != '',
  'CrossNamespacePodAffinity': ['podAffinity', 'podAntiAffinity'].exists(kind,
    [dyn(object.spec).?affinity[?kind].orValue({})].all(terms,
      (terms.?requiredDuringSchedulingIgnoredDuringExecution.orValue([]) +
        terms.?preferredDuringSchedulingIgnoredDuringExecution.orValue([]).map(weighted, weighted.podAffinityTerm)
      ).exists(term, has(term.namespaceSelector) || size(term.?namespaces.orValue([])) > 0)))
}].all(podHas,
  dyn(params).?spec.?scopes.orValue([]).all(scope, podHas[?scope].orValue(false)) &&
  dyn(params).?spec.?scopeSelector.?matchExpressions.orValue([]).all(term,
    term.operator in ['In', 'NotIn']
      ? (podHas[?term.scopeName].orValue(false) && object.spec.priorityClassName in term.values) == (term.operator == 'In')
      : podHas[?term.scopeName].orValue(false) == (term.operator == 'Exists')))
{{- end }}

{{/* The containers that a request adds to a pod. No update can change a container's variables or mounts. */}}
{{- define "nvdp.cel.addedContainers" -}}
(request.kind.kind != 'Pod' ? dyn([]) :
  oldObject == null ? dyn(dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])) :
  dyn(dyn(object).spec.?ephemeralContainers.orValue([]).filter(c,
    !dyn(oldObject).spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name))))
{{- end }}

{{/* Whether the container `c` sets NVIDIA_VISIBLE_DEVICES to something that may give it a GPU. */}}
{{- define "nvdp.cel.namesItsGpus" -}}
c.?env.orValue([]).exists(e, e.name == 'NVIDIA_VISIBLE_DEVICES' && !(e.?value.orValue('') in ['void', 'none']))
{{- end }}

{{/* Leaves out the namespaces whose pods may name their own devices, as nvdp's own pod does. */}}
{{- define "nvdp.outsideExemptNamespaces" -}}
namespaceSelector:
  matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: {{ append (.Values.admission.denyDeviceVariables.exemptNamespaces | default list) (include "nvdp.namespace" .) | uniq | toJson }}
{{- end }}

{{/* A policy's binding. Takes the root, the policy's name, and further fields of the binding as `spec`. */}}
{{- define "nvdp.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" . | nindent 2 }}
spec:
  {{- merge (dict "policyName" .name "validationActions" (list "Deny")) (.spec | default dict) | toYaml | nindent 2 }}
{{- end }}

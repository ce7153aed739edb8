{{- /* An alias is a token, and only its base delivers a GPU, so a container needs both in equal numbers. */}}
{{- with .Values.admission.aliases }}
{{- if .enabled }}
{{- $name := printf "%s-aliases" (include "nvdp.fullname" $) }}
{{- $addsBase := kindIs "bool" .addBase | ternary .addBase (not (empty (include "nvdp.mutatingApi" $))) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "nvdp.identity" $ | nindent 4 }}
    nvdp.local/aliases: "true"
    nvdp.local/adds-base: {{ quote $addsBase }}
  annotations:
    {{- include "nvdp.aliasAnnotation" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- include "nvdp.matchNewDevicePods" $ | nindent 2 }}
  variables:
  {{- include "nvdp.cel.aliasVariables" $ | nindent 2 }}
  {{- include "nvdp.cel.askedVariable" $ | nindent 2 }}
  - name: problems  # a list for each container
    expression: >-
      variables.asked.map(c, c.names
        .map(name, {'alias': string(name), 'base': {{ include "nvdp.cel.baseOf" "name" }}})
        .filter(pair, pair.base != '' && string(c.limits[pair.alias]) != string(c.limits[?pair.base].orValue('0')))
        .map(pair,
          'container "%s" asks for %s: %s and %s: %s. An alias and its base are the same GPUs, so write "%s: %s" and "%s: %s" under resources.limits'.format([
            c.container, pair.alias, c.limits[pair.alias], pair.base, c.limits[?pair.base].orValue('0'),
            pair.alias, c.limits[pair.alias], pair.base, c.limits[pair.alias]])))
      .filter(problems, size(problems) > 0)
  validations:
  - expression: size(variables.problems) == 0
    messageExpression: string(variables.problems[0][0])
    message: ask for an alias and its base in equal numbers under resources.limits
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]

{{- if $addsBase }}
{{- $mutatingApi := include "nvdp.mutatingApiToWrite" $ }}
---
apiVersion: {{ $mutatingApi }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded  # a webhook may add a container
  {{- include "nvdp.matchNewDevicePods" $ | nindent 2 }}
  variables:
  {{- include "nvdp.cel.aliasVariables" $ | nindent 2 }}
  {{- range $list := list "initContainers" "containers" }}
  - name: {{ $list }}  # for each, its aliases
    expression: >-
      object.spec.?{{ $list }}.orValue([]).map(c, c.?resources.?limits.orValue({})
        .filter(name, name.contains('/') && string(c.resources.limits[name]) != '0')
        .map(name, {'count': string(c.resources.limits[name]), 'base': {{ include "nvdp.cel.baseOf" "name" }}}))
  {{- end }}
  mutations:
  # Several aliases name the same GPUs, so the base gets the count of one; the policy above refuses the
  # pod if they differ. The API server defaults the requests from the limits afterwards.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        {{- range $base := values (include "nvdp.names" $ | fromJson).aliases | uniq | sortAlpha }}
        {{- range $list := list "initContainers" "containers" }}
        variables.{{ $list }}.transformList(i, aliases,
          aliases.exists(alias, alias.base == {{ toJson $base }}) && !({{ toJson $base }} in object.spec.{{ $list }}[i].resources.limits),
          JSONPatch{
            op: 'add',
            path: '/spec/{{ $list }}/' + string(i) + '/resources/limits/' + jsonpatch.escapeKey({{ toJson $base }}),
            value: aliases.filter(alias, alias.base == {{ toJson $base }})[0].count
          }) +
        {{- end }}
        {{- end }}
        []
---
apiVersion: {{ $mutatingApi }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
{{- end }}
{{- end }}
{{- end }}

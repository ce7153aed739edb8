{{- /* Kubernetes leaves a name that a quota does not list unlimited. In a namespace whose quota came from
`nvdp quota`, this policy refuses such a name instead. It runs after the policies that change a pod, so it
sees the base that an alias gained, and the alias that a namespace's default added. */}}
{{- if (.Values.admission.closedQuotas).enabled }}
{{- $name := printf "%s-closed-quotas" (include "nvdp.fullname" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "nvdp.identity" . | nindent 4 }}
    nvdp.local/aliases: "true"
    nvdp.local/closed-quotas: "true"
  annotations:
    {{- include "nvdp.aliasAnnotation" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  {{- include "nvdp.matchNewDevicePods" . | nindent 2 }}
  variables:
  {{- include "nvdp.cel.aliasVariables" . | nindent 2 }}
  {{- include "nvdp.cel.askedVariable" . | nindent 2 }}
  - name: hard
    expression: dyn(params).?spec.?hard.orValue({})
  - name: allowed
    expression: >-
      variables.hard.filter(key, key.startsWith('requests.') && key.contains('/') && string(variables.hard[key]) != '0')
        .map(key, string(key).substring(size('requests.')))
  - name: unlisted  # a list for each container that has any
    expression: >-
      variables.asked.map(c, c.names.filter(name, !('requests.' + name in variables.hard) &&
        {{- include "nvdp.cel.isOwnName" (dict "root" .) | nindent 8 }}
      )).filter(names, size(names) > 0)
  - name: pairs  # the bases that have a limit only for their aliases' sake
    expression: >-
      string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ')
        .map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})
  - name: alone  # a list for each container that asks for such a base without one of its aliases
    expression: >-
      variables.asked.map(c, c.names.filter(name,
        variables.pairs.exists(pair, pair.base == name) &&
        !variables.pairs.exists(pair, pair.base == name && string(c.limits[?pair.alias].orValue('0')) == string(c.limits[name]))
      )).filter(names, size(names) > 0)
  validations:
  - expression: size(variables.unlisted) == 0
    reason: Forbidden
    message: this namespace may ask only for the GPU names that its quota lists
    messageExpression: >-
      'the quota "%s" does not list %s, so this namespace may not ask for it. It allows: %s'.format([
        params.metadata.name, variables.unlisted[0][0], size(variables.allowed) > 0 ? variables.allowed.join(', ') : 'no GPU'])
  - expression: size(variables.alone) == 0
    reason: Forbidden
    message: this namespace's quota allows a GPU only together with one of its aliases
    messageExpression: >-
      'the quota "%s" allows %s only together with an alias. Under resources.limits, add the same number of: %s'.format([
        params.metadata.name, variables.alone[0][0],
        variables.pairs.map(pair, pair.base == variables.alone[0][0], pair.alias).join(' or ')])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
  paramRef:  # with no namespace, the pod's own
    selector:
      matchLabels: {nvdp.local/closed: "true"}
    parameterNotFoundAction: Allow
{{- end }}

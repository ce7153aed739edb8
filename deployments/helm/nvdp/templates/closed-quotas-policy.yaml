{{- /* Kubernetes leaves a name that a quota does not list unlimited. In a namespace whose quota came from
`nvdp quota`, this policy refuses such a name instead. It runs after the policies that change a pod, so it
sees the base that an alias gained, and the alias that the quota or a namespace's default added. */}}
{{- if (.Values.admission.closedQuotas).enabled }}
{{- $name := printf "%s-closed-quotas" (include "nvdp.fullname" .) }}
{{- $bindings := printf "%s-bindings" (include "nvdp.fullname" .) }}
{{- $assigns := not (empty (include "nvdp.assigns" .)) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "nvdp.identity" . | nindent 4 }}
    nvdp.local/aliases: "true"
    nvdp.local/closed-quotas: "true"
    nvdp.local/assigns: {{ quote $assigns }}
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
  {{- include "nvdp.cel.pairsVariable" . | nindent 2 }}
  - name: alone  # a list for each container that asks for the base of a pair without one of its aliases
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
  # Only the scheduler checks that a node has an alias. The kubelet admits a name that its node lacks.
  - expression: >-
      object.spec.?nodeName.orValue('') == '' ||
      !variables.asked.exists(c, c.names.exists(name,
        variables.pairs.exists(pair, pair.base == name) || {{ include "nvdp.cel.baseInQuota" "name" }} != ''))
    reason: Forbidden
    message: this namespace's quota is by model, so a GPU pod may not set nodeName
    messageExpression: >-
      'the quota "%s" is by model, and with nodeName nothing checks the model of the node. Write nodeSelector: {kubernetes.io/hostname: %s} instead'.format([
        params.metadata.name, object.spec.nodeName])
  {{- if $assigns }}
  - expression: >-
      size(variables.alone) == 0 || !dyn(params).metadata.?annotations[?'nvdp.local/assign'].hasValue() ||
      !has(object.spec.nodeSelector) && !object.spec.?affinity.?nodeAffinity.hasValue()
    reason: Forbidden
    message: this namespace's quota has no model that the pod's node selector or affinity allows
    messageExpression: >-
      'the quota "%s" has no model that the node selector or affinity of this pod allows. It has: %s. If one of them does fit, add it beside %s under resources.limits'.format([
        params.metadata.name, variables.pairs.map(pair, pair.base == variables.alone[0][0], pair.alias).join(', '), variables.alone[0][0]])
  {{- end }}
  - expression: size(variables.alone) == 0
    reason: Forbidden
    message: this namespace's quota allows a GPU only together with one of its aliases
    messageExpression: >-
      'the quota "%s" allows %s only together with an alias. Under resources.limits, add the same number of: %s'.format([
        params.metadata.name, variables.alone[0][0],
        variables.pairs.map(pair, pair.base == variables.alone[0][0], pair.alias).join(' or ')])
---
# Whoever may bind a pod chooses its node as nodeName does. A scheduler has that right across the cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $bindings) | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [bindings, pods/binding]}
  matchConditions:
  - name: quota-is-by-model
    expression: dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].hasValue()
  validations:
  - expression: authorizer.requestResource.namespace('').check('create').allowed()
    reason: Forbidden
    message: this namespace's quota is by model, so only a scheduler of the whole cluster may bind its pods
{{- range list $name $bindings }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" $ "name" .) | nindent 2 }}
spec:
  policyName: {{ quote . }}
  validationActions: [Deny]
  paramRef:  # with no namespace, the pod's own
    selector:
      matchLabels: {nvdp.local/closed: "true"}
    parameterNotFoundAction: Allow
{{- end }}
{{- end }}

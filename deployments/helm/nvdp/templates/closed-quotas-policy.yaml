{{- /* Kubernetes leaves a name that a quota does not list unlimited. In a namespace whose quota came from
`nvdp quota`, these policies refuse such a name instead, and the other ways past the quota. They run after the
controller's webhook, so they see the names that it has added, and they hold while it is down. */}}
{{- $on := include "nvdp.switches" . | fromJson }}
{{- if $on.closedQuotas }}
{{- $prefix := include "nvdp.fullname" . }}
{{- $hard := "dyn(params).?spec.?hard.orValue({})" }}
{{- $unlisted := include "nvdp.cel.askedWhere" (printf "!('requests.' + name in %s) && %s" $hard (include "nvdp.cel.isOwnName" (dict "root" .))) }}

{{- /* The bases that the quota admits only beside an alias, with each such alias. */}}
{{- $pairs := print "string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ')"
  ".map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})" }}
{{- $alone := include "nvdp.cel.askedWhere" (printf "pairs.exists(pair, pair.base == name) && !pairs.exists(pair, pair.base == name && %s == %s)"
  (include "nvdp.cel.count" "pair.alias") (include "nvdp.cel.count" "name")) }}
{{- $byModel := include "nvdp.cel.askedWhere" (printf "pairs.exists(pair, name in [pair.base, pair.alias]) || %s != ''" (include "nvdp.cel.baseOf" .)) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ print $prefix "-closed-quotas" | quote }}
  labels:
    {{- include "nvdp.identity" . | nindent 4 }}
    nvdp.local/aliases: "true"
    nvdp.local/closed-quotas: "true"
    nvdp.local/assigns: {{ quote $on.assign }}
  annotations:
    nvdp.local/aliases: {{ include "nvdp.namesDocument" . | quote }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  {{- include "nvdp.matchNewDevicePods" . | nindent 2 }}
  - name: quota-counts-the-pod
    expression: >-
      {{- include "nvdp.cel.quotaCountsPod" . | nindent 6 }}
  validations:
  - expression: >-
      size({{ $unlisted }}) == 0
    reason: Forbidden
    message: this namespace may ask only for the GPU names that its quota lists
    messageExpression: >-
      [{{ $hard }}].map(hard, hard.map(key, key.startsWith('requests.') && key.contains('/') && string(hard[key]) != '0',
        string(key).substring(size('requests.')))).map(allowed,
        'the quota "%s" does not list %s, so this namespace may not ask for it. It allows: %s'.format([
          params.metadata.name, {{ $unlisted }}[0][0], size(allowed) > 0 ? allowed.join(', ') : 'no GPU']))[0]
  # Only the scheduler checks that a node has an alias. The kubelet admits a name that its node lacks.
  - expression: >-
      object.spec.?nodeName.orValue('') == '' || [{{ $pairs }}].all(pairs,
        size({{ $byModel }}) == 0)
    reason: Forbidden
    message: this namespace's quota is by model, so a GPU pod may not set nodeName
    messageExpression: >-
      'the quota "%s" is by model, and with nodeName nothing checks the model of the node. Write nodeSelector: {kubernetes.io/hostname: %s} instead'.format([
        params.metadata.name, object.spec.nodeName])
  - expression: >-
      [{{ $pairs }}].all(pairs,
        size({{ $alone }}) == 0)
    reason: Forbidden
    message: this namespace's quota allows a GPU only together with one of its aliases
    messageExpression: >-
      [{{ $pairs }}].map(pairs, [{{ $alone }}[0][0]].map(base,
        'the quota "%s" allows %s only together with an alias. Under resources.limits, add the same number of: %s'.format([
          params.metadata.name, base, pairs.map(pair, pair.base == base, pair.alias).join(' or ')])))[0][0]
      {{- if $on.assign }} +
      (dyn(params).metadata.?annotations[?'nvdp.local/assign'].hasValue() ? ". nvdp's controller assigns one, and may not be answering" : '')
      {{- end }}
---
# Whoever may bind a pod chooses its node as nodeName does. A scheduler has that right across the cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" (print $prefix "-bindings")) | nindent 2 }}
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
---
# The variable gives a container GPUs that no quota counts. The controller drops it before this policy sees the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" (print $prefix "-visible-devices")) | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    {{- include "nvdp.outsideExemptNamespaces" . | nindent 4 }}
  validations:
  - expression: >-
      {{- include "nvdp.cel.addedContainers" . | nindent 6 }}.all(c,
        c.?securityContext.?privileged.orValue(false) || !{{ include "nvdp.cel.namesItsGpus" . }})
    reason: Forbidden
    message: this namespace's quota is closed, so a container may not set NVIDIA_VISIBLE_DEVICES; remove it, and ask for the resource under resources.limits
{{- /* With no namespace, the parameters are those of the pod's own. */}}
{{- $closed := dict "selector" (dict "matchLabels" (dict "nvdp.local/closed" "true")) "parameterNotFoundAction" "Allow" }}
{{- range list "-closed-quotas" "-bindings" "-visible-devices" }}
---
{{ include "nvdp.policyBinding" (dict "root" $ "name" (print $prefix .) "spec" (dict "paramRef" $closed)) }}
{{- end }}
{{- end }}

{{- /* The right to patch nodes/status covers every Node, with its labels and its CPU count, and the right to
write Events covers every object. A pod's token names its node, so these policies can hold the daemon to that
Node, to the fields that its switches need, and to Events about that Node and its pods. */}}
{{- $on := include "nvdp.switches" . | fromJson }}
{{- if $on.ownNode }}
{{- $prefix := include "nvdp.fullname" . }}
{{- $name := print $prefix "-own-node" }}
{{- $user := printf "system:serviceaccount:%s:%s" (include "nvdp.namespace" .) (include "nvdp.serviceAccount" . | fromJson).name }}
{{- $fromDaemon := dict "name" "from-nvdp" "expression" (printf "request.userInfo.username == %s" (toJson $user)) | toJson }}
{{- /* It is empty for a token that is bound to no pod. */}}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
{{- /* Comparing in both directions finds what was added, changed and removed. */}}
{{- $bothWays := "[{'one': dyn(object), 'other': dyn(oldObject)}, {'one': dyn(oldObject), 'other': dyn(object)}]" }}
{{- $statusFields := concat (ternary (list "allocatable" "capacity") list $on.fence) (ternary (list "conditions") list $on.status) }}

{{- /* A name outside nvidia.com outlives the upgrade that takes it out of the config, since the fence must still set it to 0. */}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $earlier := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy" "" $name
  | dig "metadata" "annotations" "nvdp.local/other-names" "" | splitList " " }}
{{- $otherNames := list }}
{{- range concat $earlier $names.real (keys $names.aliases) | compact | uniq | sortAlpha }}
  {{- if not (hasPrefix "nvidia.com/" .) }}{{ $otherNames = append $otherNames . }}{{ end }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
  annotations:
    nvdp.local/other-names: {{ join " " $otherNames | quote }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
  - {{ $fromDaemon }}
  validations:
  - message: nvdp may change only the Node that its pod runs on
    reason: Forbidden
    expression: object.metadata.name == {{ $ownNode }}
  - message: nvdp may change no label, and no annotation but nvdp.local/status, which needs status.enabled=true, and those of --on, which need remoteCommands.enabled=true
    reason: Forbidden
    expression: >-
      {{ $bothWays }}.all(pair,
        pair.one.metadata.all(field, field in ['annotations', 'managedFields', 'resourceVersion'] ||
          pair.one.metadata[?field] == pair.other.metadata[?field]) &&
        pair.one.metadata.?annotations.orValue({}).all(key,
          {{- if $on.status }}
          key == 'nvdp.local/status' ||
          {{- end }}
          {{- if $on.remote }}
          key.startsWith('nvdp.local/answer-') ||
          key.startsWith('nvdp.local/request-') && !(key in object.metadata.?annotations.orValue({})) ||
          {{- end }}
          pair.one.metadata.annotations[?key] == pair.other.metadata.?annotations[?key]))
  - message: nvdp may change only a Node's GPU counts, which needs fence.enabled=true, and its own conditions, which needs status.enabled=true
    reason: Forbidden
    expression: >-
      {{ $bothWays }}.all(pair,
        pair.one.status.all(field, field in {{ toJson $statusFields }} || pair.one.status[?field] == pair.other.status[?field]) &&
        pair.one.status.?conditions.orValue([]).all(condition, condition.type in ['GPUsHealthy', 'GPUConfigInForce'] ||
          condition in pair.other.status.?conditions.orValue([])))
  - message: nvdp may change only the counts of its own resource names; list a name outside nvidia.com in the chart value resourceNames
    reason: Forbidden
    expression: >-
      {{ $bothWays }}.all(pair, ['allocatable', 'capacity'].all(field,
        dyn(pair.one.status[?field].orValue({})).all(name,
          dyn(pair.one.status[field])[name] == dyn(pair.other.status[?field].orValue({}))[?name].orValue('') ||
          {{ include "nvdp.cel.isOwnName" (dict "root" . "further" $otherNames) }})))
---
{{ include "nvdp.policyBinding" (dict "root" . "name" $name) }}

{{- if $on.status }}
{{- $name = print $prefix "-own-events" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
  - {{ $fromDaemon }}
  validations:
  - message: nvdp may write only Events of its own, about its own Node, or about a pod with the label nvdp.local/about=pod
    reason: Forbidden
    expression: >-
      [{{ $ownNode }}].all(node, node != '' && [dyn(object), dyn(oldObject)].all(event, event == null ||
        event.?source.?host.orValue('') == node && event.source.?component.orValue('') == 'nvdp' &&
        event.?reportingInstance.orValue('') in ['', node] && event.?reportingComponent.orValue('') in ['', 'nvdp'] &&
        !has(event.related) && [event.involvedObject].all(target,
          target.kind == 'Node' && target.name == node && target.?uid.orValue(node) == node ||
          target.kind == 'Pod' && target.?namespace.orValue('') == request.namespace &&
            event.metadata.?labels[?'nvdp.local/about'].orValue('') == 'pod')))
---
{{ include "nvdp.policyBinding" (dict "root" . "name" $name) }}

{{- $name = print $prefix "-own-pod-events" }}
---
# An Event has only a pod's name, so the pods of its namespace are the parameters. They are looked up before
# matchConditions, so only the label keeps other people's Events out of this policy.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
    objectSelector:
      matchLabels: {nvdp.local/about: pod}
  matchConditions:
  - {{ $fromDaemon }}
  - name: is-the-pod
    expression: >-
      params.metadata.name == object.involvedObject.?name.orValue('') || dyn(params).metadata.uid == object.involvedObject.?uid.orValue('')
  validations:
  - message: nvdp may write Events only about the pods of the node that it runs on
    reason: Forbidden
    expression: params.spec.?nodeName.orValue('-') == {{ $ownNode }}
---
{{ include "nvdp.policyBinding" (dict "root" . "name" $name "spec" (dict "paramRef" (dict "selector" dict "parameterNotFoundAction" "Allow"))) }}
{{- end }}
{{- end }}

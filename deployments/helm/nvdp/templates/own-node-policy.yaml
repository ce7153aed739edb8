{{- /* The right to patch nodes/status covers every Node, with its labels and its CPU count. A pod's token
names its node, so this policy can hold nvdp to that Node, and to the fields that its switches need. */}}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- if and .Values.devicePlugin.enabled $needs.writes (ne (toString (.Values.admission.ownNode).enabled) "false") }}
{{- $name := printf "%s-own-node" (include "nvdp.fullname" .) }}
{{- $otherNames := include "nvdp.otherNames" . | splitList " " | compact -}}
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
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
  {{- include "nvdp.cel.fromNvdp" . | nindent 2 }}
  variables:
  - name: node
    expression: {{ include "nvdp.cel.ownNode" . }}
  - {name: new, expression: dyn(object)}
  - {name: old, expression: dyn(oldObject)}
  - {name: isEvent, expression: "request.resource.resource == 'events'"}
  - name: statusFields
    expression: {{ concat (ternary (list "allocatable" "capacity") list $needs.fence) (ternary (list "conditions") list $needs.status) | toJson | quote }}
  - name: annotationKeys
    expression: {{ ternary (list "nvdp.local/status") list $needs.status | toJson | quote }}
  - {name: takesRequests, expression: {{ toJson $needs.remote | quote }}}
  - name: conditionTypes
    expression: "['GPUsHealthy', 'GPUConfigInForce']"
  - name: bothWays  # comparing in both directions finds what was added, changed and removed
    expression: "[{'one': variables.new, 'other': variables.old}, {'one': variables.old, 'other': variables.new}]"
  validations:
  - message: nvdp may write only Events of its own, about its own Node or about a pod
    reason: Forbidden
    expression: >-
      !variables.isEvent || [variables.new, variables.old].all(event, event == null ||
        variables.node != '' && event.?source.?host.orValue('') == variables.node && event.source.?component.orValue('') == 'nvdp' &&
        (event.involvedObject.kind == 'Pod' || event.involvedObject.kind == 'Node' && event.involvedObject.name == variables.node))
  - message: nvdp may change only the Node that its pod runs on
    reason: Forbidden
    expression: variables.isEvent || variables.new.metadata.name == variables.node
  - message: nvdp may change no label, and no annotation but nvdp.local/status, which needs status.enabled=true, and those of --on, which need remoteCommands.enabled=true
    reason: Forbidden
    expression: >-
      variables.isEvent || variables.bothWays.all(pair,
        pair.one.metadata.all(field, field in ['annotations', 'managedFields', 'resourceVersion'] ||
          pair.one.metadata[?field] == pair.other.metadata[?field]) &&
        pair.one.metadata.?annotations.orValue({}).all(key, key in variables.annotationKeys ||
          variables.takesRequests && (key.startsWith('nvdp.local/answer-') ||
            key.startsWith('nvdp.local/request-') && !(key in variables.new.metadata.?annotations.orValue({}))) ||
          pair.one.metadata.annotations[?key] == pair.other.metadata.?annotations[?key]))
  - message: nvdp may change only a Node's GPU counts, which needs fence.enabled=true, and its own conditions, which needs status.enabled=true
    reason: Forbidden
    expression: >-
      variables.isEvent || variables.bothWays.all(pair,
        pair.one.status.all(field, field in variables.statusFields || pair.one.status[?field] == pair.other.status[?field]) &&
        pair.one.status.?conditions.orValue([]).all(condition, condition.type in variables.conditionTypes ||
          condition in pair.other.status.?conditions.orValue([])))
  - message: nvdp may change only the counts of its own resource names; list a name outside nvidia.com in the chart value resourceNames
    reason: Forbidden
    expression: >-
      variables.isEvent || variables.bothWays.all(pair, ['allocatable', 'capacity'].all(field,
        dyn(pair.one.status[?field].orValue({})).all(name,
          dyn(pair.one.status[field])[name] == dyn(pair.other.status[?field].orValue({}))[?name].orValue('') ||
          {{- include "nvdp.cel.isOwnName" (dict "root" . "further" $otherNames) | nindent 10 }})))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}

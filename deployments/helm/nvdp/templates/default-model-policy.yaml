{{- /* Gives a pod that asks for nvidia.com/gpu the name that its namespace's label holds. A real name
replaces nvidia.com/gpu, and an alias is added beside its base. */}}
{{- with .Values.admission.defaultModel }}
{{- if .enabled }}
{{- $api := include "nvdp.mutatingApiToWrite" $ }}
{{- $names := include "nvdp.names" $ | fromJson }}
{{- $lists := list "initContainers" "containers" -}}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadata" $ | nindent 2 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded  # a webhook may add a container
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-gpu
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/')))
  variables:
  {{- include "nvdp.cel.aliasVariables" $ | nindent 2 }}
  {{- include "nvdp.cel.askedVariable" $ | nindent 2 }}
  - name: label
    expression: namespaceObject.metadata.?labels[?'{{ .namespaceLabel }}'].orValue('')
  - name: model
    expression: "'nvidia.com/' + (variables.label == '' ? 'gpu' : variables.label)"
  - name: base  # '' unless the model is an alias
    expression: >-
      {{ include "nvdp.cel.baseOf" "variables.model" }}
  - name: device  # the real name that the pod ends up with
    expression: "variables.base == '' ? variables.model : variables.base"

  - name: choseByName
    expression: >-
      !variables.asked.exists(c, variables.model in c.names) &&
      variables.asked.exists(c, c.names.exists(name, !(name in ['nvidia.com/gpu', variables.device]) &&
        !name.matches({{ include "nvdp.networkPattern" $ | toJson }}) &&
        (name.matches('^nvidia[.]com/(gpu|mig)[-.]') ||
          name.matches({{ include "nvdp.anyOf" (concat $names.models (keys $names.aliases | sortAlpha)) | toJson }}))))
  {{- include "nvdp.cel.selectorVariables" $ | nindent 2 }}
  - name: nodeLabels  # a namespace's label says nothing of the nodes
    expression: "[{'name': '', 'key': '', 'value': ''}]"
  - name: choseByNode
    expression: >-
      variables.base != '' && object.spec.?nodeName.orValue('') != '' ||
      !{{ include "nvdp.cel.selectorsAllow" "variables.model" | indent 6 | trim }}
  - name: assigned  # perhaps an alias that only the quota knows
    expression: string(object.metadata.?annotations[?'nvdp.local/default-gpu'].orValue('')).startsWith('the quota ')
  - name: applies
    expression: variables.model != 'nvidia.com/gpu' && !variables.assigned && !variables.choseByName && !variables.choseByNode
  - name: renames
    expression: >-
      variables.applies && variables.device != 'nvidia.com/gpu' && variables.asked.exists(c, 'nvidia.com/gpu' in c.names)
  - name: addsAlias
    expression: >-
      variables.applies && variables.base != '' &&
      (variables.renames || variables.asked.exists(c, variables.base in c.names && !(variables.model in c.names)))
  - name: record  # a quota that assigns models reads this, to take back what the pod did not ask for
    expression: >-
      ((variables.renames ? ['replaced nvidia.com/gpu with ' + variables.device] : []) +
        (variables.addsAlias ? ['added ' + variables.model + ' beside ' + variables.base] : [])).join(', and ') +
      (variables.asked.exists(c, variables.model in c.names || variables.renames && variables.device in c.names)
        ? ', as the pod asks elsewhere' : '')

  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        !variables.renames && !variables.addsAlias ? [] :
        {{- include "nvdp.cel.recordChoice" "variables.record" | nindent 8 }}
  # One patch for all: between two, the API server would default the requests from half-renamed limits.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        {{- range $list := $lists }}
        {{- range $kind := list "limits" "requests" }}
        {{- $forEachAsking := printf "object.spec.?%s.orValue([]).transformList(i, c, variables.renames && c.?resources.?%s[?'nvidia.com/gpu'].hasValue()," $list $kind }}
        {{- $path := printf "'/spec/%s/' + string(i) + '/resources/%s/'" $list $kind }}
        {{ $forEachAsking }}
          JSONPatch{
            op: 'add',
            path: {{ $path }} + jsonpatch.escapeKey(variables.device),
            value: string(quantity(string(c.resources.{{ $kind }}['nvidia.com/gpu']))
              .add(quantity(string(c.resources.{{ $kind }}[?variables.device].orValue('0')))).asInteger())
          }) +
        {{ $forEachAsking }}
          JSONPatch{op: 'remove', path: {{ $path }} + 'nvidia.com~1gpu'}) +
        {{- end }}
        {{- end }}
        []
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        {{- range $list := $lists }}
        {{- range $kind := list "limits" "requests" }}
        object.spec.?{{ $list }}.orValue([]).transformList(i, c,
          variables.addsAlias && c.?resources.?{{ $kind }}[?variables.base].hasValue() &&
            string(c.resources.{{ $kind }}[?variables.model].orValue('0')) == '0',
          JSONPatch{
            op: 'add',
            path: '/spec/{{ $list }}/' + string(i) + '/resources/{{ $kind }}/' + jsonpatch.escapeKey(variables.model),
            value: string(c.resources.{{ $kind }}[variables.base])
          }) +
        {{- end }}
        {{- end }}
        []
  # ExtendedResourceToleration tolerates the requested name, and GPU nodes are tainted with the old one.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        object.spec.?tolerations.orValue([]).exists(t, t.?key.orValue('') == 'nvidia.com/gpu') ? [] :
        (has(object.spec.tolerations) ? [] : [JSONPatch{op: 'add', path: '/spec/tolerations', value: []}]) +
        [JSONPatch{op: 'add', path: '/spec/tolerations/-', value: {'key': 'nvidia.com/gpu', 'operator': 'Exists', 'effect': 'NoSchedule'}}]
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadata" $ | nindent 2 }}
spec:
  policyName: {{ include "nvdp.fullname" $ | quote }}
{{- end }}
{{- end }}

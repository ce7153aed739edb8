{{- /* Gives a pod that asks for nvidia.com/gpu the name that its namespace's label holds. A real name
replaces nvidia.com/gpu, and an alias is added beside its base. */}}
{{- with .Values.admission.defaultModel }}
{{- if .enabled }}
{{- $api := include "nvdp.mutatingApi" $ | default "admissionregistration.k8s.io/v1beta1" }}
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
  - name: modelLabels  # GPU Feature Discovery's, and those of GKE, EKS, AKS and Karpenter
    expression: "'^nvidia[.]com/.*[.](product|family|memory|compute[.](major|minor))$|(accelerator|gpu-name)$'"
  - name: ownModel  # for gpu-rtx4090 it finds NVIDIA-GeForce-RTX-4090, and for a10 it does not find A100
    expression: >-
      '(?i)(^|-)' + variables.model.replace('nvidia.com/gpu-', '').replace('nvidia.com/', '').replace('-', '').split('').join('-?') + '(-|$)'
  - name: choseByNode
    expression: >-
      variables.base != '' && object.spec.?nodeName.orValue('') != '' ||
      object.spec.?nodeSelector.orValue({}).exists(key,
        key.matches(variables.modelLabels) && !object.spec.nodeSelector[key].matches(variables.ownModel)) ||
      object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([]).exists(term,
        term.?matchExpressions.orValue([]).exists(rule, rule.key.matches(variables.modelLabels) && has(rule.values) &&
          rule.values.exists(value, value.matches(variables.ownModel)) == (rule.operator == 'NotIn')))
  - name: applies
    expression: variables.model != 'nvidia.com/gpu' && !variables.choseByName && !variables.choseByNode
  - name: renames
    expression: >-
      variables.applies && variables.device != 'nvidia.com/gpu' && variables.asked.exists(c, 'nvidia.com/gpu' in c.names)
  - name: addsAlias
    expression: >-
      variables.applies && variables.base != '' &&
      (variables.renames || variables.asked.exists(c, variables.base in c.names && !(variables.model in c.names)))

  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        !variables.renames && !variables.addsAlias ? [] :
        (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]) +
        [JSONPatch{
          op: 'add',
          path: '/metadata/annotations/nvdp.local~1default-gpu',
          value: ((variables.renames ? ['replaced nvidia.com/gpu with ' + variables.device] : []) +
            (variables.addsAlias ? ['added ' + variables.model + ' beside ' + variables.base] : [])).join(', and ')
        }]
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

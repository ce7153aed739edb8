{{- with .Values.admission.defaultModel }}
{{- if .enabled }}
{{- $stable := $.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
{{- $api := ternary "admissionregistration.k8s.io/v1" "admissionregistration.k8s.io/v1beta1" $stable -}}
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
  - name: model
    expression: "'nvidia.com/' + namespaceObject.metadata.?labels[?'{{ .namespaceLabel }}'].orValue('gpu')"
  - name: renames
    expression: "!(variables.model in ['nvidia.com/gpu', 'nvidia.com/'])"
  mutations:
  # One patch for all: between two, the API server would default the requests from half-renamed limits.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        {{- range $list := list "initContainers" "containers" }}
        {{- range $kind := list "limits" "requests" }}
        {{- $each := printf "object.spec.?%s.orValue([]).transformList(i, c, variables.renames && c.?resources.?%s[?'nvidia.com/gpu'].hasValue()," $list $kind }}
        {{- $path := printf "'/spec/%s/' + string(i) + '/resources/%s/'" $list $kind }}
        {{ $each }}
          JSONPatch{
            op: 'add',
            path: {{ $path }} + jsonpatch.escapeKey(variables.model),
            value: string(quantity(string(c.resources.{{ $kind }}['nvidia.com/gpu']))
              .add(quantity(string(c.resources.{{ $kind }}[?variables.model].orValue('0')))).asInteger())
          }) +
        {{ $each }}
          JSONPatch{op: 'remove', path: {{ $path }} + 'nvidia.com~1gpu'}) +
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

{{- /* Gives a pod that asks for a base alone one of the aliases in its quota's annotation nvdp.local/assign.
The API server runs its policies in no fixed order, so this one first takes back what a namespace's default
model has done, and that policy leaves alone a pod that has an alias. */}}
{{- if include "nvdp.assigns" . }}
{{- $name := printf "%s-assign" (include "nvdp.fullname" .) }}
{{- $api := include "nvdp.mutatingApiToWrite" . }}
{{- $lists := list "initContainers" "containers" }}
{{- $count := "quantity(string(c.?resources.?limits[?entry.base].orValue('0'))).asApproximateFloat()" -}}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded  # a webhook may add a container
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  {{- include "nvdp.matchNewDevicePods" . | nindent 2 }}
  - name: quota-assigns
    expression: dyn(params).metadata.?annotations[?'nvdp.local/assign'].hasValue()
  - name: goes-through-the-scheduler  # the closed quota refuses any other
    expression: object.spec.?nodeName.orValue('') == ''
  variables:
  {{- include "nvdp.cel.aliasVariables" . | nindent 2 }}
  {{- include "nvdp.cel.askedVariable" . | nindent 2 }}
  {{- include "nvdp.cel.pairsVariable" . | nindent 2 }}
  {{- include "nvdp.cel.selectorVariables" . | nindent 2 }}
  - name: nodeLabels
    expression: >-
      string(dyn(params).metadata.?annotations[?'nvdp.local/node-labels'].orValue('')).split(' ').map(word, word.split('='))
        .map(parts, size(parts) == 3, {'name': parts[0], 'key': parts[1], 'value': parts[2]})
  - name: order
    expression: >-
      string(dyn(params).metadata.annotations['nvdp.local/assign']).split(' ')
        .map(name, name.contains('/'), {'alias': name, 'base': {{ include "nvdp.cel.baseInQuota" "name" }}})
  - name: bases
    expression: variables.order.map(entry, entry.base != '', entry.base)

  - name: defaulted  # the words of the default model's record, unless the pod had named that model itself
    expression: >-
      string(object.metadata.?annotations[?'nvdp.local/default-gpu'].orValue(''))
        .find('^(replaced [^ ]+ with [^ ]+/[^ ]+|(replaced [^ ]+ with [^ ]+, and )?added [^ ]+/[^ ]+ beside [^ ]+/[^ ]+)$').split(' ')
  - name: defaultDevice
    expression: variables.defaulted[size(variables.defaulted) - 1]
  - name: restoresName
    expression: variables.defaulted[0] == 'replaced' && 'nvidia.com/gpu' in variables.bases
  - name: takenBack  # the names to remove
    expression: >-
      (variables.restoresName ? [variables.defaultDevice] : []) +
      ('added' in variables.defaulted && (variables.restoresName || variables.defaultDevice in variables.bases)
        ? [variables.defaulted[size(variables.defaulted) - 3]] : [])

  # Joining and splitting text is the one way that this CEL has to flatten a list.
  - name: named  # the aliases that the pod asks for itself
    expression: >-
      variables.asked.map(c, c.names.map(name, string(name)).join(' ')).join(' ').split(' ')
        .map(name, name != '', {'alias': name, 'base': {{ include "nvdp.cel.baseInQuota" "name" }}})
  - name: allowed
    expression: >-
      variables.order.filter(entry,
        {{- include "nvdp.cel.selectorsAllow" "entry.alias" | nindent 8 }})
  - name: first
    expression: object.spec.?initContainers.orValue([])
  - name: withRoom  # as a quota counts: an init container runs beside the sidecars that came before it
    expression: >-
      variables.allowed.filter(entry,
        ([(object.spec.containers + variables.first.filter(c, c.?restartPolicy.orValue('') == 'Always')).map(c, {{ $count }}).sum()] +
          variables.first.transformList(i, _,
            variables.first.transformList(j, c, j == i || j < i && c.?restartPolicy.orValue('') == 'Always', {{ $count }}).sum())
        ).max() +
        quantity(string(dyn(params).?status.?used[?('requests.' + entry.alias)].orValue('0'))).asApproximateFloat() <=
        quantity(string(dyn(params).?spec.?hard[?('requests.' + entry.alias)].orValue('0'))).asApproximateFloat())
  - name: choices  # the first for each base counts; with no room, the quota itself then refuses the pod
    expression: variables.named + variables.withRoom + variables.allowed
  - name: additions  # one for each base that a container asks for alone
    expression: >-
      (
      {{- range $list := $lists }}
      object.spec.?{{ $list }}.orValue([]).transformList(i, c, c.?resources.?limits.orValue({})
        .filter(base, base in variables.bases && string(c.resources.limits[base]) != '0' &&
          variables.choices.exists(entry, entry.base == base) &&
          !variables.named.exists(entry, entry.base == base && string(c.resources.limits[?entry.alias].orValue('0')) != '0'))
        .map(base, '/spec/{{ $list }}/' + string(i) + '=' + base + '=' + string(c.resources.limits[base])).join(' ')) +
      {{- end }}
      ['']).join(' ').split(' ').map(word, word != '', word.split('=')).map(parts, {
        'container': string(parts[0]), 'base': string(parts[1]), 'count': string(parts[2]),
        'alias': string(variables.choices.filter(entry, entry.base == parts[1])[0].alias)
      })

  # The variables are worked out anew for each mutation.
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        size(variables.takenBack) == 0 ? [] :
        {{- range $list := $lists }}
        {{- range $kind := list "limits" "requests" }}
        {{- $path := printf "'/spec/%s/' + string(i) + '/resources/%s/'" $list $kind }}
        object.spec.?{{ $list }}.orValue([]).transformList(i, c,
          variables.restoresName && c.?resources.?{{ $kind }}[?variables.defaultDevice].hasValue(),
          JSONPatch{op: 'add', path: {{ $path }} + 'nvidia.com~1gpu', value: string(c.resources.{{ $kind }}[variables.defaultDevice])}) +
        {{- range $n := until 2 }}
        object.spec.?{{ $list }}.orValue([]).transformList(i, c,
          size(variables.takenBack) > {{ $n }} && c.?resources.?{{ $kind }}[?variables.takenBack[{{ $n }}]].hasValue(),
          JSONPatch{op: 'remove', path: {{ $path }} + jsonpatch.escapeKey(variables.takenBack[{{ $n }}])}) +
        {{- end }}
        {{- end }}
        {{- end }}
        [JSONPatch{op: 'remove', path: '/metadata/annotations/nvdp.local~1default-gpu'}]
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        size(variables.additions) == 0 ? [] :
        {{- range $kind := list "limits" "requests" }}
        variables.additions.map(one,
          JSONPatch{op: 'add', path: one.container + '/resources/{{ $kind }}/' + jsonpatch.escapeKey(one.alias), value: one.count}) +
        {{- end }}
        {{- $choices := "variables.additions.transformList(i, one, !variables.additions.exists(j, other, j < i && other.base == one.base), one.alias + ' beside ' + one.base)" }}
        {{- include "nvdp.cel.recordChoice" (printf "'the quota ' + string(dyn(params).metadata.name) + ' added ' + %s.join(', and ')" $choices) | nindent 8 }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadataOf" (dict "root" . "name" $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  paramRef:  # with no namespace, the pod's own
    selector:
      matchLabels: {nvdp.local/closed: "true"}
    parameterNotFoundAction: Allow
{{- end }}

{{/* Which model a pod has chosen, for the policies that give it one. nvdp/fleet/choice/admission.py foresees the
same for the commands, and a test holds the two together. */}}

{{/* The policy variables that `nvdp.cel.selectorsAllow` reads, apart from `nodeLabels`. */}}
{{- define "nvdp.cel.selectorVariables" -}}
- name: modelLabels  # GPU Feature Discovery's, and those of GKE, EKS, AKS and Karpenter
  expression: "'^nvidia[.]com/.*[.](product|family|memory|compute[.](major|minor))$|(accelerator|gpu-name)$'"
- name: selectorRules
  expression: >-
    object.spec.?nodeSelector.orValue({}).map(key,
      {'key': dyn(key), 'operator': dyn('In'), 'values': dyn([object.spec.nodeSelector[key]])})
- name: affinityTerms
  expression: >-
    object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([]).map(term,
      term.?matchExpressions.orValue([]).map(rule,
        {'key': dyn(rule.key), 'operator': dyn(rule.operator), 'values': dyn(rule.?values.orValue([]))}))
- name: terms  # a node must meet every rule of one
  expression: >-
    size(variables.affinityTerms) == 0 ? [variables.selectorRules] : variables.affinityTerms.map(term, variables.selectorRules + term)
{{- end }}

{{/* CEL for whether the pod's node selector and required affinity allow the model whose name the given
expression holds. A policy cannot read Nodes, so it goes by `variables.nodeLabels`, a list of the labels that
each model's nodes are known to have, and then by the name: for gpu-rtx4090 it finds NVIDIA-GeForce-RTX-4090,
for a10 it does not find A100, and for gpu-rtx3090 not the RTX-3090-Ti. A label that is no model's rules a
model out only if it is known to pick other nodes alone. */}}
{{- define "nvdp.cel.selectorsAllow" -}}
['(?i)(^|-)' + {{ . }}.split('/')[1].replace('.shared', '').split('-').filter(word, !(word in ['gpu', 'shared'])).join('').split('').join('-?')].all(own,
  variables.terms.exists(term, term.all(rule,
    [variables.nodeLabels.filter(label, label.key == rule.key)].all(known,
      [known.filter(label,
        rule.operator in ['In', 'NotIn'] ? (label.value in rule.values) == (rule.operator == 'In') :
        rule.operator in ['Exists', 'DoesNotExist'] ? (label.value != '-') == (rule.operator == 'Exists') :
        size(rule.values) == 1 && [label.value, string(rule.values[0])].all(number, number.matches('^[0-9]{1,18}$')) &&
          (rule.operator == 'Gt' ? int(label.value) > int(rule.values[0]) : int(label.value) < int(rule.values[0]))
      )].all(fitting,
        fitting.exists(label, label.name == {{ . }}) || (
          !rule.key.matches(variables.modelLabels) ? size(fitting) == 0 || !known.exists(label, label.name == {{ . }}) :
          rule.operator in ['Exists', 'DoesNotExist'] ? true :
          rule.values.exists(value, value.matches(own + '(-|$)') && !value.matches(own + '-(ti|super|ada)(-|$)')) ? rule.operator == 'In' :
          rule.operator == 'NotIn' && !known.exists(label, label.name == {{ . }})))))))
{{- end }}

{{/* The policy variable `pairs`: the bases that the quota admits only beside an alias, with each such alias. */}}
{{- define "nvdp.cel.pairsVariable" -}}
- name: pairs
  expression: >-
    string(dyn(params).metadata.?annotations[?'nvdp.local/only-with-alias'].orValue('')).split(' ')
      .map(word, word.contains('='), {'base': word.split('=')[0], 'alias': word.split('=')[1]})
{{- end }}

{{/* As `nvdp.cel.baseOf`, but the quota may know an alias that the chart does not. */}}
{{- define "nvdp.cel.baseInQuota" -}}
(variables.pairs.map(pair, pair.alias == {{ . }}, pair.base) + [string({{ include "nvdp.cel.baseOf" . }})])[0]
{{- end }}

{{/* CEL for the patches that record on the pod what it was given. Takes an expression for the text. */}}
{{- define "nvdp.cel.recordChoice" -}}
(has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]) +
[JSONPatch{op: 'add', path: '/metadata/annotations/nvdp.local~1default-gpu', value: {{ . }}}]
{{- end }}

{{/* "true" if closed quotas assign models. addBase is how `helm template` is told that the API server can. */}}
{{- define "nvdp.assigns" -}}
{{- $closed := .Values.admission.closedQuotas | default dict }}
{{- $can := or (not (empty (include "nvdp.mutatingApi" .))) (eq (toString (.Values.admission.aliases).addBase) "true") }}
{{- if and $closed.enabled (kindIs "bool" $closed.assign | ternary $closed.assign $can) }}true{{ end }}
{{- end }}

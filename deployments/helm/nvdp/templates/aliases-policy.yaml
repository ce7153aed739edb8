{{- /* An alias is a token, and only its base delivers a GPU, so a container needs both in equal numbers. The
controller adds a missing base before this policy sees the pod. */}}
{{- $on := include "nvdp.switches" . | fromJson }}
{{- if $on.aliasPolicy }}
{{- $name := printf "%s-aliases" (include "nvdp.fullname" .) }}
{{- $base := include "nvdp.cel.baseOf" . }}
{{- $aliasCount := include "nvdp.cel.count" "name" }}
{{- $baseCount := include "nvdp.cel.count" "base" }}
{{- $isUnequal := printf "[%s].all(base, base != '' && %s != %s)" $base $aliasCount $baseCount -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "nvdp.identity" . | nindent 4 }}
    nvdp.local/aliases: "true"
    nvdp.local/adds-base: {{ quote $on.addBase }}
  annotations:
    nvdp.local/aliases: {{ include "nvdp.namesDocument" . | quote }}
spec:
  failurePolicy: Fail
  {{- include "nvdp.matchNewDevicePods" . | nindent 2 }}
  validations:
  - expression: >-
      size({{ include "nvdp.cel.askedWhere" $isUnequal }}) == 0
    message: ask for an alias and its base in equal numbers under resources.limits
    messageExpression: >-
      {{ include "nvdp.cel.containers" . }}.map(c, {{ include "nvdp.cel.asked" . }}.map(name,
        [{{ $base }}].map(base, base != '' && {{ $aliasCount }} != {{ $baseCount }},
          'container "%s" asks for %s: %s and %s: %s. An alias and its base are the same GPUs, so write "%s: %s" and "%s: %s" under resources.limits'.format([
            c.name, name, {{ $aliasCount }}, base, {{ $baseCount }}, name, {{ $aliasCount }}, base, {{ $aliasCount }}])
          {{- if $on.addBase }} +
          (base in c.resources.limits ? '' : ". nvdp's controller adds a missing base, and may not be answering")
          {{- end }}).join('')
      ).filter(problem, problem != '')).filter(problems, size(problems) > 0)[0][0]
---
{{ include "nvdp.policyBinding" (dict "root" . "name" $name) }}
{{- end }}

{{/* What the policies that hold nvdp to its own node have in common. */}}

{{- define "nvdp.cel.fromNvdp" -}}
{{- $user := printf "system:serviceaccount:%s:%s" (include "nvdp.namespace" .) (include "nvdp.serviceAccount" . | fromJson).name -}}
- name: from-nvdp
  expression: {{ printf "request.userInfo.username == %s" (toJson $user) | quote }}
{{- end }}

{{/* The node of the token's pod. It is empty for a token that is bound to none. */}}
{{- define "nvdp.cel.ownNode" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

{{/* nvdp's names outside nvidia.com, with spaces between. A name outlives the upgrade that takes it out of the
config, since the fence must still set it to 0 and pods may still hold it. */}}
{{- define "nvdp.otherNames" -}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $earlier := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy" "" (printf "%s-own-node" (include "nvdp.fullname" .))
  | dig "metadata" "annotations" "nvdp.local/other-names" "" | splitList " " }}
{{- $others := list }}
{{- range concat $earlier $names.real (keys $names.aliases) | compact | uniq | sortAlpha }}
  {{- if not (hasPrefix "nvidia.com/" .) }}{{ $others = append $others . }}{{ end }}
{{- end }}
{{- join " " $others }}
{{- end }}

{{/* Validations of `variables.pod`. Takes the root and a verb. */}}
{{- define "nvdp.cel.ownGpuPod" -}}
- message: nvdp may {{ .verb }} only pods of the node that it runs on
  reason: Forbidden
  expression: variables.pod.spec.?nodeName.orValue('-') == {{ include "nvdp.cel.ownNode" . }}
- message: nvdp may {{ .verb }} only pods with a GPU; list a name outside nvidia.com in the chart value resourceNames
  reason: Forbidden
  expression: >-
    [variables.pod.spec.containers, variables.pod.spec.?initContainers.orValue([])].exists(containers,
      containers.exists(container, container.?resources.?limits.orValue({}).exists(name,
        {{- include "nvdp.cel.isOwnName" (dict "root" .root "further" (include "nvdp.otherNames" .root | splitList " " | compact)) | nindent 8 }})))
{{- end }}

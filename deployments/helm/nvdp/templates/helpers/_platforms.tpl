{{/* What the pods need on OpenShift, and beside the GPU Operator. */}}

{{/* Empty on any other cluster. */}}
{{- define "nvdp.onOpenShift" -}}
{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{/* In its NRI mode the Operator deletes its RuntimeClass, and a pod that names one that is gone is refused.
`helm template` cannot see the ClusterPolicy, so there the user sets runtimeClassName to null. */}}
{{- define "nvdp.runtimeClass" -}}
{{- $name := .Values.runtimeClassName | default "" }}
{{- if and .Values.gpuOperator.enabled (.Capabilities.APIVersions.Has "nvidia.com/v1/ClusterPolicy") }}
  {{- range (lookup "nvidia.com/v1" "ClusterPolicy" "" "").items }}
    {{- if dig "spec" "cdi" "nriPluginEnabled" false . }}{{ $name = "" }}{{ end }}
  {{- end }}
{{- end }}
{{- $name }}
{{- end }}

{{/* As JSON: the annotation by which the Operator's NRI plugin gives a container the driver, in place of the
RuntimeClass. Takes the root and the container's name. */}}
{{- define "nvdp.driverAnnotations" -}}
{{- $annotations := dict }}
{{- if and .root.Values.gpuOperator.enabled (not (include "nvdp.runtimeClass" .root)) }}
  {{- $_ := set $annotations (print "nvidia.cdi.k8s.io/container." .container) "management.nvidia.com/gpu=all" }}
{{- end }}
{{- toJson $annotations }}
{{- end }}

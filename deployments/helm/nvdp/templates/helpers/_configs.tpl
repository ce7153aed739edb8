{{/* What the chart reads from config.map: the privileges and the resource names that it implies. */}}

{{/* Every config as JSON: by key, a dict from each lower-case path to the values at that path, such as
"resources.gpus.name": ["a100", "t4"]. Letter case, and one item in place of a list, then make no
difference here, as they make none to nvdp. */}}
{{- define "nvdp.configs" -}}
{{- $configs := dict }}
{{- range $key, $config := .Values.config.map }}
  {{- $text := kindIs "string" $config | ternary $config (toYaml $config) }}
  {{- if contains "\x00" $text }}
    {{- fail (printf "config.map.%s is not UTF-8 text: save the file as UTF-8" $key) }}
  {{- end }}
  {{- /* nvdp takes no-break spaces, JSON indented with tabs, and empty documents. */}}
  {{- $text = trimPrefix "\ufeff" $text | replace "\u00a0" " " }}
  {{- if hasPrefix "{" (trim $text) }}{{ $text = replace "\t" " " $text }}{{ end }}
  {{- $parsed := regexReplaceAll `(?m)^(---|\.\.\.|%YAML .*)[ \r]*$` $text "" | fromYaml }}
  {{- with $parsed.Error }}
    {{- fail (printf "config.map.%s is not a config (%s): `nvdp plan --config-file` shows what to change" $key .) }}
  {{- end }}
  {{- $paths := dict }}
  {{- include "nvdp.collectPaths" (dict "into" $paths "path" "" "value" $parsed) }}
  {{- $_ := set $configs $key $paths }}
{{- end }}
{{- toJson $configs }}
{{- end }}

{{- define "nvdp.collectPaths" -}}
{{- if kindIs "slice" .value }}
  {{- range .value }}{{ include "nvdp.collectPaths" (dict "into" $.into "path" $.path "value" .) }}{{ end }}
{{- else if kindIs "map" .value }}
  {{- $entry := dict }}
  {{- range $key, $child := .value }}
    {{- $_ := set $entry (lower $key) $child }}
    {{- $path := printf "%s.%s" $.path (lower $key) | trimPrefix "." }}
    {{- include "nvdp.collectPaths" (dict "into" $.into "path" $path "value" $child) }}
  {{- end }}
  {{- if $entry }}{{ $_ := set .into .path (append (get .into .path | default list) $entry) }}{{ end }}
{{- else if .value }}
  {{- $_ := set .into .path (append (get .into .path | default list) (toString .value | trim)) }}
{{- end }}
{{- end }}

{{/* What the values and the configs need, as JSON. A config in another ConfigMap cannot be read here,
so it may need MIG, as the stock chart also assumes. */}}
{{- define "nvdp.needs" -}}
{{- $v := .Values }}
{{- $external := not (empty $v.config.name) }}
{{- $needs := dict "mig" $external "partitioning" false "mps" (and $external $v.gfd.enabled) }}

{{- $listStrategies := toString $v.deviceListStrategy }}
{{- range include "nvdp.configs" . | fromJson }}
  {{- $listStrategies = cat $listStrategies (get . "flags.plugin.deviceliststrategy") | lower }}
  {{- if get . "flags.migstrategy" | toString | regexMatch "(?i)single|mixed" }}{{ $_ := set $needs "mig" true }}{{ end }}
  {{- if get . "partitioning.mig" }}{{ $_ := set $needs "partitioning" true }}{{ end }}
  {{- if or (get . "sharing.mps.resources") (get . "sharing.mps.replicas") }}{{ $_ := set $needs "mps" true }}{{ end }}
{{- end }}
{{- $_ := set $needs "volumeMounts" (or $external (contains "volume-mounts" $listStrategies)) }}
{{- $_ := set $needs "cdi" (contains "cdi-" $listStrategies) }}
{{- /* Taking MPS out of a config must not stop daemons that still have clients. */}}
{{- if lookup "apps/v1" "DaemonSet" (include "nvdp.namespace" .) (include "nvdp.mpsName" .) }}
  {{- $_ := set $needs "mps" true }}
{{- end }}

{{- /* A value overrides what the configs imply. */}}
{{- with $v.migStrategy }}{{ $_ := set $needs "mig" (ne . "none") }}{{ end }}
{{- range $part := list "partitioning" "cdi" "mps" }}
  {{- $given := (get $v $part).enabled }}
  {{- if kindIs "bool" $given }}{{ $_ := set $needs $part $given }}{{ end }}
{{- end }}

{{- $_ := set $needs "configMap" (or $v.config.name (and $v.config.map (printf "%s-configs" (include "nvdp.fullname" .))) "") }}
{{- /* Under the Operator, nvdp finds the driver itself, below /host, unless a value says where it is. */}}
{{- $_ := set $needs "hostRoot" (and $v.gpuOperator.enabled (empty $v.nvidiaDriverRoot)) }}
{{- $_ := set $needs "driverRoot" (or $v.nvidiaDriverRoot (and $needs.cdi (not $needs.hostRoot) "/") "") }}

{{- $configCount := len ($v.config.map | default dict) }}
{{- $_ := set $needs "label" (or $external (gt $configCount 1) (and (eq $configCount 1) (has "empty" $v.config.fallbackStrategies))) }}
{{- $_ := set $needs "api" (or $needs.label (include "nvdp.switches" . | fromJson).writes) }}
{{- toJson $needs }}
{{- end }}

{{/* The release's resource names, for the policies and the controller. A name here has its domain, and may have
placeholders such as {model}. This is the table of nvdp/config/name_table.py, and a test holds it to that. */}}

{{- define "nvdp.withDomain" -}}
{{- $name := toString . | trim }}
{{- range $placeholder := regexFindAll `\{[^{}]*\}` $name -1 }}{{ $name = replace $placeholder (lower $placeholder) $name }}{{ end }}
{{- contains "/" $name | ternary $name (print "nvidia.com/" $name) }}
{{- end }}

{{/* A regular expression for all that a name can become. A model has no dot, and a profile's suffix is
never ".shared", so neither takes in a replica's name. */}}
{{- define "nvdp.pattern" -}}
{{- regexQuoteMeta .
  | replace `\{model\}` "[a-z0-9-]+"
  | replace `\{product\}` "[a-z0-9-]+"
  | replace `\{profile\}` `([0-9]+c\.)?[0-9]+g\.[0-9]+gb([.-](me|all|gfx))*` }}
{{- end }}

{{/* A regular expression for what a name becomes on NVIDIA's products: gpu-a100, but not gpu-large. */}}
{{- define "nvdp.knownProductsPattern" -}}
{{- $model := print `titan(-(rtx|v|xp?|z|black))?|gtx-titan(-(x|z|black))?`
  `|(rtx(-a|-pro-)?|gt[sx]?|mx|g[bhpv]|[abhklmptv])[0-9]+[a-z]{0,2}`
  `(-(ti|super|ada|d|laptop|max-q|blackwell|server|workstation))*` -}}
^{{ regexQuoteMeta .
  | replace `\{model\}` (printf `(%s|\{model\})` $model)
  | replace `\{profile\}` (printf `(%s|\{profile\})` (include "nvdp.pattern" "{profile}")) }}$
{{- end }}

{{/* As JSON: the names that one config gives to GPUs. Takes the values, and the config's paths. */}}
{{- define "nvdp.gpuNames" -}}
{{- $paths := .paths }}
{{- $strategy := .values.migStrategy | default (get $paths "flags.migstrategy") | toString | lower }}
{{- $names := concat (list "gpu")
  (get $paths "resources.gpus.name" | default list)
  (get $paths "resources.mig.name" | default list)
  (list .values.defaultGpuName | compact | default (get $paths "resources.defaultgpuname") | default list)
  (get $paths "resources.defaultmigname" | default (contains "mixed" $strategy | ternary (list "mig-{profile}") list)) }}
{{- $unshared := $names }}
{{- range $section := list "sharing.timeslicing" "sharing.mps" }}
  {{- $byDefault := get $paths (print $section ".renamebydefault") | toString | regexMatch `(?i)^\[(true|yes|on|y|t|1)\]$` }}
  {{- $rules := get $paths (print $section ".resources") | default list }}
  {{- range get $paths (print $section ".replicas") | default list }}{{ $rules = list (dict "name" "*" "replicas" .) }}{{ end }}
  {{- range $rule := $rules }}
    {{- if not (kindIs "map" $rule) }}
    {{- else if $rule.rename }}
      {{- $names = append $names $rule.rename }}
    {{- else if and $byDefault (or $rule.memory (gt (int $rule.replicas) 1)) }}
      {{- range contains "*" (toString $rule.name) | ternary $unshared (list $rule.name) }}
        {{- $names = append $names (print (toString . | trim) ".shared") }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The default alias, if the daemon is sure to offer it: nvdp/config/default_alias.py has the rule. Of a config
that the chart cannot see, gpu-a100 may be a real name, and then only the nodes can tell the controller.
Takes the root, and the real names. */}}
{{- define "nvdp.defaultAlias" -}}
{{- $v := .root.Values }}
{{- $alias := $v.defaultAlias | default "gpu" | include "nvdp.withDomain" }}
{{- $isSure := and $v.defaultAlias $v.devicePlugin.enabled (not $v.config.name) }}
{{- range $v.extraEnv | default list }}
  {{- if has .name (list "CONFIG_FILE" "DEFAULT_ALIAS" "DEFAULT_GPU_NAME" "NVDP_ALIAS") }}{{ $isSure = false }}{{ end }}
{{- end }}
{{- $wholeGpus := list $v.defaultGpuName }}
{{- range include "nvdp.configs" .root | fromJson }}
  {{- $wholeGpus = concat $wholeGpus (get . "resources.gpus.name" | default list) (get . "resources.defaultgpuname" | default list) }}
{{- end }}
{{- range compact $wholeGpus }}
  {{- if ne (include "nvdp.withDomain" .) "nvidia.com/gpu" }}{{ $isSure = false }}{{ end }}
{{- end }}
{{- range .real }}
  {{- $couldBeAlias := regexMatch (include "nvdp.knownProductsPattern" $alias) (replace "{product}" "l4" .) }}
  {{- if or $couldBeAlias (regexMatch (include "nvdp.knownProductsPattern" .) $alias) }}{{ $isSure = false }}{{ end }}
{{- end }}
{{- if $isSure }}{{ $alias }}{{ end }}
{{- end }}

{{/* As JSON: `aliases` maps each alias to its base, and `real` lists the names of real devices. `twoBases` says
so if an alias has two. Fails if one name is both an alias and real. */}}
{{- define "nvdp.names" -}}
{{- $v := .Values }}
{{- $configs := include "nvdp.configs" . | fromJson }}
{{- $aliasEntries := dict "aliases" $v.aliases "admission.aliases.names" ($v.admission.aliases).names }}
{{- $realEntries := dict "defaultGpuName" (list $v.defaultGpuName) "resourceNames" $v.resourceNames }}
{{- if and (not $configs) (eq (toString $v.migStrategy) "mixed") }}
  {{- $_ := set $realEntries "migStrategy" (list "mig-{profile}") }}
{{- end }}
{{- range $key, $paths := $configs }}
  {{- $source := print "config.map." $key }}
  {{- $gpuNames := include "nvdp.gpuNames" (dict "values" $v "paths" $paths) | fromJsonArray }}
  {{- $_ := set $realEntries $source (concat $gpuNames (get $paths "imex.domains.name" | default list)) }}
  {{- $_ := set $aliasEntries $source (get $paths "resources.aliases") }}
{{- end }}

{{- /* Each real name, with where it comes from. */}}
{{- $real := dict }}
{{- range $source, $entries := $realEntries }}
  {{- range $entries | default list | compact }}{{ $_ := set $real (include "nvdp.withDomain" .) $source }}{{ end }}
{{- end }}
{{- $_ := set $real "nvidia.com/gpu" "every config" }}

{{- $aliases := dict }}
{{- $aliasSources := dict }}
{{- $twoBases := "" }}
{{- range $source, $entries := $aliasEntries }}
  {{- /* Text is NAME or NAME=BASE, or several of them with commas between. */}}
  {{- $rules := list }}
  {{- range $entries | default list }}
    {{- if kindIs "map" . }}
      {{- $rules = append $rules . }}
    {{- else }}
      {{- range toString . | nospace | splitList "," | compact }}
        {{- $parts := splitn "=" 2 . }}
        {{- $rules = append $rules (dict "name" $parts._0 "of" $parts._1) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $entry := $rules }}
    {{- $alias := required (printf "an alias in %s has no name: add one" $source) $entry.name | include "nvdp.withDomain" }}
    {{- $base := $entry.of | default "gpu" | include "nvdp.withDomain" }}
    {{- $earlier := get $aliases $alias | default $base }}
    {{- if ne $earlier $base }}
      {{- $twoBases = printf "%s is an alias of %s in %s and of %s in %s" $alias $earlier (get $aliasSources $alias) $base $source }}
    {{- end }}
    {{- $_ := set $aliases $alias $base }}
    {{- $_ := set $aliasSources $alias $source }}
    {{- if not (hasKey $real $base) }}
      {{- $_ := set $real $base (printf "%s, as the base of %s" $source $alias) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $name, $place := $aliases | empty | ternary dict $real }}
  {{- $pattern := include "nvdp.knownProductsPattern" $name }}
  {{- range $alias, $source := $aliasSources }}
    {{- if or (eq $alias $name) (and (contains "{" $name) (regexMatch $pattern $alias)) }}
      {{- fail (printf "%s is an alias in %s and a real name in %s. A name must be an alias on every node or on none: rename one"
          $alias $source $place) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with and (empty $aliases) (include "nvdp.defaultAlias" (dict "root" . "real" (keys $real))) }}
  {{- $_ := set $aliases . "nvidia.com/gpu" }}
{{- end }}
{{- dict "aliases" $aliases "real" (keys $real | sortAlpha) "twoBases" $twoBases | toJson }}
{{- end }}

{{/* A regular expression for any of a list of names, or for their replicas' default names. */}}
{{- define "nvdp.anyOf" -}}
{{- $patterns := list }}
{{- range . }}{{ $patterns = append $patterns (include "nvdp.pattern" .) }}{{ end -}}
^({{ join "|" $patterns }})(\.shared)?$
{{- end }}

{{/* NVIDIA's Network Operator also offers devices under nvidia.com. This matches their usual names, and
none that starts with "gpu-", "gpu." or "mig-". */}}
{{- define "nvdp.networkPattern" -}}
{{- $patterns := list
  (print `nvidia\.com/(([^gm]|g[^p]|gp[^u]|gpu[^-.]|m[^i]|mi[^g]|mig[^-]).*[-_.])?`
    `(rdma|sriov|host[-_]?dev|mlnx|mellanox|roce|infiniband|ipoib|bf_).*`)
  `nvidia\.com/(bf[0-9]?|ib|cx[0-9])[-_].*` }}
{{- range .Values.networkResources }}
  {{- $patterns = append $patterns (include "nvdp.withDomain" . | regexQuoteMeta | replace `\*` ".*") }}
{{- end -}}
^({{ join "|" $patterns }})$
{{- end }}

{{/* How the controller and the cluster commands learn the aliases, before any node offers them. */}}
{{- define "nvdp.namesDocument" -}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $aliases := list }}
{{- range $name, $base := $names.aliases }}{{ $aliases = append $aliases (dict "name" $name "of" $base) }}{{ end }}
{{- $default := .Values.admission.defaultModel }}
{{- dict "version" 1 "defaultModelLabel" (and $default.enabled $default.namespaceLabel | default "") "aliases" $aliases
  "notAliases" $names.real "networkResources" (include "nvdp.networkPattern" .) | toJson }}
{{- end }}

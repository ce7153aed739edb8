{{/* The release's resource names, for the admission policies. A name here has its domain, and may have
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

{{/* As JSON: `aliases` maps each alias to its base, `real` lists the names of real devices, and `models`
lists those of them that are GPUs. Fails if one name is both an alias and real. */}}
{{- define "nvdp.names" -}}
{{- $v := .Values }}
{{- $configs := include "nvdp.configs" . | fromJson }}
{{- $aliasEntries := dict "aliases" $v.aliases "admission.aliases.names" ($v.admission.aliases).names }}
{{- $modelEntries := dict "defaultGpuName" (list $v.defaultGpuName) "resourceNames" $v.resourceNames }}
{{- if and (not $configs) (eq (toString $v.migStrategy) "mixed") }}
  {{- $_ := set $modelEntries "migStrategy" (list "mig-{profile}") }}
{{- end }}
{{- $channelEntries := dict }}
{{- range $key, $paths := $configs }}
  {{- $source := print "config.map." $key }}
  {{- $_ := set $modelEntries $source (include "nvdp.gpuNames" (dict "values" $v "paths" $paths) | fromJsonArray) }}
  {{- $_ := set $aliasEntries $source (get $paths "resources.aliases") }}
  {{- $_ := set $channelEntries $source (get $paths "imex.domains.name") }}
{{- end }}

{{- /* Each real name, with where it comes from. */}}
{{- $real := dict }}
{{- range $source, $entries := $modelEntries }}
  {{- range $entries | default list | compact }}{{ $_ := set $real (include "nvdp.withDomain" .) $source }}{{ end }}
{{- end }}
{{- $_ := set $real "nvidia.com/gpu" "every config" }}
{{- $models := keys $real }}
{{- range $source, $entries := $channelEntries }}
  {{- range $entries | default list }}{{ $_ := set $real (include "nvdp.withDomain" .) $source }}{{ end }}
{{- end }}

{{- $aliases := dict }}
{{- $aliasSources := dict }}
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
    {{- if and (ne $earlier $base) (or ($v.admission.aliases).enabled $v.admission.defaultModel.enabled) }}
      {{- fail (printf "%s is an alias of %s in %s and of %s in %s, so a policy cannot tell which to add to a pod: rename one"
          $alias $earlier (get $aliasSources $alias) $base $source) }}
    {{- end }}
    {{- $_ := set $aliases $alias $base }}
    {{- $_ := set $aliasSources $alias $source }}
    {{- if not (hasKey $real $base) }}
      {{- $_ := set $real $base (printf "%s, as the base of %s" $source $alias) }}
      {{- $models = append $models $base }}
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
{{- dict "aliases" $aliases "real" (keys $real | sortAlpha) "models" (sortAlpha $models) | toJson }}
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

{{/* A CEL test of `name`: whether nvdp may offer it, today or later. Takes the root, and a list of further names. */}}
{{- define "nvdp.cel.isOwnName" -}}
{{- $names := include "nvdp.names" .root | fromJson }}
{{- $known := concat $names.real (keys $names.aliases) (.further | default list) | uniq | sortAlpha }}
{{- $spelledOut := $known }}
{{- range $known }}{{ $spelledOut = append $spelledOut (print . ".shared") }}{{ end }}
{{- $network := include "nvdp.networkPattern" .root | toJson -}}
(name.matches({{ $network }})
  ? name in {{ toJson $spelledOut }}
  : name.startsWith('nvidia.com/') || name.matches({{ include "nvdp.anyOf" $known | toJson }}))
{{- end }}

{{/* The policy variables that `nvdp.cel.baseOf` reads. A name that is spelled out outranks a pattern, and
a pattern with more fixed text outranks one with less. */}}
{{- define "nvdp.cel.aliasVariables" -}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $bases := deepCopy $names.aliases }}
{{- range $names.real }}{{ $_ := set $bases . "" }}{{ end }}
{{- $spelledOut := dict }}
{{- $byRank := dict }}
{{- range $name, $base := $bases }}
  {{- if contains "{" $name }}
    {{- $rank := printf "%03d %t %s" (regexReplaceAll `\{[^{}]*\}` $name "" | len) (empty $base) $name }}
    {{- $_ := set $byRank $rank (dict "pattern" (printf "^%s$" (include "nvdp.pattern" $name)) "base" $base) }}
  {{- else }}
    {{- $_ := set $spelledOut $name $base }}
  {{- end }}
{{- end }}
{{- $patterns := list }}
{{- range $byRank }}{{ $patterns = prepend $patterns . }}{{ end }}
{{- $patterns = prepend $patterns (dict "pattern" (include "nvdp.networkPattern" .) "base" "") }}
{{- $patterns = append $patterns (dict "pattern" "" "base" "") -}}
- name: baseByName
  expression: {{ toJson $spelledOut | quote }}
- name: baseByPattern  # the first match counts, and the last entry matches every name
  expression: {{ toJson $patterns | quote }}
{{- end }}

{{/* CEL for the base of the name that the given expression holds, or '' if that is no alias. */}}
{{- define "nvdp.cel.baseOf" -}}
({{ . }} in variables.baseByName ? variables.baseByName[{{ . }}] : variables.baseByPattern.filter(entry, {{ . }}.matches(entry.pattern))[0].base)
{{- end }}

{{/* The policy variable `asked`: for each container, its name and the extended resources that it asks for.
A count of 0 asks for nothing. */}}
{{- define "nvdp.cel.askedVariable" -}}
- name: asked
  expression: >-
    (object.spec.containers + object.spec.?initContainers.orValue([])).map(c, {
      'container': dyn(c.name),
      'limits': dyn(c.?resources.?limits.orValue({})),
      'names': dyn(c.?resources.?limits.orValue({}).filter(name, name.contains('/') && string(c.resources.limits[name]) != '0'))
    })
{{- end }}

{{/* Keeps a policy away from pods that ask for no extended resource, so that it can never hold them up. */}}
{{- define "nvdp.matchNewDevicePods" -}}
matchConstraints:
  resourceRules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
matchConditions:
- name: asks-for-a-device
  expression: >-
    (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
      c.?resources.?limits.orValue({}).exists(name, name.contains('/')))
{{- end }}

{{/* How `nvdp quota` and the other cluster commands learn the aliases, before any node offers them. */}}
{{- define "nvdp.aliasAnnotation" -}}
{{- $names := include "nvdp.names" . | fromJson }}
{{- $aliases := list }}
{{- range $name, $base := $names.aliases }}{{ $aliases = append $aliases (dict "name" $name "of" $base) }}{{ end }}
{{- $default := .Values.admission.defaultModel -}}
nvdp.local/aliases: {{ dict "version" 1 "defaultModelLabel" (and $default.enabled $default.namespaceLabel | default "") "aliases" $aliases "notAliases" $names.real "networkResources" (include "nvdp.networkPattern" .) | toJson | quote }}
{{- end }}

{{/* The API version of MutatingAdmissionPolicy, or nothing if the API server has none. */}}
{{- define "nvdp.mutatingApi" -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- end }}
{{- end }}

{{/* The API version to write such a policy in. `helm template` sees no kinds, so there --kube-version decides. */}}
{{- define "nvdp.mutatingApiToWrite" -}}
{{- $byRelease := semverCompare ">=1.36-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- include "nvdp.mutatingApi" . | default (print "admissionregistration.k8s.io/" $byRelease) }}
{{- end }}

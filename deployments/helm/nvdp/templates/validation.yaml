{{- /* Refuses what the schema cannot, each time with the value to set instead. Helm renders this file first. */}}
{{- $v := .Values }}
{{- $known := .Files.Get "known-values.json" | fromJson }}
{{- range $known.neverNull }}
  {{- if not (hasKey $v .) }}
    {{- fail (printf "the value `%s` is null or missing: remove that line from your values, or use --reset-then-reuse-values in place of --reuse-values" .) }}
  {{- end }}
{{- end }}

{{- /* Keys that the chart does not read. An empty one asks for nothing. */}}
{{- $problems := list }}
{{- range $path, $fix := $known.foreign }}
  {{- $value := $v.AsMap }}
  {{- range splitList "." $path }}{{ $value = and (kindIs "map" $value) (get $value .) }}{{ end }}
  {{- if $value }}{{ $problems = append $problems (printf "the value `%s` has no effect: %s" $path $fix) }}{{ end }}
{{- end }}
{{- range $section, $keys := $known.sections }}
  {{- $given := $v.AsMap }}
  {{- range splitList "." $section | compact }}{{ $given = and $given (get $given .) }}{{ end }}
  {{- range $key, $value := $given | default dict }}
    {{- $path := printf "%s.%s" $section $key | trimPrefix "." }}
    {{- if not (or (has $key $keys) (hasKey $known.foreign $path) (has (toJson $value) (list "null" "{}" "[]" `""`))) }}
      {{- $others := empty $section | ternary "`helm show values` lists the chart's" (print "the keys there are " (join ", " $keys)) }}
      {{- $fix := print "correct or remove it; " $others }}
      {{- if and (has $section (list "devicePlugin" "mps")) (has $key (get $known.sections "")) }}
        {{- $fix = printf "set %s at the top level" $key }}
      {{- end }}
      {{- range $keys }}{{ if eq (lower .) (lower $key) }}{{ $fix = print "write " . }}{{ end }}{{ end }}
      {{- $problems = append $problems (printf "the value `%s` has no effect: %s" $path $fix) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with $problems }}{{ fail (join "\n" .) }}{{ end }}

{{- if and $v.namespace $v.namespaceOverride (ne $v.namespace $v.namespaceOverride) }}
  {{- fail "namespace and namespaceOverride differ: keep namespaceOverride" }}
{{- end }}
{{- if and (eq (include "nvdp.namespace" .) "default") (not $v.allowDefaultNamespace) }}
  {{- fail "refusing the default namespace: give --namespace, or set allowDefaultNamespace=true" }}
{{- end }}
{{- if regexMatch $known.stockImage (printf "%s:%v" $v.image.repository ($v.image.tag | default "")) }}
  {{- fail "image names the stock plugin: set image.repository and image.tag to your build of nvdp (make image)" }}
{{- end }}
{{- if not (has ((($v.updateStrategy | default dict).rollingUpdate | default dict).maxSurge | default 0 | toString) (list "0" "0%")) }}
  {{- fail "updateStrategy.rollingUpdate.maxSurge must be 0: when a node's old plugin ends, the kubelet drops the new one too, and pods fail. For a faster rollout, raise maxUnavailable" }}
{{- end }}

{{- if and $v.config.name $v.config.map }}
  {{- fail "config.name and config.map are both set: keep one" }}
{{- end }}
{{- with $v.config.map }}
  {{- $fallbacks := $v.config.fallbackStrategies }}
  {{- if and $v.config.default (not (hasKey . $v.config.default)) }}
    {{- fail (printf "config.default is %q, but the keys of config.map are: %s" $v.config.default (keys . | sortAlpha | join ", ")) }}
  {{- end }}
  {{- if not (or $v.config.default (has "empty" $fallbacks) (and (has "named" $fallbacks) (hasKey . "default")) (and (has "single" $fallbacks) (eq (len .) 1))) }}
    {{- fail "a node without the config label would have no config: set config.default, or call one key of config.map `default`" }}
  {{- end }}
{{- end }}
{{- $names := include "nvdp.names" . | fromJson }}
{{- if and ($v.admission.aliases).enabled $v.config.name (not $names.aliases) }}
  {{- fail "admission.aliases.enabled needs the aliases' names, and the chart cannot read the ConfigMap of config.name: list them in admission.aliases.names" }}
{{- end }}

{{- if and $names.twoBases (or ($v.admission.aliases).enabled $v.admission.defaultModel.enabled) }}
  {{- fail (printf "%s, so the controller cannot tell which to add to a pod: rename one" $names.twoBases) }}
{{- end }}

{{- $needs := include "nvdp.needs" . | fromJson }}
{{- $on := include "nvdp.switches" . | fromJson }}
{{- range $key, $isUnmet := dict
  "admission.aliases.addBase" (and $on.aliases ($v.admission.aliases).addBase (not $on.webhook))
  "admission.closedQuotas.assign" (and $on.closedQuotas ($v.admission.closedQuotas).assign (not $on.webhook))
  "admission.defaultModel.enabled" (and $v.admission.defaultModel.enabled (not $on.webhook))
  "recovery.evict" (and $on.evict (not $on.controller))
  "recovery.deleteRejected" (and $on.deleteRejected (not $on.controller))
  "recovery.evictOverShare" (and $on.evictOverShare (not $on.controller)) }}
  {{- if $isUnmet }}
    {{- fail (printf "%s is the controller's work: set controller.enabled=true, whose webhook needs Kubernetes 1.28, or turn that value off" $key) }}
  {{- end }}
{{- end }}
{{- if and $needs.api $v.devicePlugin.enabled (eq (include "nvdp.serviceAccount" . | fromJson).name "default") }}
  {{- fail "these values need rights on the API server, which the namespace's default account must not get: set serviceAccount.name, or serviceAccount.create=true" }}
{{- end }}
{{- if and ($v.mixedAliases).enabled (not $on.fence) }}
  {{- fail "mixedAliases.enabled needs the fence, which keeps the scheduler from a card that is being taken: set fence.enabled=true" }}
{{- end }}
{{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
  {{- $seen := printf "Helm sees %s; `helm template` takes yours from --kube-version" .Capabilities.KubeVersion.Version }}
  {{- if $on.ownNode }}
    {{- fail (printf "holding nvdp's rights to its own Node needs Kubernetes 1.30 (%s): to grant them on every Node, set admission.ownNode.enabled=false" $seen) }}
  {{- end }}
  {{- if or ($v.admission.aliases).enabled ($v.admission.closedQuotas).enabled }}
    {{- fail (printf "admission policies need Kubernetes 1.30 (%s): set admission.aliases.enabled=false and admission.closedQuotas.enabled=false" $seen) }}
  {{- end }}
{{- end }}

{{- if and $v.gfd.enabled (not $v.devicePlugin.enabled) }}
  {{- fail "gfd.enabled needs devicePlugin.enabled: the labels come from the plugin's own plan" }}
{{- end }}
{{- if ($v.nfd | default dict).enabled }}
  {{- fail "nfd.enabled cannot be honoured: this chart has no Node Feature Discovery. Install that from its own chart, then set nfd.enabled=false" }}
{{- end }}
{{- if not (hasKey ($v.nfd | default dict) "enabled") }}
  {{- if lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-node-feature-discovery-master" .Release.Name) }}
    {{- fail "this release has a Node Feature Discovery, which the upgrade would remove. Install that from its own chart, then set nfd.enabled=false" }}
  {{- end }}
{{- end }}

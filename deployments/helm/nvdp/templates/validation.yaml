{{- /* Refuses what the schema cannot, each time with the value to set instead. Helm renders this file first. */}}
{{- $v := .Values }}
{{- range list "config" "image" "devicePlugin" "gfd" "mps" "cdi" "kubelet" "partitioning" "imex" "gpuOperator" "metrics" "admission" }}
  {{- if not (hasKey $v .) }}
    {{- fail (printf "the value `%s` is null or missing: remove that line from your values, or use --reset-then-reuse-values in place of --reuse-values" .) }}
  {{- end }}
{{- end }}

{{- /* Keys that people bring from other charts, or from the config file. An empty one asks for nothing. */}}
{{- $inConfig := "it is a key of the config file, so move it into config.map.default" }}
{{- $asVariables := "set the value for each flag, such as migStrategy or failOnInitError, or give the flag's variable in extraEnv" }}
{{- $advice := dict
  "args" $asVariables
  "extraArgs" $asVariables
  "env" "use extraEnv"
  "volumes" "use extraVolumes"
  "volumeMounts" "use extraVolumeMounts"
  "serviceAccountName" "use serviceAccount.name"
  "passDeviceSpecs" "use compatWithCPUManager"
  "mig" "use migStrategy"
  "legacyDaemonsetAPI" "Kubernetes 1.16 removed that API, so set legacyDaemonsetAPI=false"
  "config.data" "use config.map"
  "config.files" "use config.map"
  "timeSlicing" "move it into config.map.default, under sharing" }}
{{- range list "version" "flags" "sharing" "health" "resources.gpus" "resources.mig" "resources.aliases" "resources.ignore"
    "resources.defaultGpuName" "resources.defaultMigName" "partitioning.mig" "imex.channelIDs" "imex.required" "imex.domains"
    "config.version" "config.flags" "config.sharing" "config.resources" }}
  {{- $_ := set $advice . $inConfig }}
{{- end }}
{{- $problems := list }}
{{- range $path, $fix := $advice }}
  {{- $value := $v.AsMap }}
  {{- range splitList "." $path }}{{ $value = and $value (get $value .) }}{{ end }}
  {{- if $value }}{{ $problems = append $problems (printf "the value `%s` has no effect: %s" $path $fix) }}{{ end }}
{{- end }}
{{- with $problems }}{{ fail (join "\n" .) }}{{ end }}

{{- if and $v.namespace $v.namespaceOverride (ne $v.namespace $v.namespaceOverride) }}
  {{- fail "namespace and namespaceOverride differ: keep namespaceOverride" }}
{{- end }}
{{- if and (eq (include "nvdp.namespace" .) "default") (not $v.allowDefaultNamespace) }}
  {{- fail "refusing the default namespace: give --namespace, or set allowDefaultNamespace=true" }}
{{- end }}
{{- if or (hasSuffix "nvidia/k8s-device-plugin" $v.image.repository) (and (eq $v.image.repository "localhost/nvdp") (regexMatch "^v0\\.[0-9]+\\." (toString $v.image.tag))) }}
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

{{- $needs := include "nvdp.needs" . | fromJson }}
{{- if and $needs.api $v.devicePlugin.enabled (eq (include "nvdp.serviceAccount" . | fromJson).name "default") }}
  {{- fail "these values need rights on the API server, which the namespace's default account must not get: set serviceAccount.name, or serviceAccount.create=true" }}
{{- end }}
{{- if and ($v.mixedAliases).enabled (not $needs.fence) }}
  {{- fail "mixedAliases.enabled needs the fence, which keeps the scheduler from a card that is being taken: set fence.enabled=true" }}
{{- end }}
{{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
  {{- $seen := printf "Helm sees %s; `helm template` takes yours from --kube-version" .Capabilities.KubeVersion.Version }}
  {{- if and $needs.writes (ne (toString ($v.admission.ownNode).enabled) "false") }}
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

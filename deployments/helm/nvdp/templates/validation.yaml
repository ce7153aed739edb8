{{- $v := .Values }}
{{- if $v.namespace }}
{{- fail "the value `namespace` has no effect: use helm's --namespace, or namespaceOverride" }}
{{- end }}
{{- if and (eq (include "nvdp.namespace" .) "default") (not $v.allowDefaultNamespace) }}
{{- fail "refusing the default namespace: give --namespace, or set allowDefaultNamespace=true" }}
{{- end }}
{{- if or (hasSuffix "nvidia/k8s-device-plugin" $v.image.repository) (and (eq $v.image.repository "localhost/nvdp") (regexMatch "^v0\\.[0-9]+\\." (toString $v.image.tag))) }}
{{- fail "image names the stock plugin: set image.repository and image.tag to your build of nvdp (make image)" }}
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
{{- if not (has (toString (dig "rollingUpdate" "maxSurge" 0 $v.updateStrategy)) (list "0" "0%")) }}
{{- fail "updateStrategy.rollingUpdate.maxSurge must be 0: a node's new plugin cannot serve until its old one has ended" }}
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

{{/* The parts that the release's pods share. */}}

{{- define "nvdp.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe pod` shows why it ended
{{- end }}

{{/* As JSON. With none given, they are those of the account that a pod would have if the chart made none. */}}
{{- define "nvdp.pullSecrets" -}}
{{- $account := (.Values.serviceAccount).name | default "default" }}
{{- .Values.imagePullSecrets | default (lookup "v1" "ServiceAccount" (include "nvdp.namespace" .) $account).imagePullSecrets | default list | toJson }}
{{- end }}

{{/* Where a DaemonSet's pods go. Takes the root and extra node labels. */}}
{{- define "nvdp.placement" -}}
{{- $v := .root.Values }}
{{- $selector := merge dict .nodeLabels ($v.nodeSelector | default dict) }}
{{- if $v.gpuOperator.enabled }}
  {{- /* The Operator changes this label to pause the plugin for a driver upgrade or a MIG change. */}}
  {{- $_ := set $selector "nvidia.com/gpu.deploy.device-plugin" "true" }}
{{- end }}
{{- $fields := dict "nodeSelector" $selector "securityContext" $v.podSecurityContext "runtimeClassName" (include "nvdp.runtimeClass" .root) }}
{{- $_ := set $fields "imagePullSecrets" (include "nvdp.pullSecrets" .root | fromJsonArray) }}
{{- range $key := list "affinity" "tolerations" "priorityClassName" }}
  {{- $_ := set $fields $key (get $v $key) }}
{{- end }}
{{- $given := dict "enableServiceLinks" false }}
{{- range $key, $value := $fields }}
  {{- if $value }}{{ $_ := set $given $key $value }}{{ end }}
{{- end }}
{{- toYaml $given }}
{{- end }}

{{/* Takes an account's name. The API server fills in the older field itself, and would restore the newer from
it after a rollback to a chart that names no account. No pod could start then, so Helm must own both. */}}
{{- define "nvdp.runAs" -}}
serviceAccountName: {{ quote . }}
serviceAccount: {{ quote . }}
{{- end }}

{{/* The variables that override a config, as JSON. The preflight gets them too, to check what will run. */}}
{{- define "nvdp.settings" -}}
{{- $v := .Values }}
{{- $mixedAliases := ($v.mixedAliases).enabled }}
{{- if kindIs "invalid" $mixedAliases }}{{ $mixedAliases = ternary "auto" "" (include "nvdp.switches" . | fromJson).fence }}{{ end }}
{{- /* YAML reads a bare on or off as a boolean. */}}
{{- $memoryLimits := get (dict "true" "on" "false" "off") (toString $v.memoryLimits) | default $v.memoryLimits }}
{{- dict
  "CDI_FEATURE_FLAGS" $v.cdi.featureFlags
  "DEFAULT_ALIAS" $v.defaultAlias
  "DEFAULT_CONFIG" $v.config.default
  "DEFAULT_GPU_NAME" $v.defaultGpuName
  "DEVICE_DISCOVERY_STRATEGY" $v.deviceDiscoveryStrategy
  "DEVICE_ID_STRATEGY" $v.deviceIDStrategy
  "DEVICE_LIST_STRATEGY" $v.deviceListStrategy
  "FAIL_ON_INIT_ERROR" $v.failOnInitError
  "FALLBACK_STRATEGIES" (empty (or $v.config.name $v.config.map) | ternary "" $v.config.fallbackStrategies)
  "GDRCOPY_ENABLED" $v.gdrcopyEnabled
  "GDS_ENABLED" $v.gdsEnabled
  "GFD_NO_TIMESTAMP" (kindIs "bool" $v.gfd.noTimestamp | ternary $v.gfd.noTimestamp $v.noTimestamp)
  "MEMORY_LIMITS" $memoryLimits
  "MIG_STRATEGY" $v.migStrategy
  "MIXED_ALIASES" ($mixedAliases | default nil)
  "MOFED_ENABLED" $v.mofedEnabled
  "MPS_ROOT" $v.mps.root
  "NVDP_ALIAS" $v.aliases
  "NVIDIA_CDI_HOOK_PATH" $v.cdi.nvidiaHookPath
  "NVIDIA_DEV_ROOT" $v.nvidiaDevRoot
  "NVIDIA_DRIVER_ROOT" $v.nvidiaDriverRoot
  "PASS_DEVICE_SPECS" $v.compatWithCPUManager
  | toJson }}
{{- end }}

{{/* A container's `env`. Takes `own`, a dict whose empty values are left out and whose dicts are sources,
and `extra`, a list whose entries replace those of the same name. */}}
{{- define "nvdp.env" -}}
{{- $extraByName := dict }}
{{- range .extra | default list }}{{ $_ := set $extraByName .name . }}{{ end }}
{{- $env := list }}
{{- range $name, $value := .own }}
  {{- if hasKey $extraByName $name }}
  {{- else if kindIs "map" $value }}
    {{- $env = append $env (dict "name" $name "valueFrom" $value) }}
  {{- else if or (kindIs "bool" $value) $value }}
    {{- $env = append $env (dict "name" $name "value" (kindIs "slice" $value | ternary (join "," $value) (toString $value))) }}
  {{- end }}
{{- end }}
{{- /* These keep their order, since one may refer to an earlier one as $(NAME). */}}
{{- range .extra | default list }}
  {{- with get $extraByName .name }}
    {{- $variable := deepCopy . }}
    {{- if kindIs "float64" .value | or (kindIs "int64" .value) (kindIs "bool" .value) }}
      {{- $_ := set $variable "value" (toJson .value) }}
    {{- end }}
    {{- $env = append $env $variable }}
    {{- $_ := unset $extraByName .name }}
  {{- end }}
{{- end }}
{{- toYaml $env }}
{{- end }}

{{/* Takes `privileged`, and `add`, a list of capabilities. */}}
{{- define "nvdp.leastPrivilege" -}}
runAsUser: 0  # the kubelet's folders are root's
readOnlyRootFilesystem: true
{{- if .privileged }}
privileged: true
{{- else }}
allowPrivilegeEscalation: {{ has "SYS_ADMIN" .add }}
capabilities:
  drop: [ALL]
  {{- with .add }}
  add: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* For a container that needs nothing of its node. It meets the restricted Pod Security Standard. */}}
{{- define "nvdp.noPrivilege" -}}
{{ if not (include "nvdp.onOpenShift" .) }}{{/* which picks the user itself, and refuses any other */ -}}
runAsUser: 65534
{{ end -}}
runAsNonRoot: true
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A pod that starts before the Operator's toolkit is ready runs under plain runc, with no driver. */}}
{{- define "nvdp.awaitToolkit" -}}
initContainers:
- name: await-toolkit
  {{- include "nvdp.image" . | nindent 2 }}
  command: [sh, -c, "trap exit TERM; until [ -f /validations/toolkit-ready ]; do sleep 2; done"]
  env:
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  securityContext:
    {{- include "nvdp.leastPrivilege" (dict "add" list) | nindent 4 }}
  volumeMounts:
  - {name: validations, mountPath: /validations, readOnly: true}
{{- end }}

{{/* A list of host folders is YAML, with these fields: `name`; `host`, the path there; `type`; `pod`, the
path in the container, if that differs; `writable`; and `propagation`. This one leads to the driver. */}}
{{- define "nvdp.driverFolders" -}}
{{- $needs := include "nvdp.needs" . | fromJson }}
{{- with $needs.driverRoot }}
- {name: driver-root, host: {{ quote . }}, pod: /driver-root, type: Directory, propagation: HostToContainer}
{{- end }}
{{- if $needs.hostRoot }}
- {name: host-root, host: /, pod: /host, type: Directory, propagation: HostToContainer}
{{- end }}
{{- if .Values.gpuOperator.enabled }}
- {name: validations, host: /run/nvidia/validations, pod: /validations, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{/* These two take the root and a list of host folders. */}}
{{- define "nvdp.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range .folders }}
- name: {{ .name }}
  mountPath: {{ .pod | default .host | quote }}
  readOnly: {{ not .writable }}
  {{- with .propagation }}
  mountPropagation: {{ . }}
  {{- end }}
{{- end }}
{{- with .root.Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "nvdp.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range .folders }}
- name: {{ .name }}
  hostPath: {path: {{ clean .host | quote }}, type: {{ .type }}}
{{- end }}
{{- with .root.Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

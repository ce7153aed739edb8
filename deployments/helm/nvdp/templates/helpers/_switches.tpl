{{/* As JSON: which parts of the release are on, and in `notes`, each default that is off and why.

A switch that is true or false is obeyed. One that is null is on where it can work, so that a default never
fails an install. After `--reuse-values` any key that is newer than the release may be missing. */}}
{{- define "nvdp.switches" -}}
{{- $v := .Values }}
{{- $admission := $v.admission }}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- $hasPolicies := semverCompare ">=1.30-0" $version }}
{{- $hasMatchConditions := semverCompare ">=1.28-0" $version }}
{{- $notes := list }}

{{- /* The right to patch nodes/status covers every Node, so a default takes it only under the own-node policy. */}}
{{- $ownNode := ne (toString ($admission.ownNode).enabled) "false" }}
{{- $account := $v.serviceAccount | default dict }}
{{- $hasAccount := ne ($account.name | default (eq (toString $account.create) "false" | ternary "default" "its own")) "default" }}
{{- $mayWrite := and $v.devicePlugin.enabled $hasAccount (or $hasPolicies (not $ownNode)) }}
{{- $twoBases := (include "nvdp.names" . | fromJson).twoBases }}

{{- $on := dict }}
{{- $off := dict }}
{{- range $name, $switch := dict
  "fence" (list ($v.fence).enabled $mayWrite)
  "status" (list ($v.status).enabled $mayWrite)
  "remote" (list ($v.remoteCommands).enabled $mayWrite)
  "preflight" (list ($v.preflight).enabled $v.devicePlugin.enabled)
  "aliases" (list ($admission.aliases).enabled (not $twoBases))
  "closedQuotas" (list ($admission.closedQuotas).enabled $hasPolicies) }}
  {{- $isSet := kindIs "bool" (first $switch) }}
  {{- $_ := set $on $name (ternary (first $switch) (last $switch) $isSet) }}
  {{- $_ := set $off $name (not (or $isSet (last $switch))) }}
{{- end }}
{{- if and $v.devicePlugin.enabled (or $off.fence $off.status $off.remote) }}
  {{- $notes = append $notes (print "The fence, the status and remote commands are off unless you set them, so a planned change can fail a pod.\n"
    (ternary
      "Before Kubernetes 1.30 no policy can hold nvdp's rights to its own Node. To grant them on every Node, set admission.ownNode.enabled=false."
      "They need rights that the namespace's default account must not get: set serviceAccount.name, or serviceAccount.create=true."
      $hasAccount)) }}
{{- end }}
{{- if $off.closedQuotas }}
  {{- $notes = append $notes "Admission policies need Kubernetes 1.30, so no quota is closed here, and none assigns a model." }}
{{- end }}
{{- if $off.aliases }}
  {{- $notes = append $notes (printf "A container must ask for an alias and its base together, because %s." $twoBases) }}
{{- end }}
{{- $_ := set $on "aliasPolicy" (and $on.aliases $hasPolicies) }}

{{- range $name := list "evict" "deleteRejected" "evictOverShare" }}
  {{- $_ := set $on $name (get ($v.recovery | default dict) $name | default false) }}
{{- end }}
{{- /* The status is how the controller learns of a fault or of a share that is overrun. */}}
{{- $_ := set $on "status" (or $on.status $on.evict $on.evictOverShare) }}
{{- $_ := set $on "writes" (or $on.fence $on.status $on.remote) }}
{{- $_ := set $on "ownNode" (and $v.devicePlugin.enabled $on.writes $ownNode) }}

{{- $recovers := or $on.evict $on.deleteRejected $on.evictOverShare }}
{{- $wanted := ($v.controller).enabled }}
{{- if not (kindIs "bool" $wanted) }}
  {{- $wanted = or $recovers $on.aliases $on.closedQuotas $admission.defaultModel.enabled }}
{{- end }}
{{- $_ := set $on "webhook" (and $wanted $hasMatchConditions) }}
{{- $_ := set $on "controller" (and $wanted (or $on.webhook $recovers)) }}
{{- $_ := set $on "addBase" (and $on.webhook $on.aliases (ne (toString ($admission.aliases).addBase) "false")) }}
{{- $_ := set $on "assign" (and $on.webhook $on.closedQuotas (ne (toString ($admission.closedQuotas).assign) "false")) }}
{{- if and $wanted (not $on.webhook) }}
  {{- $notes = append $notes "The controller's webhook needs Kubernetes 1.28, so a container must ask for an alias and its base together." }}
{{- end }}
{{- set $on "notes" $notes | toJson }}
{{- end }}

{{/* What the installer should know, as text. */}}
{{- define "nvdp.notes" -}}
{{- $notes := (include "nvdp.switches" . | fromJson).notes }}
{{- /* With the stock chart, gfd.enabled also installs Node Feature Discovery unless nfd.enabled is false. */}}
{{- if and .Values.gfd.enabled (not (hasKey (.Values.nfd | default dict) "enabled")) }}
  {{- $notes = append $notes (join "\n" (list
    "WARNING: gfd.enabled does not install Node Feature Discovery, as it does with the stock chart."
    "Without it no node gets nvdp's labels, and with the default affinity the DaemonSet has 0 pods."
    "Install Node Feature Discovery from its own chart, or label each GPU node nvidia.com/gpu.present=true."
    "Then set nfd.enabled=false to end this warning.")) }}
{{- end }}
{{- join "\n\n" $notes }}
{{- end }}

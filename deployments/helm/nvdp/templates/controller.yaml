{{- $on := include "nvdp.switches" . | fromJson }}
{{- if $on.controller }}
{{- $v := .Values }}
{{- $given := $v.controller | default dict }}
{{- $name := include "nvdp.controllerName" . }}
{{- $namespace := include "nvdp.namespace" . }}
{{- $metadata := include "nvdp.metadataOf" (dict "root" . "name" $name) }}
{{- $labels := include "nvdp.controllerLabels" . }}
{{- $replicas := $given.replicas | default 2 | int }}
{{- $hostNetwork := $given.hostNetwork | default false }}
{{- /* A private GKE control plane reaches only ports 443 and 10250 of a pod. On the host, 10250 is the kubelet's. */}}
{{- $webhookPort := ternary 9837 10250 $hostNetwork }}
{{- $nodeSelector := $given.nodeSelector | default dict | merge (dict "kubernetes.io/os" "linux") }}

{{- /* So that it runs where all nodes are GPU nodes. One with no key would also keep it on a node that is down. */}}
{{- $tolerations := $given.tolerations | default list }}
{{- if kindIs "invalid" $given.tolerations }}
  {{- range $v.tolerations | default list }}{{ if .key }}{{ $tolerations = append $tolerations . }}{{ end }}{{ end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
spec:
  replicas: {{ $replicas }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  strategy:
    type: RollingUpdate
    {{- if $hostNetwork }}
    {{- /* A node's ports hold one pod, so an old one must go first. If a replica has no node, it already counts as
    the one that may be unavailable, so replacing them one by one is safe only when all are known to fit. */}}
    {{- $running := lookup "apps/v1" "Deployment" $namespace $name }}
    {{- $before := dig "spec" "template" "spec" dict $running }}
    {{- $allFit := and (ge (dig "status" "readyReplicas" 0 $running | int) $replicas)
      (eq (list $before.hostNetwork $before.nodeSelector ($before.tolerations | default list) | toJson) (list true $nodeSelector $tolerations | toJson)) }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ ternary 1 "100%" $allFit }}}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $labels) (dict "sidecar.istio.io/inject" "false") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ quote $name }}
      enableServiceLinks: false
      hostNetwork: {{ $hostNetwork }}
      {{- with $v.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ include "nvdp.pullSecrets" . }}
      nodeSelector: {{ toJson $nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- $labels | nindent 18 }}
        nodeAffinity:  # it should not keep a costly node from being scaled down
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 50
            preference:
              matchExpressions:
              - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: NotIn, values: ["true"]}
      containers:
      - name: controller
        {{- include "nvdp.image" . | nindent 8 }}
        command: [nvdp, controller]
        args:
        - --pod-namespace={{ $namespace }}
        - --metrics-address=:9836
        - {{ print "--names=" (include "nvdp.namesDocument" .) | quote }}
        {{- if $on.webhook }}
        - --webhook-service={{ $name }}
        - --webhook-port={{ $webhookPort }}
        {{- end }}
        {{- range $flag, $isOn := dict "add-base" $on.addBase "assign" $on.assign "closed-quotas" (and $on.webhook $on.closedQuotas) }}
        {{- if $isOn }}
        - --{{ $flag }}
        {{- end }}
        {{- end }}
        {{- $graceSeconds := ($v.recovery).graceSeconds }}
        env:
        {{- include "nvdp.env" (dict "own" (dict
          "DELETE_REJECTED_PODS" (ternary "true" "" $on.deleteRejected)
          "EVICT_GRACE_SECONDS" (ternary (toString (int $graceSeconds)) "" (and $on.evict (not (kindIs "invalid" $graceSeconds))))
          "EVICT_ON_FAULT" (ternary "true" "" $on.evict)
          "EVICT_OVER_SHARE" (ternary "true" "" $on.evictOverShare)
          "LOG_FORMAT" $v.logFormat
          "NVIDIA_VISIBLE_DEVICES" "void")) | nindent 8 }}
        ports:
        - {name: metrics, containerPort: 9836}
        {{- if $on.webhook }}
        - {name: webhook, containerPort: {{ $webhookPort }}}
        {{- end }}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 5
        {{- if or (gt $replicas 1) (not $hostNetwork) }}
        lifecycle:
          preStop:  # it answers until the API server has turned to another replica
            exec: {command: [sh, -c, sleep 5]}
        {{- end }}
        resources:
          {{- toYaml ($given.resources | default (dict "requests" (dict "cpu" "50m" "memory" "128Mi"))) | nindent 10 }}
        securityContext:
          {{- include "nvdp.noPrivilege" . | nindent 10 }}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
      volumes:
      - {name: tmp, emptyDir: {medium: Memory}}  # its key never reaches a disk
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
spec:
  maxUnavailable: 1
  {{- if $on.webhook }}{{/* so the server is new enough for this field */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}

{{- if $on.webhook }}
---
# It owns the controller's Secret and Lease, so they go when it does.
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ quote $namespace }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  ports:
  - {name: webhook, port: 443, targetPort: webhook}
---
# The controller sets each caBundle. The policies do all the enforcing, so a pod passes when it does not answer.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- $metadata | nindent 2 }}
{{- $asksForOwnName := printf "%s.exists(c, c.?resources.?limits.orValue({}).exists(name, %s))"
  (include "nvdp.cel.containers" .) (include "nvdp.cel.isOwnName" (dict "root" .)) }}
webhooks:
- name: gpus.nvdp.local
  {{- include "nvdp.webhook" . | nindent 2 }}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
  matchConditions:
  - name: asks-for-a-gpu
    expression: {{ quote $asksForOwnName }}
  - name: not-the-controller  # a LimitRange can give it a GPU
    expression: >-
      request.namespace != {{ toJson $namespace }} || object.spec.?serviceAccountName.orValue('') != {{ toJson $name }}
{{- if $on.closedQuotas }}
- name: variables.nvdp.local
  {{- include "nvdp.webhook" . | nindent 2 }}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers], scope: Namespaced}
  {{- include "nvdp.outsideExemptNamespaces" . | nindent 2 }}
  matchConditions:  # the controller adds one that lists the namespaces with a closed quota
  - name: is-debugged-or-asks-for-no-gpu
    expression: {{ print "request.operation == 'UPDATE' || !" $asksForOwnName | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nvdp.webhook" -}}
clientConfig:
  service: {name: {{ include "nvdp.controllerName" . | quote }}, namespace: {{ include "nvdp.namespace" . | quote }}, path: /mutate, port: 443}
admissionReviewVersions: [v1]
failurePolicy: Ignore
reinvocationPolicy: IfNeeded  # another webhook may add a container
sideEffects: NoneOnDryRun
timeoutSeconds: 5
{{- end }}

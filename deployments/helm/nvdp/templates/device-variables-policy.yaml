{{- /* Refuses a pod that names its own devices. A runtime reads the annotations whenever it starts a container, and
an update, a status update and a Binding can each add one. Only what a request adds or changes is judged, so that
a pod from before the policy can still be labelled, debugged and deleted. */}}
{{- if .Values.admission.denyDeviceVariables.enabled }}
{{- $containers := include "nvdp.cel.addedContainers" . | nindent 6 }}
{{- /* The annotations of CDI, the toolkit's NRI plugin, and the device injectors of NRI and GKE. */}}
{{- $deviceKeys := print "dyn(object).metadata.?annotations.orValue({}).filter(key, key.matches("
  `r'cdi\.k8s\.io/|^(cdi|cdi-devices|devices)\.(nri\.io|noderesource\.dev|gke\.io)(/|$)'))` -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status, pods/ephemeralcontainers]}
    {{- include "nvdp.outsideExemptNamespaces" . | nindent 4 }}
  validations:
  - message: a pod may not set NVIDIA_IMEX_CHANNELS, or NVIDIA_VISIBLE_DEVICES except to void or none; ask for the resource under resources.limits
    expression: >-
      {{- $containers }}.all(c,
        !c.?env.orValue([]).exists(e, e.name == 'NVIDIA_IMEX_CHANNELS') && !{{ include "nvdp.cel.namesItsGpus" . }})
  - message: a pod may not mount anything under nvidia-container-devices; ask for the resource under resources.limits
    expression: >-
      {{- $containers }}.all(c,
        !c.?volumeMounts.orValue([]).exists(m, m.mountPath.contains('nvidia-container-devices')))
  - message: a pod may not have cdi.k8s.io annotations, or those of an NRI device injector; ask for the resource under resources.limits
    expression: >-
      {{ $deviceKeys }}.all(key,
        oldObject != null && dyn(oldObject).metadata.?annotations[?key] == dyn(object).metadata.annotations[?key])
  - message: a CDI or NRI annotation of this pod names the new container; give the container another name
    expression: >-
      {{- $containers }}.all(c,
        !{{ $deviceKeys }}.exists(key, key.endsWith('/container.' + c.name)))
---
{{ include "nvdp.policyBinding" (dict "root" . "name" (include "nvdp.fullname" .)) }}
{{- end }}

{{- /* Refuses a pod that names its own devices. A runtime reads the annotations whenever it starts a container, and
an update, a status update and a Binding can each add one. Only what a request adds or changes is judged, so that
a pod from before the policy can still be labelled, debugged and deleted. */}}
{{- with .Values.admission.denyDeviceVariables }}
{{- if .enabled -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nvdp.metadata" $ | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status, pods/ephemeralcontainers]}
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values: {{ append .exemptNamespaces (include "nvdp.namespace" $) | uniq | toJson }}
  variables:
  - {name: new, expression: dyn(object)}
  - name: containers  # those that the request adds; no update can change a container's variables or mounts
    expression: >-
      request.kind.kind != 'Pod' ? dyn([]) :
      oldObject == null ? dyn(variables.new.spec.containers + variables.new.spec.?initContainers.orValue([])) :
      dyn(variables.new.spec.?ephemeralContainers.orValue([]).filter(c,
        !dyn(oldObject).spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name)))
  - name: deviceKeys  # of CDI, the toolkit's NRI plugin, and the device injectors of NRI and GKE
    expression: >-
      variables.new.metadata.?annotations.orValue({}).filter(key, key.matches(
        r'cdi\.k8s\.io/|^(cdi|cdi-devices|devices)\.(nri\.io|noderesource\.dev|gke\.io)(/|$)'))
  validations:
  - message: a pod may not set NVIDIA_IMEX_CHANNELS, or NVIDIA_VISIBLE_DEVICES except to void or none; ask for the resource under resources.limits
    expression: >-
      variables.containers.all(c, !has(c.env) || c.env.all(e,
        e.name != 'NVIDIA_IMEX_CHANNELS' &&
        (e.name != 'NVIDIA_VISIBLE_DEVICES' || e.?value.orValue('') in ['void', 'none'])))
  - message: a pod may not mount anything under nvidia-container-devices; ask for the resource under resources.limits
    expression: >-
      variables.containers.all(c, !has(c.volumeMounts) ||
        c.volumeMounts.all(m, !m.mountPath.contains('nvidia-container-devices')))
  - message: a pod may not have cdi.k8s.io annotations, or those of an NRI device injector; ask for the resource under resources.limits
    expression: >-
      variables.deviceKeys.all(key, oldObject != null &&
        dyn(oldObject).metadata.?annotations[?key] == variables.new.metadata.annotations[?key])
  - message: a CDI or NRI annotation of this pod names the new container; give the container another name
    expression: >-
      variables.deviceKeys.all(key, !variables.containers.exists(c, key.endsWith('/container.' + c.name)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nvdp.metadata" $ | nindent 2 }}
spec:
  policyName: {{ include "nvdp.fullname" $ | quote }}
  validationActions: [Deny]
{{- end }}
{{- end }}

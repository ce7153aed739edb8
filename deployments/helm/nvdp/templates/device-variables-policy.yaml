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
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values: {{ append .exemptNamespaces (include "nvdp.namespace" $) | uniq | toJson }}
  variables:
  - name: containers
    expression: >-
      request.operation == 'UPDATE' ? dyn(object.spec.?ephemeralContainers.orValue([])) :
      dyn(object.spec.containers + object.spec.?initContainers.orValue([]))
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
  - message: a pod may not have cdi.k8s.io annotations; ask for the resource under resources.limits
    expression: "!object.metadata.?annotations.orValue({}).exists(key, key.contains('cdi.k8s.io/'))"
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

# A Prometheus rule file. For the Prometheus Operator, make this the spec of a PrometheusRule.
# The `node` label comes from the scrape; the chart's PodMonitor adds it.
groups:
- name: nvdp.usage
  rules:
  - record: resource:nvdp_capacity:sum
    expr: sum by (resource) (nvdp_resource_capacity)
  - record: resource:nvdp_healthy:sum
    expr: sum by (resource) (nvdp_resource_healthy)
  - record: resource_namespace:nvdp_allocated:sum
    expr: sum by (resource, namespace) (nvdp_resource_allocated)
  - record: resource:nvdp_allocated:sum
    expr: sum by (resource) (nvdp_resource_allocated) or 0 * sum by (resource) (nvdp_resource_capacity)
  - record: resource:nvdp_free:sum
    expr: |
      sum by (resource) (
        clamp_min(
          sum by (instance, resource) (nvdp_resource_healthy) - sum by (instance, resource) (nvdp_resource_allocated),
          0
        )
        or sum by (instance, resource) (nvdp_resource_healthy)
      )
- name: nvdp.alerts
  rules:
  - alert: NvdpGpuWithdrawn
    # Without `reason`, so that a second cause does not restart the wait.
    expr: min by (node, UUID, device) (nvdp_gpu_healthy) == 0
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.device }} on {{ $labels.node }} is withdrawn; `nvdp status` says why"
  - alert: NvdpGpuUnreadable
    expr: max by (node, index) (nvdp_gpu_unreadable) == 1
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "GPU {{ $labels.index }} on {{ $labels.node }} has not answered since nvdp started"
  - alert: NvdpResourceUnregistered
    expr: min by (node, resource) (nvdp_resource_registered) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "the kubelet on {{ $labels.node }} does not have {{ $labels.resource }}"
  - alert: NvdpConfigRejected
    expr: max by (node) (nvdp_config_stale) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} serves its last good config; `nvdp status` says what is wrong with the new one"
  - alert: NvdpHandOverStuck
    expr: count by (node, resource) (nvdp_gpu_waiting == 1)
    for: 6h
    labels: {severity: info}
    annotations:
      summary: "{{ $value }} waiting to become {{ $labels.resource }} on {{ $labels.node }}; `nvdp status` names the pods"
  - alert: NvdpGpuResetRequired
    expr: max by (node, UUID) (nvdp_gpu_reset_required) == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.UUID }} on {{ $labels.node }} needs a reset or reboot for its MIG mode"

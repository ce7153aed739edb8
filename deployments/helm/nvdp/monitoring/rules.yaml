# A Prometheus rule file. The chart installs it as a PrometheusRule with metrics.rules.enabled.
# The labels `node` and `container` come from the scrape, and the chart's PodMonitor adds them. With a
# scrape of your own, add `node` and call the job nvdp. The kube_* series are kube-state-metrics'.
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
  # These count cards, of which a replica or a MIG slice is a part, whatever names the cards have.
  - record: model:nvdp_cards:sum
    expr: sum by (model) (nvdp_gpu_cards)
  - record: model:nvdp_free_cards:sum
    expr: |
      sum by (model) (
        (
          clamp_min(nvdp_gpu_cards - on (instance, device) group_left sum by (instance, device) (nvdp_container_gpu_held_cards), 0)
          or on (instance, device) nvdp_gpu_cards
        )
        and on (instance, device) nvdp_gpu_info{state="offered"}
      )
      or 0 * model:nvdp_cards:sum
  - record: namespace_model:nvdp_held_cards:sum
    expr: sum by (namespace, model) (nvdp_container_gpu_held_cards)
  - record: namespace_model:nvdp_worked_cards:sum
    expr: sum by (namespace, model) (nvdp_container_gpu_utilization_ratio * on (instance, device) group_left nvdp_gpu_cards)
  # One reading a minute, whatever the interval of the rules.
  - record: namespace_model:nvdp_held_card_hours:1d
    expr: sum_over_time(namespace_model:nvdp_held_cards:sum[1d:1m]) / 60
  - record: namespace_model:nvdp_worked_card_hours:1d
    expr: sum_over_time(namespace_model:nvdp_worked_cards:sum[1d:1m]) / 60
- name: nvdp.alerts
  rules:
  - alert: NvdpDown
    expr: max by (node) (up{container="nvdp"} or up{job="nvdp"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "nvdp on {{ $labels.node }} does not answer, so no new GPU pod may be able to start there"
  - alert: NvdpCrashLooping
    # At its longest back-off, a container restarts every five minutes.
    expr: max by (namespace, pod) (increase(kube_pod_container_status_restarts_total{container="nvdp"}[20m])) > 2.5
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps restarting; `kubectl describe pod` shows why it ended"
  - alert: NvdpMissing
    # A GPU node has a GPU label or resource, or had nvdp in the last day and still exists.
    expr: |
      group by (node) (
        kube_node_labels{label_nvidia_com_gpu_present="true"}
        or kube_node_labels{label_feature_node_kubernetes_io_pci_10de_present="true"}
        or kube_node_status_capacity{resource=~"nvidia_com_(gpu|mig).*"}
        or kube_node_info and on (node) last_over_time(nvdp_build_info[1d])
      )
      unless on (node) (up{container="nvdp"} or up{job="nvdp"})
    for: 15m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.node }} has GPUs but no nvdp; check the DaemonSet's affinity and tolerations"
  - alert: NvdpControllerAbsent
    # An install may have no controller, so one counts as absent if it ran in the last day or has a Deployment.
    expr: |
      group(
        last_over_time(nvdp_controller_build_info[1d])
        or kube_deployment_status_replicas_available{deployment=~".*(nvdp|nvidia-device-plugin).*controller"} == 0
      )
      unless group(nvdp_controller_build_info)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "no replica of nvdp's controller answers, so new pods get no model and nobody is evicted"
  - alert: NvdpEvictionHeld
    expr: max(nvdp_controller_eviction_brake) == 1
    labels: {severity: critical}
    annotations:
      summary: "so many GPUs have failed at once that nvdp evicts nobody; see `nvdp status --cluster`"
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
  - alert: NvdpGpuCheckFailed
    expr: max by (node, check, pci) (nvdp_gpu_check_failed) == 1
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "the GPU at {{ $labels.pci }} on {{ $labels.node }} fails the check {{ $labels.check }}; `nvdp status` says how"
  - alert: NvdpGpuThrottled
    expr: max by (node, UUID, cause) (nvdp_gpu_throttled) == 1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.UUID }} on {{ $labels.node }} is slowed down ({{ $labels.cause }}); check its power and cooling"
  - alert: NvdpHolderIdle
    # A card whose work cannot be seen counts as idle for no time.
    expr: |
      min by (node, namespace, pod, container) (
        (nvdp_container_gpu_idle_seconds and nvdp_container_gpu_held_cards) or 0 * nvdp_container_gpu_held_cards
      ) > 2 * 3600
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds a GPU, and has done no work for {{ $value | humanizeDuration }}"
  - alert: NvdpUnclaimedUse
    expr: max by (node, namespace, pod, container) (nvdp_container_gpu_unclaimed) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} is on a GPU of {{ $labels.node }} that it was not given"
  - alert: NvdpOverShare
    expr: max by (node, namespace, pod, container) (nvdp_container_gpu_over_share) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than its share; `nvdp top` says how much"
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
      summary: "{{ $labels.UUID }} on {{ $labels.node }} needs a reset or a reboot; `nvdp status` says why"
  - alert: NvdpFenceStuck
    expr: max by (node, resource) (nvdp_fence_closed) == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "the fence has kept new pods from {{ $labels.resource }} on {{ $labels.node }} for 15 minutes"
  - alert: NvdpFenceGaveUp
    expr: sum by (node, outcome) (increase(nvdp_fences_total{outcome!="drained"}[30m])) > 0
    labels: {severity: warning}
    annotations:
      summary: "a change on {{ $labels.node }} went ahead unfenced ({{ $labels.outcome }}), so pods may have failed"
  - alert: NvdpApiErrors
    # A conflict and an expired watch are routine.
    expr: sum by (node, code) (increase(nvdp_api_errors_total{code!~"409|410"}[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "nvdp on {{ $labels.node }} keeps failing to call the API server ({{ $labels.code }}); its log says why"

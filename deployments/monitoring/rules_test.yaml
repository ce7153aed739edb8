# promtool test rules rules_test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
group_eval_order: [nvdp.usage, nvdp.alerts]
tests:
- name: a pod on a withdrawn GPU takes nothing from the free GPUs of another node
  interval: 1m
  input_series:
  - {series: 'nvdp_resource_capacity{instance="a",resource="a100"}', values: 4x5}
  - {series: 'nvdp_resource_healthy{instance="a",resource="a100"}', values: 4x5}
  - {series: 'nvdp_resource_allocated{instance="a",resource="a100",namespace="x"}', values: 1x5}
  - {series: 'nvdp_resource_capacity{instance="b",resource="a100"}', values: 1x5}
  - {series: 'nvdp_resource_healthy{instance="b",resource="a100"}', values: 0x5}
  - {series: 'nvdp_resource_allocated{instance="b",resource="a100",namespace="x"}', values: 1x5}
  - {series: 'nvdp_resource_capacity{instance="b",resource="t4"}', values: 6x5}
  - {series: 'nvdp_resource_healthy{instance="b",resource="t4"}', values: 6x5}
  promql_expr_test:
  - expr: '{__name__=~"resource.*"}'
    eval_time: 2m
    exp_samples:
    - {labels: 'resource:nvdp_capacity:sum{resource="a100"}', value: 5}
    - {labels: 'resource:nvdp_healthy:sum{resource="a100"}', value: 4}
    - {labels: 'resource:nvdp_allocated:sum{resource="a100"}', value: 2}
    - {labels: 'resource:nvdp_free:sum{resource="a100"}', value: 3}
    - {labels: 'resource_namespace:nvdp_allocated:sum{resource="a100",namespace="x"}', value: 2}
    - {labels: 'resource:nvdp_capacity:sum{resource="t4"}', value: 6}
    - {labels: 'resource:nvdp_healthy:sum{resource="t4"}', value: 6}
    - {labels: 'resource:nvdp_allocated:sum{resource="t4"}', value: 0}
    - {labels: 'resource:nvdp_free:sum{resource="t4"}', value: 6}

- name: each alert waits, then fires for what is wrong and not for what is fine
  interval: 1m
  input_series:
  - {series: 'nvdp_gpu_healthy{node="a",UUID="GPU-1",device="GPU-1",reason="XID 79"}', values: 0x400}
  - {series: 'nvdp_gpu_healthy{node="a",UUID="GPU-2",device="GPU-2"}', values: 1x400}
  - {series: 'nvdp_gpu_unreadable{node="a",index="3"}', values: 1x400}
  - {series: 'nvdp_gpu_check_failed{node="a",check="missingGpu",pci="0000:a3:00.0"}', values: 1x400}
  - {series: 'nvdp_gpu_check_failed{node="a",check="fabric",UUID="GPU-2",pci="0000:a2:00.0"}', values: 1x400}
  - {series: 'nvdp_gpu_check_failed{node="b",check="fabric",UUID="GPU-5",pci="0000:a2:00.0"}', values: 1 1 stale}
  - {series: 'nvdp_resource_registered{node="a",resource="t4"}', values: 0x400}
  - {series: 'nvdp_resource_registered{node="b",resource="t4"}', values: 1x400}
  - {series: 'nvdp_config_stale{node="a"}', values: 1x400}
  - {series: 'nvdp_config_stale{node="b"}', values: 0x400}
  - {series: 'nvdp_gpu_waiting{node="a",device="GPU-2",resource="t4"}', values: 1x400}
  - {series: 'nvdp_gpu_waiting{node="a",device="GPU-1",resource="t4"}', values: 0x400}
  - {series: 'nvdp_gpu_reset_required{node="a",UUID="GPU-1"}', values: 0x400}
  - {series: 'nvdp_gpu_reset_required{node="a",UUID="GPU-2"}', values: 1x400}
  promql_expr_test:
  - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: []}
  alert_rule_test:
  - alertname: NvdpGpuWithdrawn
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: warning, node: a, UUID: GPU-1, device: GPU-1}
      exp_annotations: {summary: "GPU-1 on a is withdrawn; `nvdp status` says why"}
  - alertname: NvdpGpuUnreadable
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: warning, node: a, index: "3"}
      exp_annotations: {summary: GPU 3 on a has not answered since nvdp started}
  - alertname: NvdpGpuCheckFailed
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: warning, node: a, check: missingGpu, pci: "0000:a3:00.0"}
      exp_annotations: {summary: "the GPU at 0000:a3:00.0 on a fails the check missingGpu; `nvdp status` says how"}
    - exp_labels: {severity: warning, node: a, check: fabric, pci: "0000:a2:00.0"}
      exp_annotations: {summary: "the GPU at 0000:a2:00.0 on a fails the check fabric; `nvdp status` says how"}
  - alertname: NvdpResourceUnregistered
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: critical, node: a, resource: t4}
      exp_annotations: {summary: the kubelet on a does not have t4}
  - alertname: NvdpConfigRejected
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning, node: a}
      exp_annotations: {summary: "a serves its last good config; `nvdp status` says what is wrong with the new one"}
  - {alertname: NvdpHandOverStuck, eval_time: 5h, exp_alerts: []}
  - alertname: NvdpHandOverStuck
    eval_time: 6h1m
    exp_alerts:
    - exp_labels: {severity: info, node: a, resource: t4}
      exp_annotations: {summary: "1 waiting to become t4 on a; `nvdp status` names the pods"}
  - alertname: NvdpGpuResetRequired
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, node: a, UUID: GPU-2}
      exp_annotations: {summary: GPU-2 on a needs a reset or reboot for its MIG mode}

- name: nvdp is down, crash-looping or missing, and a restart or a node without GPUs is none of these
  interval: 1m
  input_series:
  - {series: 'up{container="nvdp",node="fine"}', values: 1x40}
  - {series: 'up{container="nvdp",node="down"}', values: 0x40}
  - {series: 'up{job="nvdp",node="down-own-scrape"}', values: 0x40}
  - {series: 'up{container="nvdp",node="restarted"}', values: 1x16 0 0 0 1x20}
  - {series: 'up{container="other",node="fine"}', values: 0x40}
  - {series: 'kube_pod_container_status_restarts_total{container="nvdp",namespace="gpu",pod="loop"}', values: 7x4 8x4 9x4 10x4 11x4 12x4}
  - {series: 'kube_pod_container_status_restarts_total{container="nvdp",namespace="gpu",pod="once"}', values: 7x9 8x30}
  - {series: 'kube_node_status_capacity{node="fine",resource="nvidia_com_gpu"}', values: 8x40}
  - {series: 'kube_node_status_capacity{node="down",resource="nvidia_com_gpu"}', values: 8x40}
  - {series: 'kube_node_status_capacity{node="emptied",resource="nvidia_com_gpu"}', values: 0x40}
  - {series: 'kube_node_status_capacity{node="no-gpu",resource="nvidia_com_hostdev"}', values: 8x40}
  - {series: 'kube_node_labels{node="new",label_nvidia_com_gpu_present="true"}', values: 1x40}
  - {series: 'kube_node_info{node="no-gpu"}', values: 1x40}
  - {series: 'kube_node_info{node="renamed"}', values: 1x40}
  - {series: 'nvdp_build_info{node="renamed"}', values: 1 stale}
  - {series: 'nvdp_build_info{node="scaled-away"}', values: 1 stale}
  promql_expr_test:
  - expr: count by (alertname, node, pod) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="NvdpDown",node="down"}', value: 1}
    - {labels: '{alertname="NvdpDown",node="down-own-scrape"}', value: 1}
    - {labels: '{alertname="NvdpCrashLooping",pod="loop"}', value: 1}
    - {labels: '{alertname="NvdpMissing",node="emptied"}', value: 1}
    - {labels: '{alertname="NvdpMissing",node="new"}', value: 1}
    - {labels: '{alertname="NvdpMissing",node="renamed"}', value: 1}

- name: the fence and the API server alert for lasting trouble, and not for routine
  interval: 1m
  input_series:
  - {series: 'nvdp_fence_closed{node="stuck",resource="t4"}', values: 1x40}
  - {series: 'nvdp_fence_closed{node="fine",resource="t4"}', values: 0x18 1 1 0x20}
  - {series: 'nvdp_fences_total{node="fine",outcome="drained"}', values: 0+1x40}
  - {series: 'nvdp_fences_total{node="fine",outcome="timeout"}', values: 3x40}
  - {series: 'nvdp_fences_total{node="late",outcome="timeout"}', values: 0x9 1x30}
  - {series: 'nvdp_api_errors_total{node="denied",code="403"}', values: 0+1x40}
  - {series: 'nvdp_api_errors_total{node="fine",code="410"}', values: 0+1x40}
  - {series: 'nvdp_api_errors_total{node="fine",code="429"}', values: 0x2 5x37}
  promql_expr_test:
  - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="NvdpFenceStuck",node="stuck"}', value: 1}
    - {labels: '{alertname="NvdpFenceGaveUp",node="late"}', value: 1}
    - {labels: '{alertname="NvdpApiErrors",node="denied"}', value: 1}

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
      exp_annotations: {summary: GPU-2 on a needs a reset or a reboot; `nvdp status` says why}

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

- name: cards count by model under one name, and their hours by namespace
  interval: 1m
  input_series:
  - {series: 'nvdp_gpu_cards{instance="a",namespace="nvdp",device="GPU-1",model="a100"}', values: 1x200}
  - {series: 'nvdp_gpu_cards{instance="a",namespace="nvdp",device="GPU-2",model="a100"}', values: 1x200}
  - {series: 'nvdp_gpu_cards{instance="a",namespace="nvdp",device="MIG-3",model="a100"}', values: 0.5x200}
  - {series: 'nvdp_gpu_cards{instance="b",namespace="nvdp",device="GPU-4",model="t4"}', values: 1x200}
  - {series: 'nvdp_gpu_info{instance="a",device="GPU-1",state="offered"}', values: 1x200}
  - {series: 'nvdp_gpu_info{instance="a",device="GPU-2",state="offered"}', values: 1x200}
  - {series: 'nvdp_gpu_info{instance="a",device="MIG-3",state="offered"}', values: 1x200}
  - {series: 'nvdp_gpu_info{instance="b",device="GPU-4",state="unhealthy"}', values: 1x200}
  # A quarter of a card for one hour, and half a card for two, at half of its speed.
  - {series: 'nvdp_container_gpu_held_cards{instance="a",namespace="x",pod="p",device="GPU-1",model="a100"}', values: _x121 0.25x59}
  - {series: 'nvdp_container_gpu_utilization_ratio{instance="a",namespace="x",pod="p",device="GPU-1",model="a100"}', values: _x121 0x59}
  - {series: 'nvdp_container_gpu_held_cards{instance="a",namespace="y",pod="q",device="MIG-3",model="a100"}', values: _x10 0.5x119 stale}
  - {series: 'nvdp_container_gpu_utilization_ratio{instance="a",namespace="y",pod="q",device="MIG-3",model="a100"}', values: _x10 0.5x119 stale}
  promql_expr_test:
  - expr: '{__name__=~"model:.*|.*card_hours:1d"}'
    eval_time: 3h
    exp_samples:
    - {labels: 'model:nvdp_cards:sum{model="a100"}', value: 2.5}
    - {labels: 'model:nvdp_cards:sum{model="t4"}', value: 1}
    - {labels: 'model:nvdp_free_cards:sum{model="a100"}', value: 2.25}
    - {labels: 'model:nvdp_free_cards:sum{model="t4"}', value: 0}
    - {labels: 'namespace_model:nvdp_held_card_hours:1d{namespace="x",model="a100"}', value: 0.25}
    - {labels: 'namespace_model:nvdp_worked_card_hours:1d{namespace="x",model="a100"}', value: 0}
    - {labels: 'namespace_model:nvdp_held_card_hours:1d{namespace="y",model="a100"}', value: 1}
    - {labels: 'namespace_model:nvdp_worked_card_hours:1d{namespace="y",model="a100"}', value: 0.5}

- name: a holder is idle only if every card of it is known to be
  interval: 1m
  input_series:
  - {series: 'nvdp_container_gpu_held_cards{node="a",namespace="x",pod="asleep",device="1"}', values: 1x200}
  - {series: 'nvdp_container_gpu_idle_seconds{node="a",namespace="x",pod="asleep",device="1"}', values: 0+60x200}
  - {series: 'nvdp_container_gpu_held_cards{node="a",namespace="x",pod="half-busy",device="2"}', values: 1x200}
  - {series: 'nvdp_container_gpu_idle_seconds{node="a",namespace="x",pod="half-busy",device="2"}', values: 0+60x200}
  - {series: 'nvdp_container_gpu_held_cards{node="a",namespace="x",pod="half-busy",device="3"}', values: 1x200}
  - {series: 'nvdp_container_gpu_idle_seconds{node="a",namespace="x",pod="half-busy",device="3"}', values: 0x200}
  - {series: 'nvdp_container_gpu_held_cards{node="a",namespace="x",pod="half-seen",device="4"}', values: 1x200}
  - {series: 'nvdp_container_gpu_idle_seconds{node="a",namespace="x",pod="half-seen",device="4"}', values: 0+60x200}
  - {series: 'nvdp_container_gpu_held_cards{node="a",namespace="x",pod="half-seen",device="5"}', values: 1x200}
  - {series: 'nvdp_container_gpu_idle_seconds{node="a",namespace="x",pod="no-holder",device="1"}', values: 0+60x200}
  alert_rule_test:
  - {eval_time: 2h, alertname: NvdpHolderIdle, exp_alerts: []}
  - eval_time: 3h
    alertname: NvdpHolderIdle
    exp_alerts:
    - exp_labels: {severity: info, node: a, namespace: x, pod: asleep}
      exp_annotations: {summary: "x/asleep holds a GPU, and has done no work for 3h 0m 0s"}

- name: a throttled card, use with no claim and use over a share alert only when they last
  interval: 1m
  input_series:
  - {series: 'nvdp_gpu_throttled{node="a",UUID="GPU-1",cause="powerBrake"}', values: 1x20}
  - {series: 'nvdp_gpu_throttled{node="a",UUID="GPU-1",cause="hardwareThermal"}', values: 1 1 0x18}
  - {series: 'nvdp_container_gpu_unclaimed{node="a",namespace="x",pod="stowaway"}', values: 1x20}
  - {series: 'nvdp_container_gpu_over_share{node="a",namespace="x",pod="greedy"}', values: 1x20}
  - {series: 'nvdp_container_gpu_over_share{node="a",namespace="x",pod="modest"}', values: 0x20}
  promql_expr_test:
  - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
  alert_rule_test:
  - eval_time: 11m
    alertname: NvdpGpuThrottled
    exp_alerts:
    - exp_labels: {severity: warning, node: a, UUID: GPU-1, cause: powerBrake}
      exp_annotations: {summary: "GPU-1 on a is slowed down (powerBrake); check its power and cooling"}
  - eval_time: 6m
    alertname: NvdpUnclaimedUse
    exp_alerts:
    - exp_labels: {severity: warning, node: a, namespace: x, pod: stowaway}
      exp_annotations: {summary: "x/stowaway is on a GPU of a that it was not given"}
  - eval_time: 6m
    alertname: NvdpOverShare
    exp_alerts:
    - exp_labels: {severity: warning, node: a, namespace: x, pod: greedy}
      exp_annotations: {summary: "x/greedy uses more GPU memory than its share; `nvdp top` says how much"}

- name: the controller is absent once its last replica has gone, and either replica shows the brake
  interval: 1m
  input_series:
  - {series: 'nvdp_controller_build_info{instance="a"}', values: 1x5 stale}
  - {series: 'nvdp_controller_build_info{instance="b"}', values: 1x20 stale}
  - {series: 'nvdp_controller_eviction_brake{instance="a"}', values: 0x5 stale}
  - {series: 'nvdp_controller_eviction_brake{instance="b"}', values: 0 0 1 1 0x16 stale}
  alert_rule_test:
  - {eval_time: 1m, alertname: NvdpEvictionHeld, exp_alerts: []}
  - eval_time: 2m
    alertname: NvdpEvictionHeld
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "so many GPUs have failed at once that nvdp evicts nobody; see `nvdp status --cluster`"}
  - {eval_time: 24m, alertname: NvdpControllerAbsent, exp_alerts: []}
  - &absent
    eval_time: 27m
    alertname: NvdpControllerAbsent
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "no replica of nvdp's controller answers, so new pods get no model and nobody is evicted"}

- name: a controller that has never started is absent too
  interval: 1m
  input_series:
  - {series: 'kube_deployment_status_replicas_available{deployment="gpus-nvidia-device-plugin-controller"}', values: 0x30}
  alert_rule_test: [*absent]

# Every GPU keeps nvidia.com/gpu, and is also offered by its model, its class and its size.
# On 8xa100: gpu=8 gpu-a100=8 gpu-large=8
# On 8xh100: gpu=8 gpu-h100=8 gpu-large=8 gpu-80gb=8
version: v1
resources:
  aliases:
  - "gpu-{model}"
  - {name: gpu-large, patterns: ["*A100*", "*H100*"]}
  - {name: gpu-80gb, minMemory: 80GB}

# One name for the 4090, the usual one for the rest, and time-sliced replicas of both.
# On workstation: gpu-rtx4090=10 gpu=20
version: v1
resources:
  gpus:
  - {pattern: "*RTX*4090*", name: gpu-rtx4090}
sharing:
  timeSlicing:
    resources:
    - {name: nvidia.com/gpu-rtx4090, replicas: 10}
    - {name: nvidia.com/gpu, replicas: 20}

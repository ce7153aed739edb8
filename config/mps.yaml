# MPS on one model, time-slicing on another.
# On a100-t4: gpu-a100=8 gpu-t4=12
version: v1
resources:
  defaultGpuName: "gpu-{model}"
sharing:
  mps:
    resources:
    - {name: gpu-a100, replicas: 4}
  timeSlicing:
    resources:
    - {name: gpu-t4, replicas: 2}

# Two T4s are shared for development, and the last is left to the host.
# On a100-t4: gpu-a100=2 gpu-t4=3 gpu-dev=8
version: v1
resources:
  defaultGpuName: "gpu-{model}"
  ignore: [7]
sharing:
  timeSlicing:
    failRequestsGreaterThanOne: true
    resources:
    - {name: gpu-t4, devices: 2, rename: gpu-dev, replicas: 4}

# Every model under a name of its own, with no list of models to keep.
# On a100-t4: gpu-a100=2 gpu-t4=6
version: v1
resources:
  defaultGpuName: "gpu-{model}"

# One file for a fleet: each model is cut into equal slices, offered as nvidia.com/gpu.
# On 8xa100: gpu=56
# On 8xh100: gpu=32
version: v1
flags:
  migStrategy: single
partitioning:
  mig:
    a100.40gb: 7
    h100.80gb: 4

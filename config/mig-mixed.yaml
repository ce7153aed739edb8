# Slices of several sizes beside whole GPUs.
# On a100-t4: mig-3g.20gb=2 mig-2g.10gb=2 mig-small=4 gpu=6
version: v1
flags:
  migStrategy: mixed
resources:
  mig:
  - {pattern: "1g.*", name: mig-small}
partitioning:
  mig:
    "*A100*": {3g.20gb: 1, 2g.10gb: 1, 1g.5gb: 2}

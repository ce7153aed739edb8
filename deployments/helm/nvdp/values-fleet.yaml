# What a fleet adds to the defaults: the controller may remove pods, so that workloads recover unaided.
recovery:
  evict: true  # a pod leaves a faulty GPU
  deleteRejected: true  # a pod that the kubelet has rejected is replaced

# Unlike the default alias, this one stays beside a config's own names and aliases.
aliases: ["gpu-{model}"]

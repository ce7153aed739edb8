# A container gets the GPUs that the kubelet gave it, and no others.
#
# No admission policy can see an image's own NVIDIA_VISIBLE_DEVICES=all, or a variable from envFrom.
# So first set these in /etc/nvidia-container-runtime/config.toml on every GPU node:
#
#   accept-nvidia-visible-devices-envvar-when-unprivileged = false
#   accept-nvidia-visible-devices-as-volume-mounts = true
#   [features]
#   ignore-imex-channel-requests = true
#
# The last one leaves imex.domains working, and stops imex.channelIDs unless passDeviceSpecs is on.
# A container that was admitted under envvar loses its GPUs at its next restart.
deviceListStrategy: volume-mounts
admission:
  denyDeviceVariables:
    enabled: true

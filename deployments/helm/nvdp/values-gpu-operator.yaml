# Beside a GPU Operator whose own devicePlugin.enabled is false. Install into its namespace.
gpuOperator:
  enabled: true
runtimeClassName: nvidia
nvidiaDriverRoot: /run/nvidia/driver  # "/" if the driver is installed on the host
deviceListStrategy: cdi-cri  # envvar before Operator 25.10
cdi:
  nvidiaHookPath: /usr/local/nvidia/toolkit/nvidia-cdi-hook

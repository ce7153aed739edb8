# Beside a GPU Operator whose own devicePlugin.enabled is false. Install into its namespace.
# nvdp takes the driver's root from the Operator, whether the driver runs in a container or on the host.
gpuOperator:
  enabled: true
runtimeClassName: nvidia  # left out in the Operator's NRI mode; with `helm template` or Argo CD, set null there
deviceListStrategy: cdi-cri  # envvar before Operator 25.10
cdi:
  nvidiaHookPath: /usr/local/nvidia/toolkit/nvidia-cdi-hook

# The Operator's defaults, which differ from the stock chart's.
migStrategy: single  # the Operator's mig.strategy
compatWithCPUManager: true  # it always passes device specs
config:
  fallbackStrategies: [empty]  # a node with no label gets no config, unless config.default is set
# It also turns on GDRCopy, GDS and MOFED wherever their modules are loaded. If yours are, set
# gdrcopyEnabled, gdsEnabled or mofedEnabled.

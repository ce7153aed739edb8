# Values for the GPU Operator's own chart, which make nvdp's image its device plugin.
devicePlugin:
  repository: localhost  # none is published: see docs/deployment.md
  image: nvdp
  version: 0.3.0
  env:  # Helm replaces a list, so add the variables that you set already
  # The Operator's pod has no folder for nvdp's state. This one is the host's /run/nvidia/mps/nvdp.
  - {name: STATE_DIR, value: /mps/nvdp}
  # It reaches the kubelet's list of pods only through the host's root.
  - {name: POD_RESOURCES_SOCKET, value: /host/var/lib/kubelet/pod-resources/kubelet.sock}

# What deployments/static/nvdp.yaml is rendered with. The name and selector are those of the stock plugin's static
# manifest, so applying one over the other is a rolling update.
fullnameOverride: nvidia-device-plugin-daemonset
selectorLabelsOverride:
  name: nvidia-device-plugin-ds
affinity: null
failOnInitError: false
config:
  map:
    config.yaml: |
      version: v1

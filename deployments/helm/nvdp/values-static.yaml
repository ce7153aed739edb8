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
# The config is edited in the manifest, and may come to give real names such as gpu-a100. This way the daemon has
# the default alias, and the policies do not count on it.
extraEnv:
- {name: DEFAULT_ALIAS, value: "gpu-{model}"}
# Only Helm and Argo CD wait for a hook.
preflight:
  enabled: false

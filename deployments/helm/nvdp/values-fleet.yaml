# What a fleet should have. It needs Kubernetes 1.30 or later, and docs/migration.md turns it on step by step.

# Each node also offers its GPUs under their model's name, such as nvidia.com/gpu-a100.
aliases: ["gpu-{model}"]

admission:
  # A pod may ask for the model's name alone, and gets nvidia.com/gpu added.
  aliases:
    enabled: true
  # A namespace whose quota came from `nvdp quota` may ask only for what that quota lists.
  # With --assign, a pod that names no model is given one of them.
  closedQuotas:
    enabled: true

# A planned change fails no pod.
fence:
  enabled: true
# kubectl and `nvdp status --cluster` show every GPU's state.
status:
  enabled: true
# A bad config fails `helm install` or `helm upgrade` before anything changes.
preflight:
  enabled: true

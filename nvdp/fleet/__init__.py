"""Questions about a whole cluster, answered from API objects with no I/O."""

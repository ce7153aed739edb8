"""A node and a kubelet that exist only in memory, so that nvdp can be shown and tested with no GPU."""

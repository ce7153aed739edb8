"""This package holds a node and a kubelet that exist only in memory, so that nvdp can run with no GPU."""

"""This package talks to the kubelet: it serves and registers each resource, and reads who holds what."""

"""This package holds what nvdp knows of Kubernetes: its objects, nvdp's annotations, and the client."""

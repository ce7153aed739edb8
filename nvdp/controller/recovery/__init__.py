"""This package evicts the pods that their nodes name, and deletes those that a kubelet has rejected."""

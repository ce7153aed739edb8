"""This package evicts the pods of a faulty GPU, and deletes those that the kubelet has rejected."""

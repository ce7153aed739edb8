"""This package finds why a pod has no working GPU."""

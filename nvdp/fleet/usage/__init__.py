"""This package counts who holds a cluster's GPUs."""

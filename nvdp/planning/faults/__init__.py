"""This package decides which GPUs and slices are faulty."""

"""This package works out which GPUs a cluster's nodes have, and under which names."""

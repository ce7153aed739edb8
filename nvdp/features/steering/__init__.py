"""This package gives a pod the card that it names, on a node with two models."""

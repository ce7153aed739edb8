"""This package builds the parts of `nvdp serve`, and runs the reconciler over them."""

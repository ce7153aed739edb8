"""This package is `nvdp controller`, which makes the decisions that need a view of the whole fleet."""

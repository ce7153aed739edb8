"""This package finds the configs in the files that users keep them in, such as chart values."""

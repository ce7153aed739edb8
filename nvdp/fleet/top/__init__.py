"""This package says what each container really uses of its GPUs, from what the daemons have measured."""

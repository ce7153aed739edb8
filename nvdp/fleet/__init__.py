"""This package answers questions about a whole cluster from its API objects. It does no I/O."""

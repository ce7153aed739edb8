"""This package turns the text of a config into frozen settings. It does no I/O."""

"""This package publishes the daemon's state as Node conditions, an annotation and Events."""

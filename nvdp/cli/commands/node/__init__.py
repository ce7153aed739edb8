"""This package holds the commands that are about one node."""

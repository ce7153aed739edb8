"""This package holds the commands, one to a file."""

"""This package holds the commands, one to a file, and all rendering for people."""

"""This package holds the commands that ask the API server about a whole cluster."""

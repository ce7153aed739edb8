"""This package holds the daemon's features that use the API server. None imports another."""

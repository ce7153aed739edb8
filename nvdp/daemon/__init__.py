"""The supervisor and what wakes it."""

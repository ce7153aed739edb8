"""This package decides which model a new pod gets, and what the quotas make of it."""

"""This package knows the shapes of MIG: the names of the profiles, and where an instance fits."""

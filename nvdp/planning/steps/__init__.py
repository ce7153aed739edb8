"""This package holds the steps of plan(), which hand a `draft` on to each other.

They run in this order: partitioning, naming, near_misses, sharing, mps (its rules), imex, handover,
mps (its daemons), aliases.
"""

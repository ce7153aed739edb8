"""This package tells people and monitoring what the daemon does: logs, metrics, labels and status.

It reads only the last View, so a report never waits on the driver or the kubelet. Tables for people are
drawn in `nvdp.cli`.
"""

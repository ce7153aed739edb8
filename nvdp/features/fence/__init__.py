"""This package decides when devices may be withdrawn without failing a pod, and tells the scheduler."""

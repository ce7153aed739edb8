"""Tests that need only `helm template`. They run with no cluster."""

"""This package writes a namespace's GPU limits, and finds what those in place really limit."""

"""This package foresees what a config would do to a fleet."""

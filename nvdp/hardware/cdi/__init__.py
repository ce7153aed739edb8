"""This package finds the CDI name of each device, and has the missing specs written."""

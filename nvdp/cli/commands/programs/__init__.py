"""This package holds the commands that run until they are stopped, and the demo."""

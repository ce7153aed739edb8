"""This package follows the config on disk, and decides which one is in force."""

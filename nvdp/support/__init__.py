"""This package holds the small tools that know nothing of GPUs, so that every layer may use them."""

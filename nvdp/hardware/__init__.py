"""Everything that touches the GPUs and their driver, and a simulated node in their place."""

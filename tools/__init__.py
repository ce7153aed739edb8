"""These programs measure, stress and document nvdp. They are not installed with it."""

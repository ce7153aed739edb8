"""`make fuzz` gives generated input to everything that nvdp reads from outside, and looks for a traceback."""

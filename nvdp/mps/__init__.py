"""The second program, `nvdp mps-daemon`, and the two files through which the plugin talks to it."""

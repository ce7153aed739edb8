"""Generated from api/ by `make stubs`."""

"""This makes `python -m nvdp` the same as `nvdp`."""

from nvdp.cli.main import main

main()

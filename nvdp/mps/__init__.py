"""This package is nvdp's second program, `nvdp mps-daemon`, which runs NVIDIA's MPS control daemons.

It is a process of its own because ending a control daemon ends every client, and the plugin must be free
to restart. The plugin imports only `shared_files`, to write its orders and read the report. Import nothing
here, so that the plugin never loads NVML.
"""

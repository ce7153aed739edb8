"""This package is nvdp's second program, `nvdp mps-daemon`, which runs NVIDIA's MPS control daemons.

It is a process of its own because ending a control daemon ends every client, and the plugin must be free
to restart. `files` is all that the plugin imports: it writes its orders there and reads the report.
`controller` makes the daemons match the orders, `control` drives one of them, and `shared_memory` prepares
the /dev/shm that they share with their clients. Import nothing here, so that the plugin never loads NVML.
"""

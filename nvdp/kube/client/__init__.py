"""This package holds everything that talks to the API server, so that the rest runs without it.

The daemon shares one client, `OwnNode`, and two watches among the node label, the fence and the published
status. The commands list a whole cluster through `api`. Both need the `cluster` extra.
"""

from importlib.util import find_spec

from nvdp.support.errors import MachineError

if find_spec("lightkube") is None:
    raise MachineError(
        "the API server needs nvdp's `cluster` extra; in its checkout, run pip install '.[cluster]'"
    )

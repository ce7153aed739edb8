"""This package holds everything that talks to the API server, so that the rest runs without it.

`api` makes every request. A command gets one from `api.connect`, and a program that runs for long from a
`program.Client`, on which `watch`, `events` and the daemon's `own_node` build. All need the `cluster` extra.
"""

from importlib.util import find_spec

from nvdp.support.errors import MachineError

if find_spec("lightkube") is None:
    raise MachineError(
        "the API server needs nvdp's `cluster` extra; in its checkout, run pip install '.[cluster]'"
    )

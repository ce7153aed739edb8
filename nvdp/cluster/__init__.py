"""Everything that talks to the API server is in this package, so that the rest runs without it.

The daemon shares one client, `OwnNode`, among the node label, the fence and the published status. The
commands list a whole cluster through `api`. Both need the `cluster` extra.
"""

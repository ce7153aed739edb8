"""Everything that talks to the API server. Needs the `cluster` extra."""

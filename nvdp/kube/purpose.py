"""This module names what a request to the API server is for, which its failure must tell the operator."""

from typing import NamedTuple


class Purpose(NamedTuple):
    job: str  # completes "cannot ..."
    chart_value: str  # grants the rights, such as "fence.enabled=true"

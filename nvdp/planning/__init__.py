"""This package makes every decision about one node, as pure functions.

Nothing here reads a file, a socket or a clock, so any decision can be tested, and previewed by `nvdp plan`,
with no GPU. Start with `plan.plan`, which calls the other modules in order.
"""

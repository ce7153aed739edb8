"""The soak finds the faults that show only when many things happen to a busy node at once.

It runs nvdp beside a real kubelet at its default timings, with aliases, the fence and the published status
on. `workload` sends pods, `churn` makes changes and trouble, and the other modules judge the outcome.
"""

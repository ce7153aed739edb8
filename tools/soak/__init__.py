"""The soak finds the faults that show only when many things happen to a busy fleet at once.

It installs the chart, with every switch on, on three nodes at the kubelet's default timings. `workload` sends
pods, `churn` makes changes and trouble, `observer` looks on, and `judge`, `timeline` and `published` decide.
"""

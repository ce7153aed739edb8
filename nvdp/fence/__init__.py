"""This package decides when devices may be withdrawn without failing a pod. It does no I/O.

The scheduler sees a withdrawal up to 10 s late, and every pod that it sends meanwhile fails. So `withdrawals`
finds the names that the next plan takes devices from, and `state` holds those at 0 on the Node until none
of the `bound_pods` awaits them.
"""

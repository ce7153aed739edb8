"""Faults for tests that need one and do not care how it came about."""

from nvdp.planning.faults.fault import Cause, Fault, Kind


def xid_fault(*xids):
    return Fault(tuple(Cause(Kind.XID, xid=xid) for xid in xids))


def in_words(faults):
    return {uuid: str(fault) for uuid, fault in faults.items()}

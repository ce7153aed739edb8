"""This module lays out what runs on one GPU of the stand-in library, as nvml_use.h does."""

import ctypes as c

POWER_BRAKE = 0x80  # one of NVML's reasons for a slower clock


def _ints(names):
    return [(name, c.c_int) for name in names.split()]


class _User(c.Structure):
    _fields_ = _ints("pid mib percent decoder_percent kind slot")


class Use(c.Structure):
    _fields_ = (
        *_ints("clock_events milliwatts has_gpm is_before_volta mps_server sickness"),
        ("users", _User * 16),
    )

    def run(self, pid, mib, percent=0, *, decoder_percent=0, kind=0, slot=-1):
        """Put a process on the GPU or on the MIG slice in that slot, or change what it uses there."""
        pids = [user.pid for user in self.users]
        self.users[pids.index(pid if pid in pids else 0)] = _User(
            pid, mib, percent, decoder_percent, kind, slot
        )

    def end(self, pid):
        self.users[[user.pid for user in self.users].index(pid)] = _User()

"""This module says which of the driver's signs of trouble withdraw a GPU, and which only a reset ends.

A cause is given here as health.json stores it: an XID's number, or the word of its `Kind`.
"""

from nvdp.config.settings import Settings
from nvdp.planning.faults.fault import Cause, Kind

LOST, HUNG = Kind.LOST, Kind.HUNG
SILENCES = (Kind.LOST, Kind.HUNG)
_OTHER_SIGNS = (Kind.ECC, Kind.RECOVERY, Kind.DRAIN)

# The driver's recovery actions. Every other one asks for some kind of reset or reboot.
NO_ACTION = 0
DRAIN_PEER_TRAFFIC = 3
RECOVER_IMEX = 5  # set on every GPU when nvidia-imex dies; the GPUs themselves work

# These sets follow the immediate action in NVIDIA's XID catalogue.
_RESTART_APPLICATION = frozenset(
    (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87)),
        *(88, 89, 94, *range(96, 106), *range(126, 136), 139),
    )
)
_IGNORE = frozenset(
    (14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161)
)
_RESET_OR_REBOOT = frozenset((46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158))
# The catalogue gives no action for these, and the open driver raises them only to report on power smoothing.
_POWER_SMOOTHING = frozenset(range(162, 166))
# 45 follows another error and 154 announces a recovery action, so each is judged by that instead.
_HARMLESS = _RESTART_APPLICATION | _IGNORE | _POWER_SMOOTHING | {45, 154}
# These raise the ECC counter too, and say better how far the damage goes.
MEMORY_XIDS = frozenset((48, 94, 95))
# The application's owner should hear of these. 43 is a program that the driver stopped for its own error.
APPLICATION_XIDS = _RESTART_APPLICATION | {43}


def counts(cause: str, settings: Settings) -> bool:
    """Whether a cause withdraws a GPU under these settings."""
    enabled = set(settings.flags.enabled_checks)
    disabled = set(settings.flags.disabled_checks)
    if cause in SILENCES:
        return True
    if not cause.isdecimal():
        return cause in _OTHER_SIGNS and not are_all_disabled(settings)
    if enabled & {cause, "xids", "all"}:
        return True
    if disabled & {cause, "xids", "all"}:
        return False
    xid = int(cause)
    return xid in settings.fatal_xids or (xid not in settings.ignore_xids and xid not in _HARMLESS)


def are_all_disabled(settings: Settings) -> bool:
    return "all" in settings.flags.disabled_checks and "all" not in settings.flags.enabled_checks


def cause_of_action(action: int | None) -> Kind | None:
    if action in (None, NO_ACTION, RECOVER_IMEX):
        return None
    return Kind.DRAIN if action == DRAIN_PEER_TRAFFIC else Kind.RECOVERY


def is_over(cause: str, action: int | None) -> bool:
    """Whether a GPU that answers with this recovery action is rid of the cause, with no sign of a reset."""
    if cause in SILENCES:
        return True
    # The driver logs some of these without asking for any action, so its silence proves nothing.
    return action in (NO_ACTION, RECOVER_IMEX) and not is_reset_xid(cause)


def is_reset_xid(cause: str) -> bool:
    return cause.isdecimal() and int(cause) in _RESET_OR_REBOOT


def describe(cause: Kind) -> str:
    return str(Cause(cause))

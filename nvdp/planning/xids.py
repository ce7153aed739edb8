"""Which signs of trouble withdraw a GPU."""

from nvdp.config.settings import Settings

LOST, ECC, RECOVERY = "lost", "ecc", "recovery"

# In NVIDIA's XID catalogue these call for restarting the application, or for nothing. 45 follows
# another error and 154 announces a recovery action, so each is judged by that instead.
_HARMLESS = frozenset(
    (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87)),
        *(88, 89, 94, *range(96, 106), *range(126, 136), 139),
        *(37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161),
        *(45, 154),
    )
)
# These raise the ECC counter too, and say better how far the damage goes.
MEMORY_XIDS = frozenset((48, 94, 95))

_DESCRIPTIONS = {
    LOST: "the GPU does not answer",
    ECC: "uncorrectable ECC error",
    RECOVERY: "the driver asks for a reset or reboot",
}


def counts(cause: str, settings: Settings) -> bool:
    """Whether a cause (LOST, ECC, RECOVERY or an XID's number) withdraws a GPU under these settings."""
    enabled, disabled = set(settings.flags.enabled_checks), set(settings.flags.disabled_checks)
    if cause == LOST:
        return True
    if not cause.isdecimal():
        return "all" not in disabled or "all" in enabled
    if enabled & {cause, "xids", "all"}:
        return True
    if disabled & {cause, "xids", "all"}:
        return False
    xid = int(cause)
    return xid in settings.fatal_xids or (xid not in settings.ignore_xids and xid not in _HARMLESS)


def describe(cause: str) -> str:
    return _DESCRIPTIONS.get(cause, f"XID {cause}")

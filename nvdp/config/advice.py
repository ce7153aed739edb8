"""This module says which known key an unknown one was meant to be, or where it belongs."""

from functools import cache

from nvdp.config.fields import Findings, UnknownKey
from nvdp.config.keys import OPEN_SECTIONS, walk
from nvdp.config.settings import KEYS, SECTIONS
from nvdp.support.errors import closest, quoted
from nvdp.support.reasons import ReasonType

UNKNOWN_KEY = ReasonType(
    "UnknownKey",
    "{where}: unknown key {key}; {advice}",
    "A section of rules has a key that nvdp does not know, so the config is refused. Correct or move it.",
)
IGNORED_KEY = ReasonType(
    "IgnoredKey",
    "{where}: unknown key {key} is ignored; {advice}",
    "The key has no effect. At the top level and under `flags` that is only a warning, because newer "
    "releases of the stock plugin add keys there. Correct, move or remove it.",
)
MISSPELT_SECTION = ReasonType(
    "MisspeltSection",
    '{where}: unknown key {key}; did you mean "{section}"?',
    "A top-level key is nearly the name of a section. Ignoring it would drop that whole section, so `plan` "
    "and a live edit refuse it. Only a first start with no last good config goes on, with a warning.",
)

_MOST_ADVISED = 100
_CHART_VALUES = {
    *(
        "config",
        "runtimeclassname",
        "nodeselector",
        "tolerations",
        "affinity",
        "image",
        "nfd",
        "deviceplugin",
    ),
}


def judge_unknown_keys(report: Findings, *, lenient: bool) -> None:
    """Adds an error or a warning for each unknown key."""
    advised = {True: 0, False: 0}
    for unknown in report.unknown_keys:
        is_open = unknown.section in OPEN_SECTIONS
        key = quoted(unknown.key)
        if not lenient and not unknown.section and (section := misspelt_section(unknown.key)):
            report.errors.append(MISSPELT_SECTION(where=unknown.where, key=key, section=section))
        elif advised[is_open] < _MOST_ADVISED:
            advised[is_open] += 1
            reason, reasons = (IGNORED_KEY, report.warnings) if is_open else (UNKNOWN_KEY, report.errors)
            reasons.append(reason(where=unknown.where, key=key, advice=_advice(unknown)))


def misspelt_section(key: str) -> str | None:
    # Keys that start with "x-" or "." hold anchors by convention, and a lost `version` changes nothing.
    if (
        key.lower() in SECTIONS
        or key.startswith(("x-", "."))
        or (home_of(key) and _fold(key) not in SECTIONS)
    ):
        return None
    return closest(key, (section for section in SECTIONS if section != "version"))


def home_of(key: str) -> str | None:
    """Says where a key of that name belongs, if there is one."""
    return _homes().get(_fold(key))


def _advice(unknown: UnknownKey) -> str:
    folded = _fold(unknown.key)
    if folded == "migconfigs":
        return "that is mig-parted's format; nvdp takes layouts under partitioning.mig"
    for known, mistakes in unknown.allowed.items():
        if folded == known.lower() or folded in mistakes:
            return f'did you mean "{known}"?'
    if home := home_of(unknown.key):
        return home
    if not unknown.section and folded in _CHART_VALUES:
        return "that is a chart value, and in chart values the config's own keys belong under config.map"
    if guess := closest(unknown.key, unknown.allowed):
        return f'did you mean "{guess}"?'
    return f"the keys here are {', '.join(unknown.allowed)}"


def _fold(key: str) -> str:
    return key.lower().replace("-", "").replace("_", "")


@cache
def _homes() -> dict[str, str]:
    homes = {section: f'"{section}" belongs at the top level' for section in SECTIONS}
    # Of a name that several sections have, the one in a sharing rule is most often meant.
    for path in sorted((path for path, _ in walk(KEYS)), key=lambda path: not path.startswith("sharing.")):
        while "." in path:
            path, _, name = path.removesuffix("[]").rpartition(".")
            if path.endswith("[]"):
                place = f"in an entry of {path.removesuffix('[]')}"
            else:
                place = (
                    "under sharing.timeSlicing or sharing.mps"
                    if path.startswith("sharing.")
                    else f"under {path}"
                )
            homes.setdefault(name.lower(), f'"{name}" belongs {place}')
    return homes

"""The reader turns one config and the flags that override it into Settings, or into every reason why not."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nvdp.config import advice, conflicts, default_alias, document, name_table
from nvdp.config.fields import Field, Findings
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Choices, Selection
from nvdp.config.keys import Key, Values, locate
from nvdp.config.settings import FLAG_KEYS, KEYS, SECTIONS, Flags, Naming, Settings
from nvdp.config.syntax import Budget
from nvdp.support.errors import InputError
from nvdp.support.reasons import Reason, ReasonType

NOT_A_CONFIG = ReasonType(
    "NotAConfig",
    "{where}: no key here is one of {sections}",
    "The file is neither a config nor chart values that nvdp knows. Check that it is the right file.",
)
OUTRANKED_KEY = ReasonType(
    "OutrankedByChart",
    "{where}: has no effect, because {source} outranks it; set it there",
    "A chart turns some of its values into variables, and a variable outranks the config file. The GPU "
    "Operator always sets the MIG strategy in this way, to `single` unless `mig.strategy` says otherwise.",
)


class Override(NamedTuple):
    """A value from the command line or a variable; `source` names which."""

    source: str
    text: str


Overrides = Mapping[str, Override]  # by the key's attribute


def read_text(text: str | bytes, overrides: Overrides | None = None, file: str = "config.yaml") -> Settings:
    choices = envelope.of_file(file, text.encode() if isinstance(text, str) else text)
    return read(choices, choices.pick(Selection()), overrides or {}, lenient=True)


def read(choices: Choices, key: str | None, overrides: Overrides, *, lenient: bool = False) -> Settings:
    """Reads the config under `key`. With `lenient`, a misspelt section is only a warning.

    The other keys matter only where a name clashes: a mistake in one of them does not refuse this one.
    """
    if key is not None:
        choices.require(key, "the config in use")
    result = read_all(choices, overrides, first=key, lenient=lenient)[key]
    if isinstance(result, InputError):
        raise result
    return result


def read_all(
    choices: Choices, overrides: Overrides, *, first: str | None = "", lenient: bool = False
) -> dict[str | None, Settings | InputError]:
    """Reads every key, and the default config too if `first` is None or there is no key."""
    keys: list[str | None] = list(choices.configs) or [None]
    if first is None or first in keys:
        keys = list(dict.fromkeys([first, *keys]))  # the keys share one limit on size
    results: dict[str | None, Settings | InputError] = {}
    budget = Budget()
    for key in keys:
        try:
            results[key] = _read_one(choices, key, overrides, budget, lenient=lenient)
        except InputError as error:
            results[key] = error

    configs = {key: result for key, result in results.items() if isinstance(result, Settings)}
    refused = [config for key, config in choices.configs.items() if key not in configs]
    configs |= default_alias.added(configs, refused)
    aliases = {rule.name for settings in configs.values() for rule in settings.naming.aliases}
    if not aliases:
        return results
    real = {key: name_table.real_names(settings, choices.describe(key)) for key, settings in configs.items()}
    reserved = frozenset(name for places in real.values() for name in places if "{" not in name)
    clashes: dict[str | None, list[Reason]] = {}
    for clash in conflicts.alias_clashes(configs, real):
        for key in clash.keys:
            clashes.setdefault(key, []).append(clash.reason)
    for key, settings in configs.items():
        if key in clashes:
            results[key] = InputError(*clashes[key])
            continue
        own = {rule.name for rule in settings.naming.aliases}
        possible = name_table.PossibleNames(real[key])
        naming = settings.naming._replace(
            reserved=reserved if own else frozenset(),
            aliases_elsewhere=frozenset(alias for alias in aliases - own if alias in possible),
        )
        results[key] = replace(settings, naming=naming)
    return results


def _read_one(
    choices: Choices, key: str | None, overrides: Overrides, budget: Budget, *, lenient: bool
) -> Settings:
    report = Findings(warnings=list(choices.warnings))
    root = choices.open(key, report, budget)
    values = _read_values(root, choices, overrides)
    top_keys = {entry.key.lower() for entry in document.entries(root.value)}
    has_no_section = bool(top_keys) and top_keys.isdisjoint(SECTIONS)
    advice.judge_unknown_keys(report, lenient=lenient and not has_no_section)
    if has_no_section and not report.errors:
        raise InputError(NOT_A_CONFIG(where=root.where, sections=SECTIONS), *report.warnings)

    flags = Flags(**{name: values.pop(name) for name in Flags._fields if name in values})
    naming = Naming(**{name: values.pop(name) for name in Naming._fields if name in values})
    settings = Settings(flags, naming, **values)
    report.errors += conflicts.contradictions(settings, root.at("health").where)
    if report.errors:
        raise InputError(*sorted(report.errors, key=_line_of))
    report.warnings += [*conflicts.unreachable_rules(naming.gpus), *conflicts.unreachable_rules(naming.mig)]
    return replace(settings, warnings=tuple(report.warnings))


def _read_values(root: Field, choices: Choices, overrides: Overrides) -> Values:
    """The file is the weakest source, then the chart's values, and then a flag or its variable."""
    values: Values = {}

    def apply(key: Key, field: Field) -> None:
        if (value := field.read(key.type)) is not None and key.attribute:
            values[key.attribute] = (*values.get(key.attribute, ()), *value) if key.adds else value

    places = {}
    for key, field in locate(root, KEYS):
        apply(key, field)
        places[key.attribute] = field
    in_file = dict(values)
    for key in FLAG_KEYS:
        if variable := choices.variables.get(key.attribute):
            apply(key, Field(variable.value, choices.file, root.report, variable.source))
            written = in_file.get(key.attribute)
            # Many files spell out the defaults, and mean nothing by it.
            if written and not key.adds and written not in (key.default, values.get(key.attribute)):
                places[key.attribute].warn(OUTRANKED_KEY, source=variable.source)
        if override := overrides.get(key.attribute):
            apply(key, Field.of_text(override.text, override.source, root.report))
    return values


def _line_of(error: Reason) -> int:
    line = re.search(r":(\d{1,9})(: |$)", error.facts["where"])
    return int(line[1]) if line else 0

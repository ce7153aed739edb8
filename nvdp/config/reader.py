"""One document and the overriding flags, to Settings or to every reason why not."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nvdp.config import document, envelope, keys, sections
from nvdp.config.envelope import Choices, Selection
from nvdp.config.fields import Field, Report
from nvdp.config.flags import FLAGS
from nvdp.config.settings import Flags, Settings
from nvdp.support.errors import InputError


class Override(NamedTuple):
    """A value from the command line or a variable; `source` names which."""

    source: str
    text: str


Overrides = Mapping[str, Override]  # by the attribute of Flags


def read_text(text: str | bytes, overrides: Overrides | None = None, file: str = "config.yaml") -> Settings:
    choices = envelope.of_file(file, text.encode() if isinstance(text, str) else text)
    return read(choices, choices.pick(Selection()), overrides or {})


def read(choices: Choices, key: str | None, overrides: Overrides) -> Settings:
    report = Report()
    root = choices.open(key, report)
    top = root.section(keys.TOP, strict=False)
    if isinstance(root.value, document.Mapping) and root.value.entries:
        known = {entry.key.lower() for entry in root.value.entries} & set(keys.TOP)
        if not known:
            raise InputError(f"{root.where}: no key here is one of {', '.join(keys.TOP)}", *report.warnings)
    top["version"].read(lambda version: version.choice("v1"))

    places = {"flags": top["flags"].section(keys.FLAGS, strict=False)}
    places["flags.plugin"] = places["flags"]["plugin"].section(keys.PLUGIN, strict=False)
    places["flags.gfd"] = places["flags"]["gfd"].section(keys.GFD, strict=False)
    places["resources"] = top["resources"].section(keys.RESOURCES)
    places["imex"] = top["imex"].section(keys.IMEX)
    _warn_of_gfd_keys(places)

    flags = _flags(places, choices, overrides, report)
    naming, sharing = sections.naming(places["resources"]), sections.sharing(top["sharing"])
    partitions = sections.partitions(top["partitioning"])
    domains = sections.domains(places["imex"]["domains"], flags.imex_channels)
    ignored, fatal = sections.xids(top["health"])
    if report.errors:
        raise InputError(*sorted(report.errors, key=_line_of))
    return Settings(flags, naming, sharing, partitions, domains, ignored, fatal, tuple(report.warnings))


def _flags(
    places: dict[str, dict[str, Field]], choices: Choices, overrides: Overrides, report: Report
) -> Flags:
    values: dict[str, Any] = {}
    for flag in FLAGS:
        weakest_first = []
        if flag.key:
            place, _, key = flag.key.rpartition(".")
            weakest_first.append(places[place][key])
        if flag.attribute in choices.flags:
            key, value = choices.flags[flag.attribute]
            weakest_first.append(Field(value, choices.file, report, key))
        if override := overrides.get(flag.attribute):
            weakest_first.append(Field.of_text(override.text, override.source, report))
        for field in weakest_first:
            if (parsed := field.read(flag.parse)) is not None:
                values[flag.attribute] = parsed
    return Flags(**values)


def _warn_of_gfd_keys(places: dict[str, dict[str, Field]]) -> None:
    unused = [field for key, field in places["flags.gfd"].items() if key != "noTimestamp"]
    for field in (places["flags"]["useNodeFeatureAPI"], *unused):
        if not document.is_null(field.value):
            field.warn("only GPU Feature Discovery reads this; nvdp writes its labels to --labels-file")


def _line_of(problem: str) -> int:
    found = re.search(r":(\d{1,9}): ", problem)
    return int(found[1]) if found else 0

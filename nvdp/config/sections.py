"""Readers for the sections of the file that hold rules."""

import re
from collections.abc import Callable

from nvdp.config import keys, names, selectors
from nvdp.config.document import Mapping, Scalar, is_null
from nvdp.config.fields import Field, Invalid, require
from nvdp.config.flags import HIGHEST_CHANNEL
from nvdp.config.selectors import Address
from nvdp.config.settings import Domain, Naming, NamingRule, PartitionRule, SharingRule
from nvdp.model import Layout, Sharing
from nvdp.support.errors import quoted

_MOST_REPLICAS = 1_000_000
_DEFAULT_DOMAIN_REPLICAS = 16
_MOST_SLICES = 8
_PROFILE = r"[1-9]g\.[0-9]{1,4}gb([+-][a-z.]+)?"


def _name(*placeholders: str) -> Callable[[Field], str]:
    return lambda field: names.template(field.text(), *placeholders)


def _replicas(field: Field) -> int:
    return field.integer(1, _MOST_REPLICAS)


def _devices(field: Field) -> tuple[Address, ...] | int | None:
    if isinstance(field.value, Scalar):
        if field.text().lower() == "all":
            return None
        if field.plain() == "0":
            raise Invalid("a lone number is a count, and 0 takes nothing; for GPU 0 write [0]")
        if field.plain().isdigit():
            return field.integer(1, 1000)
    if not field.items():
        raise Invalid("the list is empty; name a device, or write all")
    return field.read_each(lambda item: selectors.address(item.plain()))


def naming(section: dict[str, Field]) -> Naming:
    return Naming(
        ignore=section["ignore"].read_each(lambda item: selectors.address_or_pattern(item.plain())),
        gpus=_naming_rules(section["gpus"], "product", "model"),
        mig=_naming_rules(section["mig"], "product", "model", "profile"),
        default_mig=section["defaultMigName"].read(_name("product", "model", "profile")),
    )


def _naming_rules(field: Field, *placeholders: str) -> tuple[NamingRule, ...]:
    catch_alls: list[NamingRule] = []

    def rule(item: Field) -> NamingRule | None:
        entry = item.section(keys.NAMING_RULE)
        require(item, entry, "name", *(["pattern"] if is_null(entry["devices"].value) else []))
        pattern = entry["pattern"].read(lambda text: selectors.pattern(text.text()))
        name, devices = entry["name"].read(_name(*placeholders)), entry["devices"].read(_devices)
        if isinstance(devices, int):
            entry["devices"].error(f"a count cannot narrow a name; for GPU {devices} write [{devices}]")
            return None
        if name is None:
            return None
        read = NamingRule(pattern or selectors.Pattern("*"), name, devices, item.where)
        if earlier := next((rule for rule in catch_alls if rule.pattern.covers(read.pattern)), None):
            first = quoted(earlier.pattern.text)
            item.warn(f"never reached, because {first} comes first and matches the same; move this rule up")
        elif devices is None and len(catch_alls) < 200:
            catch_alls.append(read)
        return read

    return field.read_each(rule)


def sharing(field: Field) -> tuple[SharingRule, ...]:
    section = field.section(keys.SHARING)
    rules = _strategy(section["timeSlicing"], Sharing.TIME_SLICING) + _strategy(section["mps"], Sharing.MPS)
    first_by_name: dict[str, SharingRule] = {}
    for rule in rules:
        first = first_by_name.setdefault(rule.name, rule)
        if first is not rule and None in (first.devices, rule.devices):
            problem = f'takes the same GPUs as {first.where}; give each rule its own "devices"'
            field.report.errors.append(f"{rule.where}: {problem}")
    return rules


def _strategy(field: Field, strategy: Sharing) -> tuple[SharingRule, ...]:
    section = field.section(keys.STRATEGY)
    by_default = bool(section["renameByDefault"].read(Field.boolean))
    only_one = section["failRequestsGreaterThanOne"].read(Field.boolean)
    only_one = strategy is Sharing.MPS if only_one is None else only_one
    for_all = section["replicas"].read(_replicas)

    def rule(item: Field) -> SharingRule | None:
        entry = item.section(keys.SHARING_RULE)
        require(item, entry, "name", "replicas")
        name, replicas = entry["name"].read(_name_or_pattern), entry["replicas"].read(_replicas)
        devices, rename = entry["devices"].read(_devices), entry["rename"].read(_name("product", "model"))
        if name is None or replicas is None:
            return None
        return SharingRule(strategy, name, replicas, devices, rename, by_default, only_one, item.where)

    rules = section["resources"].read_each(rule)
    if for_all is None:
        if not section["resources"].items() and isinstance(field.value, Mapping) and field.value.entries:
            field.warn('shares nothing; add "resources", or "replicas" for every resource')
        return rules
    if rules:
        section["replicas"].error('this shares every resource; remove it or "resources"')
    return (SharingRule(strategy, "*", for_all, None, None, by_default, only_one, field.where),)


def _name_or_pattern(field: Field) -> str:
    text = field.text()
    if text == "*":
        return text
    return names.with_domain(text) if "*" in text else names.template(text)


def partitions(field: Field) -> tuple[PartitionRule, ...]:
    models = field.section(keys.PARTITIONING)["mig"].entries()
    return tuple(
        PartitionRule(key.strip(), layout, value.where)
        for key, _, value in models
        if (layout := _layout_of(value)) is not None
    )


def _layout_of(field: Field) -> Layout | None:
    if is_null(field.value):
        field.error('the layout is missing; give a count, a profile, profiles with counts, or "none"')
    return field.read(_layout)


def _layout(field: Field) -> Layout:
    if isinstance(field.value, Mapping):
        parts = [(_profile(key), count.integer(0, _MOST_SLICES)) for key, _, count in field.entries()]
        if not any(count for _, count in parts):
            raise Invalid('the layout has no slices; "none" turns MIG off')
        return Layout(parts=tuple(sorted(part for part in parts if part[1])))
    text = field.plain().lower()
    if text == "none":
        return Layout()
    return Layout(count=field.integer(1, _MOST_SLICES)) if text.isdigit() else Layout(fill=_profile(text))


def _profile(text: str) -> str:
    if not re.fullmatch(_PROFILE, text.lower()):
        raise Invalid(f'{quoted(text)} is not a MIG profile such as 1g.10gb, a count such as 7, or "none"')
    return text.lower()


def domains(field: Field, everyones_channels: tuple[int, ...]) -> tuple[Domain, ...]:
    by_channel: dict[int, str] = dict.fromkeys(everyones_channels, "channelIDs gives it to every GPU pod")
    taken_names: set[str] = set()

    def domain(item: Field) -> Domain | None:
        entry = item.section(keys.DOMAIN)
        require(item, entry, "name", "channel")
        name, replicas = entry["name"].read(_name()), entry["replicas"].read(_replicas)
        channel = entry["channel"].read(lambda number: number.integer(0, HIGHEST_CHANNEL))
        if name is None or channel is None:
            return None
        if channel in by_channel:
            raise Invalid(f"channel {channel} is taken: {by_channel[channel]}; choose another")
        if name in taken_names:
            raise Invalid(f"there is already a domain {name}; choose another name")
        by_channel[channel] = f"the domain {name} has it"
        taken_names.add(name)
        return Domain(name, channel, replicas or _DEFAULT_DOMAIN_REPLICAS, item.where)

    return field.read_each(domain)


def xids(field: Field) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ignored XIDs and the fatal ones."""
    section = field.section(keys.HEALTH)
    ignored, fatal = (section[key].read_each(lambda xid: xid.integer(0, 9999)) for key in keys.HEALTH)
    for xid in sorted(set(ignored) & set(fatal)):
        field.error(f"XID {xid} is in both ignoreXids and fatalXids; remove it from one")
    return ignored, fatal

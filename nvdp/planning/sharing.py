"""Which offers each sharing rule takes, and the replicas and names that result."""

import re

from nvdp.config import names
from nvdp.config.selectors import Pattern, glob
from nvdp.config.settings import Settings, SharingRule
from nvdp.model import Offer, Sharing
from nvdp.planning.draft import Draft
from nvdp.support.errors import closest


def share(draft: Draft, settings: Settings) -> dict[str, SharingRule]:
    """Apply the rules. Returns the rule behind each shared unit, by UUID."""
    takers: dict[int, list[SharingRule]] = {}
    # A count takes the lowest indices that no other rule asks for by name.
    for rule in sorted(settings.sharing, key=lambda rule: isinstance(rule.devices, int)):
        for position in _taken_by(rule, draft, takers):
            takers.setdefault(position, []).append(rule)
    for position, (rule, *others) in takers.items():
        offer = draft.offers[position]
        shared = _shared(offer, rule)
        if others:
            fix = 'give each rule its own "devices"'
            draft.refuse(position, f"{others[0].where}: {offer.unit} is also taken by {rule.where}; {fix}")
        elif problem := names.name_problem(shared.resource or ""):
            draft.refuse(position, f'{rule.where}: {shared.resource} is no name: {problem}, or set "rename"')
        else:
            draft.offers[position] = shared
    return {draft.offers[position].unit.uuid: rules[0] for position, rules in takers.items()}


def _taken_by(rule: SharingRule, draft: Draft, takers: dict[int, list[SharingRule]]) -> list[int]:
    named = [n for n, offer in enumerate(draft.offers) if offer.resource and _names(rule, offer.resource)]
    if rule.devices is None or not named:
        return named
    if isinstance(rule.devices, int):
        free = [position for position in named if position not in takers] or named
        if len(free) < rule.devices:
            draft.warn(f"{rule.where}: asks for {rule.devices} devices, and this node has {len(free)} for it")
        return free[: rule.devices]
    return [n for n in named if any(device.selects(draft.offers[n].unit) for device in rule.devices)]


def _names(rule: SharingRule, resource: str) -> bool:
    return Pattern(rule.name).matches(resource) if "*" in rule.name else rule.name == resource


def _shared(offer: Offer, rule: SharingRule) -> Offer:
    resource = offer.resource
    if rule.rename and offer.unit.gpu:
        resource = names.render(rule.rename, offer.unit.gpu.product)
    elif rule.rename_by_default and rule.replicas > 1:
        resource = f"{resource}.shared"
    if rule.replicas == 1:
        return offer._replace(resource=resource)
    return offer._replace(
        resource=resource,
        replicas=rule.replicas,
        sharing=rule.strategy,
        one_per_request=rule.one_per_request,
        renamed=resource != offer.resource,
    )


def warn_of_unknown_names(draft: Draft, settings: Settings) -> None:
    """A rule that matches nothing here is normal. One that can match on no node is a slip."""
    naming = settings.naming
    templates = [rule.name for rule in naming.gpus + naming.mig] + [settings.flags.default_gpu_name]
    templates.append(naming.default_mig or "nvidia.com/mig-{profile}")
    if settings.flags.mig_strategy == "single":
        templates.append("nvidia.com/gpu")
    shapes = {re.sub(r"\{\w+\}", "*", template) for template in templates}
    for rule in settings.sharing:
        if "*" not in rule.name and not any(glob(shape, rule.name) for shape in shapes):
            guess = closest(rule.name, templates)
            fix = f"did you mean {guess}?" if guess else "add a rule under resources.gpus"
            draft.warn(f"{rule.where}: shares nothing, because no GPU is ever named {rule.name}; {fix}")


def is_mps(offer: Offer) -> bool:
    return offer.sharing is Sharing.MPS

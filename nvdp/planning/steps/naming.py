"""This module decides which units the node has under its MIG strategy, and the name of each.

Sharing may rename a unit afterwards, and aliases stand beside the result.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

from nvdp.config import names
from nvdp.config.name_table import DEFAULT_MIG_NAMES
from nvdp.config.settings import NamingRule, Settings
from nvdp.model import Gpu, Node, Offer, State, Unit
from nvdp.planning.steps.draft import Draft, left_out
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

IGNORED = ReasonType(
    "Ignored",
    "in resources.ignore",
    "The config keeps this GPU for the host. Remove it from `resources.ignore` to offer it.",
)
NO_SLICES = ReasonType(
    "NoMigSlices",
    "it is in MIG mode but has no slices; give it a layout under partitioning.mig",
    "A GPU in MIG mode runs work only on its slices. Give it a layout, or `none` to turn MIG off.",
)
NO_SLICES_YET = ReasonType(
    "NoMigSlicesYet",
    "it has no slices yet",
    "The GPU is on its way to the MIG layout of the config. Its slices are offered once they exist.",
)
IN_MIG_MODE = ReasonType(
    "MigGpuOfferedWhole",
    "it is in MIG mode, where CUDA cannot use it whole; set migStrategy to single or mixed, or turn MIG off",
    "`migStrategy: none` would offer the whole GPU, which runs no work in MIG mode, so it is withheld. The "
    "other strategies offer its slices, and the layout `none` under `partitioning.mig` turns MIG off.",
)
UNEQUAL_SLICES = ReasonType(
    "UnequalSlices",
    "migStrategy single needs equal slices{usual}, and it has {profiles}; "
    "use migStrategy mixed, or name them under resources.mig",
    "Under `single` one name hides the profile, so a GPU whose slices differ from the others' is left out.",
)
RULE_GATHERS_MODELS = ReasonType(
    "RuleGathersModels",
    "{where}: the pattern {pattern} gathers different models ({models}) as {resource}; "
    "narrow it if that is not meant",
    "A pod that asks for this name may get any of these models. Narrow the pattern, or put `{model}` "
    "in the name.",
)
NAME_IS_ALIAS_ELSEWHERE = ReasonType(
    "NameIsAliasElsewhere",
    "{unit} would be named {resource}, which is an alias in another config; rename the alias, or name this "
    "GPU with a rule",
    "A name is an alias on every node or on none, and a placeholder has made a real name that another key "
    "of the ConfigMap has as an alias.",
)


def is_ignored(unit: Unit, settings: Settings) -> bool:
    return any(selector.selects(unit) for selector in settings.naming.ignore)


def offers_of(node: Node, settings: Settings) -> list[Offer]:
    """Each unit under its name, or left out with the reason."""
    return [_offer(unit, settings) for gpu in node.gpus for unit in _units(gpu, settings)]


def name_units(
    draft: Draft, settings: Settings, node: Node, withdrawn: Collection[str], expected: list[Offer]
) -> None:
    """`withdrawn` GPUs are being repartitioned. `expected` offers do not exist yet, and only vote."""
    for offer in offers_of(node, settings):
        unit = offer.unit
        if not unit.runs_work and not is_ignored(unit, settings):
            if unit.parent not in withdrawn:
                _warn_not_offered(draft, unit, IN_MIG_MODE() if offer.resource else NO_SLICES())
            elif not offer.resource:
                offer = left_out(unit, NO_SLICES_YET())
        draft.offers.append(offer)
    _warn_of_gathered_models(draft, settings)
    if settings.flags.mig_strategy == "single":
        staying = [offer for offer in draft.offers if offer.unit.parent not in withdrawn]
        _keep_single_uniform(draft, settings, staying, expected)


def withhold_cut_gpus(draft: Draft) -> None:
    """Such a GPU keeps its name, so that it moves no rule's count and no alias."""
    draft.withhold(State.UNAVAILABLE, lambda offer: None if offer.unit.runs_work else IN_MIG_MODE())


def refuse_names_of_aliases(draft: Draft, settings: Settings) -> None:
    """The reader finds this clash for the products that it knows. Only the node can for any other."""
    for position, offer in enumerate(draft.offers):
        if offer.resource in settings.naming.aliases_elsewhere:
            draft.refuse(position, NAME_IS_ALIAS_ELSEWHERE(unit=str(offer.unit), resource=offer.resource))


def _units(gpu: Gpu, settings: Settings) -> list[Unit]:
    whole = Unit.whole(gpu)
    if not gpu.mig or settings.flags.mig_strategy == "none" or is_ignored(whole, settings):
        return [whole]
    return Unit.slices(gpu) or [whole]


def _offer(unit: Unit, settings: Settings) -> Offer:
    assert unit.gpu
    if is_ignored(unit, settings):
        return left_out(unit, IGNORED())
    if not unit.runs_work and settings.flags.mig_strategy != "none":
        return left_out(unit, NO_SLICES())
    rule = _rule_for(unit, settings)
    template = rule.name if rule else _default_name(unit, settings)
    return Offer(unit, names.render(template, unit.gpu.product, unit.profile))


def _rule_for(unit: Unit, settings: Settings) -> NamingRule | None:
    for rule in settings.naming.mig if unit.slice else settings.naming.gpus:
        matches = rule.pattern.selects_slice(unit) if unit.slice else rule.pattern.selects(unit)
        if matches and (rule.devices is None or any(device.selects(unit) for device in rule.devices)):
            return rule
    return None


def _default_name(unit: Unit, settings: Settings) -> str:
    if unit.slice is None:
        return settings.flags.default_gpu_name
    return settings.naming.default_mig or DEFAULT_MIG_NAMES[settings.flags.mig_strategy]


def _warn_not_offered(draft: Draft, gpu: Unit, reason: Reason) -> None:
    draft.warn(Reason(f"{gpu} is not offered: {reason}", reason.code, {**reason.facts, "gpu": str(gpu)}))


def _warn_of_gathered_models(draft: Draft, settings: Settings) -> None:
    models: dict[NamingRule, set[str]] = defaultdict(set)
    for offer in draft.offers:
        if offer.resource and not offer.unit.slice and (rule := _rule_for(offer.unit, settings)):
            models[rule].add(names.model_name(offer.unit.product))
    for rule, gathered in models.items():
        if len(gathered) > 1 and "{" not in rule.name and rule.pattern.text != "*":
            pattern = quoted(rule.pattern.text)
            draft.warn(
                RULE_GATHERS_MODELS(
                    where=rule.where, pattern=pattern, models=sorted(gathered), resource=rule.name
                )
            )


def _keep_single_uniform(
    draft: Draft, settings: Settings, staying: list[Offer], expected: list[Offer]
) -> None:
    """Under `single` one name hides the profile, so a model's slices must be alike. The majority stays."""
    present = _slices_of_hidden_profile(staying, settings)
    voters = [*present.values(), *_slices_of_hidden_profile(expected, settings).values()]
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for slices in sorted(voters, key=lambda slices: _gpu_of(slices).index):
        profiles = {unit.profile for unit in slices}
        if len(profiles) == 1:
            votes[_gpu_of(slices).product].update(profiles)

    odd: dict[str, Reason] = {}
    for slices in present.values():
        gpu = _gpu_of(slices)
        own = sorted({unit.profile for unit in slices})
        usual = [profile for profile, _ in votes[gpu.product].most_common(1)]
        if own != usual:
            reason = UNEQUAL_SLICES(usual=f" ({usual[0]})" if usual else "", profiles=own)
            _warn_not_offered(draft, Unit.whole(gpu), reason)
            odd |= {unit.uuid: reason for unit in slices}
    for position, offer in enumerate(draft.offers):
        if offer.unit.uuid in odd:
            draft.offers[position] = left_out(offer.unit, odd[offer.unit.uuid])


def _slices_of_hidden_profile(offers: list[Offer], settings: Settings) -> dict[str, list[Unit]]:
    """By GPU, the slices that no rule names and whose default name does not say their profile."""
    by_gpu: dict[str, list[Unit]] = defaultdict(list)
    for offer in offers:
        unit = offer.unit
        has_default_name = offer.resource and unit.slice and not _rule_for(unit, settings)
        if has_default_name and "{profile}" not in _default_name(unit, settings):
            by_gpu[unit.parent].append(unit)
    return by_gpu


def _gpu_of(slices: list[Unit]) -> Gpu:
    assert slices[0].gpu
    return slices[0].gpu

"""Which units a node has under the MIG strategy, and the name that each is offered under."""

from collections import Counter, defaultdict
from collections.abc import Collection

from nvdp.config import names
from nvdp.config.settings import NamingRule, Settings
from nvdp.model import Gpu, Node, Offer, State, Unit
from nvdp.planning.draft import Draft, left_out
from nvdp.support.errors import quoted

_DEFAULT_MIG_NAMES = {"single": "nvidia.com/gpu", "mixed": "nvidia.com/mig-{profile}"}


def is_ignored(unit: Unit, settings: Settings) -> bool:
    return any(selector.selects(unit) for selector in settings.naming.ignore)


def name_units(draft: Draft, settings: Settings, node: Node, changing: Collection[str]) -> None:
    models: dict[NamingRule, set[str]] = defaultdict(set)
    unruled_slices: list[Unit] = []
    for gpu in node.gpus:
        for unit in _units(draft, gpu, settings, changing):
            if is_ignored(unit, settings):
                draft.offers.append(Offer(unit, None, state=State.LEFT_OUT, reason="in resources.ignore"))
                continue
            rule = _rule_for(unit, settings)
            name = rule.name if rule else _default_name(unit, settings)
            draft.offers.append(
                Offer(unit, names.render(name, gpu.product, unit.slice.profile if unit.slice else ""))
            )
            if rule and not unit.slice:
                models[rule].add(names.model_name(gpu.product))
            elif unit.slice and not rule and "{profile}" not in name:
                unruled_slices.append(unit)
    for rule, gathered in models.items():
        if len(gathered) > 1 and "{" not in rule.name and rule.pattern.text != "*":
            draft.warn(
                f"{rule.where}: the pattern {quoted(rule.pattern.text)} gathers different models "
                f"({', '.join(sorted(gathered))}) as {rule.name}; narrow it if that is not meant"
            )
    if settings.flags.mig_strategy == "single":
        _keep_single_uniform(draft, [unit for unit in unruled_slices if unit.parent not in changing])


def _units(draft: Draft, gpu: Gpu, settings: Settings, changing: Collection[str]) -> list[Unit]:
    whole = Unit.whole(gpu)
    if not gpu.mig or is_ignored(whole, settings):
        return [whole]
    if settings.flags.mig_strategy == "none":
        draft.warn(f"{gpu} is in MIG mode but is offered whole; set migStrategy to offer its slices")
        return [whole]
    if not gpu.slices:
        reason = "it is in MIG mode but has no slices; give it a layout under partitioning.mig"
        if gpu.uuid in changing:
            reason = "it has no slices yet"
        else:
            draft.warn(f"{gpu} is not offered: {reason}")
        draft.offers.append(Offer(whole, None, state=State.LEFT_OUT, reason=reason))
    return Unit.slices(gpu)


def _rule_for(unit: Unit, settings: Settings) -> NamingRule | None:
    for rule in settings.naming.mig if unit.slice else settings.naming.gpus:
        matches = rule.pattern.selects_slice(unit) if unit.slice else rule.pattern.selects(unit)
        if matches and (rule.devices is None or any(device.selects(unit) for device in rule.devices)):
            return rule
    return None


def _default_name(unit: Unit, settings: Settings) -> str:
    if unit.slice is None:
        return settings.flags.default_gpu_name
    return settings.naming.default_mig or _DEFAULT_MIG_NAMES[settings.flags.mig_strategy]


def _keep_single_uniform(draft: Draft, slices: list[Unit]) -> None:
    """Under `single` one name hides the profile, so a model's slices must all be alike."""
    profiles: dict[str, set[str]] = defaultdict(set)
    gpus = {unit.parent: unit.gpu for unit in slices if unit.gpu}
    for unit in slices:
        profiles[unit.parent].add(unit.slice.profile if unit.slice else "")
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for uuid, gpu in gpus.items():
        if len(profiles[uuid]) == 1:
            votes[gpu.product].update(profiles[uuid])
    for uuid, gpu in gpus.items():
        usual = [profile for profile, _ in votes[gpu.product].most_common(1)]
        if list(profiles[uuid]) == usual:
            continue
        reason = (
            f"migStrategy single needs equal slices{''.join(f' ({profile})' for profile in usual)}, "
            f"and it has {', '.join(sorted(profiles[uuid]))}; "
            "use migStrategy mixed, or name them under resources.mig"
        )
        draft.warn(f"{gpu} is not offered: {reason}")
        odd = {unit.uuid for unit in slices if unit.parent == uuid}
        draft.offers = [left_out(o, reason) if o.unit.uuid in odd else o for o in draft.offers]

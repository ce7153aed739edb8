"""IMEX domains: one resource for each channel, with as many replicas as pods may share it."""

from nvdp.config.settings import Settings
from nvdp.model import Offer, State, Unit
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Facts


def channels_wanted(settings: Settings) -> list[int]:
    return [*settings.flags.imex_channels, *(domain.channel for domain in settings.domains)]


def add_domains(draft: Draft, facts: Facts) -> None:
    gpu_names = {offer.resource for offer in draft.offers}
    count = facts.node.imex_channel_count
    for domain in facts.settings.domains:
        position = len(draft.offers)
        draft.offers.append(Offer(Unit.channel(domain.channel), domain.name, domain.replicas))
        if domain.name in gpu_names:
            draft.refuse(position, f"{domain.where}: {domain.name} also names GPUs; choose another name")
        elif count and domain.channel >= count:
            fix = "choose a lower one, or raise NVreg_ImexChannelCount"
            problem = f"channel {domain.channel} is past the driver's {count} channels; {fix}"
            draft.refuse(position, f"{domain.where}: {problem}")


def require_channels(draft: Draft, facts: Facts) -> None:
    flags, missing = facts.settings.flags, facts.missing_channels
    draft.withhold(State.UNAVAILABLE, lambda o: None if o.unit.gpu else missing.get(int(o.unit.index)))
    lacks = [f"IMEX channel {n} is missing: {missing[n]}" for n in flags.imex_channels if n in missing]
    if lacks and flags.imex_required:
        draft.withhold(State.UNAVAILABLE, lambda offer: lacks[0] if offer.unit.gpu else None)
    elif lacks:
        draft.warn(f"GPU containers go without a channel of imex.channelIDs. {lacks[0]}")

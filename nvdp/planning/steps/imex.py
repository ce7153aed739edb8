"""This module plans who gets which IMEX channel, through which GPUs on different nodes share memory.

Each domain of the config is a resource of its own, with as many replicas as pods may share its channel.
"""

from nvdp.config.settings import Settings
from nvdp.model import Offer, State, Unit
from nvdp.planning.facts import Facts
from nvdp.planning.steps.draft import Draft
from nvdp.support.reasons import Reason, ReasonType

DOMAIN_NAME_TAKEN = ReasonType(
    "ImexDomainNameTaken",
    "{where}: {resource} also names GPUs; choose another name",
    "An IMEX domain is a resource of its own, so it cannot have the name of a GPU.",
)
CHANNEL_TOO_HIGH = ReasonType(
    "ImexChannelTooHigh",
    "{where}: channel {channel} is past the driver's {count} channels; "
    "choose a lower one, or raise NVreg_ImexChannelCount",
    "The driver was loaded with fewer IMEX channels than the config needs.",
)
DOMAIN_CHANNEL_MISSING = ReasonType(
    "ImexDomainChannelMissing",
    "{problem}",
    "The device node of the domain's channel is not on the host, and nvdp could not make it. "
    "The domain is offered as soon as the node exists.",
)
REQUIRED_CHANNEL_MISSING = ReasonType(
    "ImexRequiredChannelMissing",
    "IMEX channel {channel} is missing: {problem}",
    "With `imex.required`, no GPU is offered until the host has every channel of `imex.channelIDs`.",
)
CHANNEL_MISSING = ReasonType(
    "ImexChannelMissing",
    "GPU containers go without a channel of imex.channelIDs. IMEX channel {channel} is missing: {problem}",
    "The GPUs are offered, but their containers cannot use IMEX until the channel's device node exists.",
)


def channels_wanted(settings: Settings) -> list[int]:
    return [*settings.flags.imex_channels, *(domain.channel for domain in settings.domains)]


def add_domains(draft: Draft, facts: Facts) -> None:
    gpu_names = {offer.resource for offer in draft.offers}
    count = facts.node.imex_channel_count
    for domain in facts.settings.domains:
        position = len(draft.offers)
        draft.offers.append(Offer(Unit.channel(domain.channel), domain.name, domain.replicas))
        if domain.name in gpu_names:
            draft.refuse(position, DOMAIN_NAME_TAKEN(where=domain.where, resource=domain.name))
        elif count and domain.channel >= count:
            draft.refuse(position, CHANNEL_TOO_HIGH(where=domain.where, channel=domain.channel, count=count))


def require_channels(draft: Draft, facts: Facts) -> None:
    flags = facts.settings.flags
    missing = facts.missing_channels

    def lacks_own_channel(offer: Offer) -> Reason | None:
        if offer.unit.gpu or (channel := int(offer.unit.index)) not in missing:
            return None
        return DOMAIN_CHANNEL_MISSING(channel=channel, problem=missing[channel])

    draft.withhold(State.UNAVAILABLE, lacks_own_channel)
    channel = next((channel for channel in flags.imex_channels if channel in missing), None)
    if channel is None:
        return
    if flags.imex_required:
        reason = REQUIRED_CHANNEL_MISSING(channel=channel, problem=missing[channel])
        draft.withhold(State.UNAVAILABLE, lambda offer: reason if offer.unit.gpu else None)
    else:
        draft.warn(CHANNEL_MISSING(channel=channel, problem=missing[channel]))

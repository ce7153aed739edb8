"""This module checks that a container which asks for an alias has as many devices of its base.

An alias is only a count, so a container without them must not start.

The kubelet allocates a container's resources one by one, in any order. Only by PreStartContainer does its
checkpoint have them all, which is why the check is made there and not in Allocate.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from nvdp.model import Claim, uuid_of
from nvdp.support.reasons import Reason, ReasonType

ALIAS_COUNTS_DIFFER = ReasonType(
    "AliasCountsDiffer",
    'the container "{container}" asks for {tokens} of {alias} and {devices} of {base}, but an alias only '
    "counts the GPUs that its base delivers; write `{base}: {wanted}` and `{alias}: {wanted}` "
    "under its resources.limits",
    "The container stays in its waiting state. Create the pod again with equal counts, or set the chart's "
    "`admission.aliases.enabled`, which adds the base to such containers.",
)
WRONG_CARD = ReasonType(
    "WrongCard",
    'the container "{container}" asks for {alias}, but the kubelet has given it {device}, which does not '
    "carry that alias; delete the pod",
    "The container stays in its waiting state. Either nvdp could not see the pod when the kubelet admitted "
    "it, or the alias has been edited since. A new pod gets the right card.",
)


def mismatch(
    recorded: Iterable[Claim], alias: str, token_ids: Collection[str], misfits: Collection[str]
) -> Reason | None:
    """The call names no container, so every container that has just these tokens is checked.

    There are several only within one pod, whose containers reuse the devices of its init containers.
    `misfits` are the UUIDs of the base's units that do not carry the alias.
    """
    by_container: dict[tuple[str, str], list[Claim]] = defaultdict(list)
    for claim in recorded:
        by_container[claim.pod_uid, claim.container].append(claim)
    for claims in by_container.values():
        tokens = [claim for claim in claims if claim.resource == alias]
        if not tokens or {token.device_id for token in tokens} != set(token_ids):
            continue
        base = tokens[0].base
        devices = sum(claim.resource == base for claim in claims)
        if base and devices != len(tokens):
            return ALIAS_COUNTS_DIFFER(
                container=tokens[0].container,
                alias=alias,
                base=base,
                tokens=len(tokens),
                devices=devices,
                wanted=max(devices, len(tokens)),
            )
        for claim in claims:
            if claim.resource == base and uuid_of(claim.device_id) in misfits:
                return WRONG_CARD(container=claim.container, alias=alias, device=claim.device_id)
    return None


def covered_devices(claims: Iterable[Claim]) -> dict[tuple[str, str], frozenset[str]]:
    """For each held device, the aliases of which its pod has a token for it."""
    devices: dict[tuple[str, str | None], list[Claim]] = defaultdict(list)
    tokens: dict[tuple[str, str | None, str], list[Claim]] = defaultdict(list)
    covered: dict[tuple[str, str], frozenset[str]] = {}
    for claim in claims:
        if claim.base:
            tokens[claim.holder, claim.base, claim.resource].append(claim)
        else:
            devices[claim.holder, claim.resource].append(claim)
            covered[claim.key] = frozenset()
    for (holder, base, alias), held in tokens.items():
        containers = {token.container for token in held}
        for claim in sorted(devices[holder, base], key=lambda claim: claim.container not in containers)[
            : len(held)
        ]:
            covered[claim.key] |= {alias}
    return covered

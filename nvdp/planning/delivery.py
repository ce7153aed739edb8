"""How containers are told of their devices on this node."""

from nvdp.model import Delivery, Offer, State, Unit
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Cdi, Facts


def delivery_for(draft: Draft, facts: Facts) -> Delivery:
    flags = facts.settings.flags
    switches = {"NVIDIA_GDRCOPY": flags.gdrcopy, "NVIDIA_GDS": flags.gds, "NVIDIA_MOFED": flags.mofed}
    cdi = facts.cdi or Cdi()
    return Delivery(
        strategies=flags.list_strategies,
        by_index=flags.id_strategy == "index",
        device_specs=_passes_device_specs(draft, facts),
        dev_root=flags.host_dev_root,
        control_nodes=facts.node.control_nodes,
        envs={name: "enabled" for name, enabled in switches.items() if enabled},
        channels=tuple(Unit.channel(n) for n in flags.imex_channels if n not in facts.missing_channels),
        cdi_names=cdi.names,
        cdi_extras=cdi.extras,
        cdi_prefix=flags.cdi_annotation_prefix,
        mps_root=flags.mps_root,
        packed=flags.allocation_policy == "packed",
    )


def _passes_device_specs(draft: Draft, facts: Facts) -> bool:
    # The kubelet keeps one resource's NVIDIA_VISIBLE_DEVICES, but every resource's device nodes.
    flags = facts.settings.flags
    names = {offer.resource for offer in draft.offers if offer.resource and offer.unit.gpu}
    needed = len(names) > 1 and flags.list_strategies == ("envvar",)
    passes = flags.pass_device_specs
    if passes is None:
        passes = needed and facts.node.nodes_on_host
    if needed and not passes:
        why = "the device nodes were not found on the host (see nvidiaDevRoot)"
        draft.warn(
            "a container that asks for two of this node's resources gets the GPUs of only one, because "
            f"{why if flags.pass_device_specs is None else 'passDeviceSpecs is off'}; "
            "deviceListStrategy cdi-cri or volume-mounts also cures that"
        )
    return passes


def require_cdi(draft: Draft, facts: Facts) -> None:
    def unresolved(offer: Offer) -> str | None:
        if facts.cdi is None or offer.unit.gpu is None or offer.unit.uuid in facts.cdi.names:
            return None
        return facts.cdi.problem

    if facts.settings.flags.uses_cdi:
        draft.withhold(State.UNAVAILABLE, unresolved)

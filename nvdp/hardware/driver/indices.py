"""This module gives each card the index under which nvdp first saw it, until the node reboots.

The driver renumbers its GPUs when one leaves its list, but an index in the config must keep its meaning.
"""

from collections.abc import Mapping, Sequence


def assign(known: Mapping[int, str | None], listed: Sequence[str | None]) -> list[int]:
    """The lasting index of each GPU in the driver's list.

    `known` has the UUID at each index that was ever given out. None stands for a GPU that has not answered.
    Only its place between its neighbours says which it is, since the driver keeps their order.
    """
    by_uuid = {uuid: index for index, uuid in known.items() if uuid}
    free = sorted(index for index, uuid in known.items() if uuid is None or uuid not in listed)
    next_new = max(known, default=-1) + 1
    indices: list[int] = []
    for position, uuid in enumerate(listed):
        if uuid in by_uuid:
            indices.append(by_uuid[uuid])
            continue
        # A card that names itself for the first time cannot be one that had another UUID.
        candidates = [index for index in free if uuid is None or known[index] is None]
        before = indices[-1] if indices else -1
        after = next((by_uuid[later] for later in listed[position + 1 :] if later in by_uuid), next_new)
        between = [index for index in candidates if before < index < after]
        if choices := (between if uuid else between or candidates):
            free.remove(choices[0])
            indices.append(choices[0])
        else:
            indices.append(next_new)
            next_new += 1
    return indices

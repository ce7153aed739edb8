"""Reading nodes, pods and quotas into a Census, a page at a time."""

from collections.abc import Callable

from nvdp.cluster.api import Api
from nvdp.fleet.usage import Census

_PROGRESS_STEP = 500


def count(
    api: Api, census: Census, kind: str, namespace: str | None, progress: Callable[[str], None]
) -> None:
    add = {"nodes": census.add_node, "pods": census.add_pod, "resourcequotas": census.add_quota}[kind]
    progress(f"reading {kind}")
    for seen, item in enumerate(api.each(kind, namespace), 1):
        add(item)
        if seen % _PROGRESS_STEP == 0:
            progress(f"reading {kind}: {seen:,}")

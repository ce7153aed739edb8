"""Short ways to write configs, and to make plans from them."""

import json
import time
from dataclasses import replace

from nvdp.config import keys, reader
from nvdp.config.settings import KEYS
from nvdp.hardware import catalog
from nvdp.model import Layout
from nvdp.planning.facts import Facts
from nvdp.planning.mig import geometry, placement
from nvdp.planning.plan import plan

ALL_KEYS = sorted({name for path, _ in keys.walk(KEYS) for name in path.replace("[]", "").split(".")})
MIXED_ALIASES = {"mixed_aliases": reader.Override("--mixed-aliases", "true")}


def named(**patterns):
    return {"resources": {"gpus": [{"pattern": p, "name": name} for name, p in patterns.items()]}}


def shared(strategy="timeSlicing", rename=False, **replicas):
    resources = [{"name": f"nvidia.com/{name}", "replicas": n} for name, n in replicas.items()]
    return {"sharing": {strategy: {"renameByDefault": rename, "resources": resources}}}


def by_memory(size, strategy="mps", **rule):
    return {"sharing": {strategy: {"resources": [{"name": "gpu", "memory": size, "rename": "part", **rule}]}}}


def partitioned(layout, strategy="mixed", key="*"):
    return {"flags": {"migStrategy": strategy}, "partitioning": {"mig": {key: layout}}}


def domains(**channels):
    return {
        "imex": {"domains": [{"name": name, "channel": n, "replicas": 4} for name, n in channels.items()]}
    }


def text_of(config):
    return config if isinstance(config, str) else json.dumps({"version": "v1", **config})


def settings_of(config):
    return reader.read_text(text_of(config))


def plan_of(config, node="workstation", **facts):
    return plan(Facts(settings_of(config), catalog.load(node) if isinstance(node, str) else node, **facts))


def cut(name, *layouts):
    """A built-in node whose first GPUs have these slices."""
    node = catalog.load(name)
    first = (
        geometry.cut(gpu, placement.solve(Layout(parts=tuple(layout.items())), gpu.profiles))
        for gpu, layout in zip(node.gpus, layouts, strict=False)
    )
    return replace(node, gpus=(*first, *node.gpus[len(layouts) :]))


def short(counts):
    return {name.removeprefix("nvidia.com/"): count for name, count in counts.items() if count}


def offered(result):
    return short({name: resource.healthy for name, resource in result.resources.items()})


def warnings_of(result):
    return "\n".join(notice.text.message for notice in result.notices)


def codes_of(result):
    return [notice.text.code for notice in result.notices if notice.level == "warning"]


def swap_config_map(folder, files):
    """Replace a folder's keys as the kubelet does for a mounted ConfigMap."""
    version = folder / f"..{time.time_ns()}"
    version.mkdir(parents=True)
    for key, config in files.items():
        (version / key).write_text(text_of(config))
        if not (folder / key).is_symlink():
            (folder / key).symlink_to(f"..data/{key}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").rename(folder / "..data")

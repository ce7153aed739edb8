"""A plan and the daemon's state as JSON for scripts, and that JSON as tables for people."""

from typing import Any

from nvdp import __version__
from nvdp.model import Offer, Plan, State
from nvdp.reporting.tables import table
from nvdp.reporting.view import View

Document = dict[str, Any]


def describe_plan(plan: Plan) -> Document:
    skipped = [
        {"index": index, "state": State.LEFT_OUT, "reason": reason}
        for index, reason in plan.node.skipped.items()
    ]
    return {
        "resources": {
            name: {"capacity": r.capacity, "healthy": r.healthy, "devices": [o.unit.uuid for o in r.offers]}
            for name, r in plan.resources.items()
        },
        "devices": [*map(_describe_offer, plan.offers), *skipped],
        "passDeviceSpecs": plan.delivery.device_specs,
        "warnings": [notice.text for notice in plan.notices if notice.level == "warning"] + list(plan.errors),
    }


def _describe_offer(offer: Offer) -> Document:
    unit = offer.unit
    return {
        "index": unit.index if unit.gpu else f"channel{unit.index}",
        "uuid": unit.uuid,
        "product": unit.product,
        "numa": unit.numa,
        "resource": offer.resource,
        "replicas": offer.replicas if offer.resource else 0,
        "sharing": offer.sharing,
        "state": offer.state,
        "reason": offer.reason,
        # The kubelet keeps records of dead pods; those matter only where something waits on them.
        "holders": sorted({c.holder for c in offer.holders if c.listed or offer.state is State.WAITING}),
    }


def describe(view: View) -> Document:
    plan = view.plan or Plan()
    document = describe_plan(plan)
    for name, resource in document["resources"].items():
        resource["registered"] = name in view.registered
    for offer, device in zip(plan.offers, document["devices"], strict=False):
        health = "unmonitored" if offer.unit.parent in view.unmonitored else "healthy"
        faulty = offer.state is State.UNHEALTHY or offer.unit.uuid in view.faults
        device["health"] = "unhealthy" if faulty else health
    config = view.config
    return document | {
        "version": __version__,
        "config": {
            "path": config.path,
            "key": config.key,
            "hash": config.hash,
            "inForce": bool(config.hash) and not config.problems,
            "problems": config.problems,
        },
        "driverProblem": view.driver_problem,
        "waitingFor": view.waiting_for,
        "resetNeeded": [gpu.uuid for gpu in plan.resets_needed],
    }


def plan_tables(document: Document) -> str:
    resources = [(name, r["capacity"], len(r["devices"])) for name, r in document["resources"].items()]
    devices = [
        (d["index"], d.get("product"), d.get("resource"), _replicas(d), d["state"], d["reason"])
        for d in document["devices"]
    ]
    return "\n\n".join(
        (
            table("RESOURCE CAPACITY DEVICES", resources),
            table("GPU PRODUCT RESOURCE REPLICAS STATE REASON", devices),
        )
    )


def status_tables(document: Document) -> str:
    config = document["config"]
    source = "/".join(filter(None, (config["path"], config["key"]))) or "none given, so the defaults"
    verdict = "in force" if config["inForce"] else "on disk is NOT in force"
    lines = [f"Config: {source} {verdict}" + (f" (serving {config['hash']})" if config["hash"] else "")]
    lines += [f"  {problem}" for problem in config["problems"]]
    notes = {"Driver": document["driverProblem"], "Waiting for": document["waitingFor"]}
    notes["Reset or reboot needed"] = ", ".join(document["resetNeeded"])
    lines += [f"{title}: {note}" for title, note in notes.items() if note]
    resources = [
        (name, r["capacity"], r["healthy"], "yes" if r["registered"] else "no")
        for name, r in document["resources"].items()
    ]
    devices = [
        (
            *(d["index"], d.get("product"), d.get("resource"), _replicas(d), d.get("health"), d["state"]),
            *(",".join(d.get("holders", ())), d["reason"]),
        )
        for d in document["devices"]
    ]
    parts = (
        "\n".join(lines),
        table("RESOURCE CAPACITY HEALTHY REGISTERED", resources),
        table("GPU PRODUCT RESOURCE REPLICAS HEALTH STATE HOLDERS REASON", devices),
        "\n".join(f"Warning: {warning}" for warning in document["warnings"]),
    )
    return "\n\n".join(filter(None, parts))


def _replicas(device: Document) -> str | None:
    if not device.get("resource"):
        return None
    return f"{device['replicas']}" + (f" ({device['sharing']})" if device["sharing"] != "none" else "")

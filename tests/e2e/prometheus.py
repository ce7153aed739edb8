"""A real Prometheus that scrapes nvdp and evaluates the project's rules."""

import json
import re
import subprocess
import urllib.parse
from contextlib import contextmanager, suppress

import yaml

from tests import PROJECT
from tests.support.served import fetch

MONITORING = PROJECT / "deployments/monitoring"


def panel_queries():
    """By the panel's title, with Grafana's variables filled in."""
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return {
        panel["title"]: re.sub(r"\$(resource|namespace|model)", ".*", target["expr"]).replace(
            "$__range", "1h"
        )
        for panel in panels
        for (target,) in [panel["targets"]]
    }


def rule_queries():
    groups = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"]
    return {rule.get("alert") or rule["record"]: rule["expr"] for group in groups for rule in group["rules"]}


@contextmanager
def prometheus(folder, addresses=None, controller=None):
    """`addresses` has the daemons' hosts by node."""
    nodes = (addresses or {"node-1": "127.0.0.1"}).items()
    targets = [{"targets": [f"{host}:9835"], "labels": {"node": node}} for node, host in nodes]
    jobs = [{"job_name": "nvdp", "honor_labels": True, "static_configs": targets}]
    if controller:
        jobs.append({"job_name": "nvdp-controller", "static_configs": [{"targets": [controller]}]})
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": jobs}
    (folder / "prometheus.yaml").write_text(
        json.dumps(config | {"rule_files": [str(MONITORING / "rules.yaml")]})
    )
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
    with subprocess.Popen(
        ["prometheus", *flags, "--web.listen-address=127.0.0.1:9090", "--log.level=error"]
    ) as server:
        try:
            yield
        finally:
            server.kill()


def query(expression, by="resource"):
    """Nothing while Prometheus starts. A query that it refuses fails the test."""
    with suppress(OSError):
        status, text = fetch(f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status in (200, 503), f"{expression}: {text}"
        result = json.loads(text)["data"]["result"] if status == 200 else []
        return {series["metric"].get(by): float(series["value"][1]) for series in result}
    return {}

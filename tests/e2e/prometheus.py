"""A real Prometheus that scrapes the plugin and evaluates the project's rules."""

import json
import subprocess
import urllib.parse
from contextlib import contextmanager, suppress

from tests import PROJECT
from tests.support.served import fetch

MONITORING = PROJECT / "deployments/monitoring"


@contextmanager
def prometheus(folder):
    job = {
        "job_name": "nvdp",
        "static_configs": [{"targets": ["127.0.0.1:9835"], "labels": {"node": "node-1"}}],
    }
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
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


def query(expression):
    with suppress(OSError):
        status, text = fetch(f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(expression)}")
        result = json.loads(text)["data"]["result"] if status == 200 else []
        return {series["metric"].get("resource"): float(series["value"][1]) for series in result}
    return {}

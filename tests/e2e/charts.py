"""Rendering and installing the chart."""

import json

import yaml

from tests import PROJECT
from tests.e2e.rig import run

CHART = PROJECT / "deployments/helm/nvdp"


def helm(command, values, *flags):
    return run(
        "helm", command, "gpus", CHART, "-n", "kube-system", "-f", "-", *flags, stdin=json.dumps(values)
    )


def rendered(values, *flags):
    return [each for each in yaml.safe_load_all(helm("template", values, *flags)) if each]

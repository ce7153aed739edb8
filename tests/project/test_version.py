"""The version is written in several files, and a release that misses one installs the wrong image."""

import re

import pytest

from nvdp import __version__
from tests import PROJECT

VERSION = r"(\d+\.\d+\.\d+)"
# An image's tag, a wheel's name, a shell variable, a chart value, and the published status.
IN_DOCS = rf'(?:nvdp:|nvdp-|TAG=|image\.tag=|devicePlugin\.version=|"nvdp":"){VERSION}'


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ("deployments/helm/nvdp/Chart.yaml", rf"^version: {VERSION}"),
        ("deployments/helm/nvdp/Chart.yaml", rf"^appVersion: {VERSION}"),
        ("deployments/gpu-operator/values.yaml", rf"^  version: {VERSION}"),
        ("README.md docs/*.md", IN_DOCS),
    ],
    ids=["chart", "chart's image", "GPU Operator's image", "docs"],
)
def test_version_is_the_packages(files, pattern):
    found = {
        (path.name, version)
        for glob in files.split()
        for path in PROJECT.glob(glob)
        for version in re.findall(pattern, path.read_text(), re.MULTILINE)
    }
    assert {version for _, version in found} == {__version__}, sorted(found)

"""This module says what the soak installs: the chart's values, the configs among them, and the quota."""

import json
import random
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from pathlib import Path

from nvdp.controller.webhook import certificates
from tests.e2e.charts import CONTROLLER, FULL_NAME, helm
from tests.e2e.rig import MPS_PROGRAMS, kubectl, namespace
from tests.e2e.three_nodes import DRIVER_ROOT, FLEET_VALUES, VALUES
from tests.support.configs import named, partitioned, shared, text_of
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.plugin import nvdp

ALIAS_OF_CARD = {T4: "gpu-t4", A100: "gpu-a100", RTX3090: "gpu-rtx3090", RTX4090: "gpu-rtx4090"}
CARDS_OF_ALIAS = {alias: {card} for card, alias in ALIAS_OF_CARD.items()}
CARDS_OF_ALIAS |= {"gpu-any": set(ALIAS_OF_CARD), "gpu-small": {T4}}
BASE_OF_ALIAS = dict.fromkeys(CARDS_OF_ALIAS, "gpu") | {"gpu-small": "t4"}
PARTIAL_ALIASES = {ALIAS_OF_CARD[RTX3090], ALIAS_OF_CARD[RTX4090]}

TEAM = "team"
TEAM_LIMITS = {T4: 1, RTX4090: 1, A100: 2}  # the first quota, in the order in which they are assigned
_FIRST_RENEWAL = timedelta(minutes=2)


def _with_aliases(config, *names):
    aliases = [{"name": name, "of": BASE_OF_ALIAS[name]} for name in names]
    return {"resources": config.get("resources", {}) | {"aliases": aliases}}


_NAMES = [
    {},
    {},
    _with_aliases({}, "gpu-any"),
    _with_aliases({}, "gpu-any"),
    _with_aliases(named(t4="*T4", ada="*4090"), "gpu-any", "gpu-small"),
    {"resources": {"defaultGpuName": "card-{model}"}},
]
_MPS = [shared("mps", gpu=2), shared("mps", gpu=3)]
_SHARING = [
    {},
    shared(gpu=2),
    shared(gpu=4),
    shared(gpu=2, rename=True),
    {"sharing": {"timeSlicing": {"replicas": 3}}},
    *_MPS,
]
_WHOLE = partitioned("none", key="*A100*")
_LAYOUTS = [_WHOLE, _WHOLE, partitioned(2, key="*A100*"), partitioned(3, "single", "*A100*")]
AT_REST = "at-rest"
# The chart would refuse these, so they are written into its ConfigMap by hand.
INVALID = {
    "unclosed": "sharing: [oops",
    "misspelt": "resources: {gpu: []}",
    "no-replicas": text_of(shared(gpu=0)),
    "binary": "\0",
}

_MPS_PROGRAM = "nvidia-cuda-mps-control"
# Beside these, it has the chart's defaults and values-fleet.yaml.
_FOR_THIS_CLUSTER = {
    "controller": {"hostNetwork": True, "replicas": 2},
    # The stand-in driver must be able to write its state, and no runtime brings NVIDIA's programs.
    "extraEnv": [{"name": "FAKE_NVML_STATE", "value": "/stand-in/nvml.state"}],
    "extraVolumes": [
        {"name": "stand-in", "hostPath": {"path": DRIVER_ROOT}},
        {"name": "mps-program", "hostPath": {"path": str(Path(__file__).with_name("mps-control"))}},
        {"name": "real-mps-program", "hostPath": {"path": str((MPS_PROGRAMS / _MPS_PROGRAM).resolve())}},
    ],
    "extraVolumeMounts": [
        {"name": "stand-in", "mountPath": "/stand-in"},
        {"name": "mps-program", "mountPath": f"/usr/local/bin/{_MPS_PROGRAM}"},
        {"name": "real-mps-program", "mountPath": "/usr/local/bin/real-mps-control"},
    ],
}


class Release:
    """A node's label picks one of `configs`, because an edit of the ConfigMap takes a minute to arrive."""

    def __init__(self, fleet, seed, settings):
        draw = random.Random(f"configs {seed}")
        self.configs = {AT_REST: text_of(_with_aliases({}, "gpu-any") | _WHOLE)}
        for number, sharing in enumerate(_SHARING * 3):
            layout = _WHOLE if sharing in _MPS else draw.choice(_LAYOUTS)  # MPS cannot share a slice
            self.configs[f"config-{number}"] = text_of(draw.choice(_NAMES) | sharing | layout)
        self._values = _FOR_THIS_CLUSTER | {"config": {"map": self.configs, "default": AT_REST}}
        self._flags = [*FLEET_VALUES, *(f"--set={setting}" for setting in settings)]
        self._upgrades = 0
        namespace(TEAM)
        kubectl("-n", "kube-system", "create", "secret", "generic", CONTROLLER)
        self.add_certificate(certificates.RENEW_BEFORE + _FIRST_RENEWAL)
        fleet.install(self._values, *self._flags)
        patch = json.dumps({"data": INVALID})
        kubectl("-n", "kube-system", "patch", f"configmap/{FULL_NAME}-configs", "-p", patch)

    def apply_quota(self, limits):
        """With --force, since no node may have one of the aliases just now."""
        counts = (f"{ALIAS_OF_CARD[card]}={limit}" for card, limit in limits.items())
        written = nvdp("quota", "-n", TEAM, "--assign", "--force", *counts)
        assert written.returncode == 0, written.stderr
        kubectl("apply", "-f", "-", stdin=written.stdout)

    def add_certificate(self, life=certificates.LIFE):
        """As a replica does when it renews. The others must come to trust and to serve it."""
        new = certificates.new(f"{CONTROLLER}.kube-system.svc", datetime.now(UTC), life)
        patch = {"data": {f"v1-{new.expires.timestamp():.0f}.pem": b64encode(new.whole).decode()}}
        kubectl("-n", "kube-system", "patch", f"secret/{CONTROLLER}", "-p", json.dumps(patch))

    def begin_upgrade(self):
        """With no hook, since a reboot could fail the hook's pod."""
        self._upgrades += 1
        values = VALUES | self._values | {"podAnnotations": {"upgrade": str(self._upgrades)}}
        helm("upgrade", values, "--no-hooks", *self._flags)

    def await_rollout(self):
        for workload in (f"daemonset/{FULL_NAME}", f"deployment/{CONTROLLER}"):
            kubectl("-n", "kube-system", "rollout", "status", workload, "--timeout=6m")


def offer_at_rest(node):
    offer = dict.fromkeys(("gpu", "gpu-any"), len(node.cards))
    return offer | {ALIAS_OF_CARD[card]: node.cards.count(card) for card in node.cards}

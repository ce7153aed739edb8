"""This module does to a busy fleet everything that operators and bad luck can, in an order drawn from a seed.

Each node has a churn of its own, and the fleet one more, and they run side by side. An action returns False
if it found nothing to do, and may return a word on what it did for the log.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from math import inf
from pathlib import Path

from tests.e2e.charts import CONTROLLER
from tests.e2e.rig import CHECKPOINT, Refused, api_server_stopped, get, kubectl
from tests.support import processes
from tests.support.gpu_node import CRASHES, HANGS
from tests.support.plugin import nvdp
from tests.support.served import fetch
from tests.support.waiting import eventually
from tools.soak.judge import Slot
from tools.soak.observer import environments
from tools.soak.pod_watch import connect
from tools.soak.published import Truth
from tools.soak.release import AT_REST, INVALID, TEAM_LIMITS
from tools.soak.timeline import (
    AFTERMATH_SECONDS,
    EVERY_NODE,
    KILLED_CONTROLLER,
    KILLED_NVDP,
    REBOOT,
    STOPPED_API_SERVER,
)

_MOST_FLAPS = 3  # each one doubles the hold-down
# The fence's time limit, what the daemon may take after it, and what an admission may delay the signal.
_GRACE_SECONDS = 15 + 4 + 5
_HANG_NOTICED_SECONDS = 30
_START_SECONDS = 200  # the kubelet backs off from a container that keeps ending


class Churn:
    def __init__(self, name, soak, pause):
        self._name = name
        self._soak = soak
        self._pause = pause
        self._random = random.Random(f"{name} {soak.seed}")

    def run(self, weights, seconds):
        own = {action: weight for action, weight in weights.items() if action in vars(type(self)).values()}
        deadline = time.monotonic() + seconds
        while any(own.values()):
            (action,) = self._random.choices(list(own), list(own.values()))
            # A generator of its own, so that what the cluster answers cannot shift the later draws.
            draw = random.Random(self._random.random())
            time.sleep(max(0, min(draw.uniform(*self._pause), deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return
            started_at = time.time()
            if (detail := action(self, draw)) is not False:
                self._soak.timeline.record(
                    self._name, f"{action.__name__} {detail or ''}".strip(), started_at
                )

    def _trouble(self, cause, aftermath=AFTERMATH_SECONDS):
        return self._soak.timeline.trouble(self._name, cause, aftermath)


class FleetChurn(Churn):
    def __init__(self, soak):
        super().__init__(EVERY_NODE, soak, pause=(2, 14))

    def upgrade(self, _):
        self._soak.release.begin_upgrade()
        self._soak.release.await_rollout()

    def change_quota(self, draw):
        cards = draw.sample(list(TEAM_LIMITS), len(TEAM_LIMITS))
        limits = {card: draw.randint(1, 3) for card in cards}
        self._soak.release.apply_quota(limits)
        self._soak.judge.quotas.append((time.time(), limits))
        return str({card.name: limit for card, limit in limits.items()})

    def change_leader(self, _):
        """A holder is named after its host, which with the host's network is its node."""
        node = get("-n", "kube-system", f"lease/{CONTROLLER}")["spec"]["holderIdentity"].partition("_")[0]
        own = ("-l", "app.kubernetes.io/component=controller", f"--field-selector=spec.nodeName={node}")
        kubectl("-n", "kube-system", "delete", "pods", *own, "--wait=false")
        self._await_controllers()
        return node

    def renew_certificate(self, _):
        self._soak.release.add_certificate()

    def drain_node(self, draw):
        node = draw.choice(self._soak.fleet.nodes)
        drained = self._soak.judge.drained_until
        drained[node.name] = inf
        with suppress(Refused):  # the time is up
            kubectl("drain", node.name, "--pod-selector=app in (web, assigned)", "--timeout=12s")
        drained[node.name] = time.time() + 5
        kubectl("uncordon", node.name)
        return node.name

    def burst_on_two_models(self, draw):
        self._soak.workload.burst(self._soak.fleet.mixed.name, draw)

    def kill_controllers(self, draw):
        pids = [pid for pid, env in environments("nvdp").items() if "EVICT_ON_FAULT" in env]
        killed = draw.sample(pids, min(draw.choice([1, 2]), len(pids)))
        with self._trouble(KILLED_CONTROLLER):
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            self._await_controllers()
        return str(len(killed)) if killed else False

    def _await_controllers(self):
        def ready():
            return get("-n", "kube-system", f"deployment/{CONTROLLER}")["status"].get("readyReplicas")

        time.sleep(3)  # for the Deployment to show that one has gone
        eventually(ready, 2, _START_SECONDS)

    def stop_api_server(self, draw):
        with self._trouble(STOPPED_API_SERVER), api_server_stopped():
            time.sleep(draw.choice([3, 8, 18]))


class NodeChurn(Churn):
    def __init__(self, node, soak):
        super().__init__(node.name, soak, pause=(0, 5))
        self.node = node
        self._api = connect()
        self._judge = soak.judge
        self._most_out_of_service = len(node.cards) // 2  # of each kind, so that pods have somewhere to go
        self._flaps = Counter()
        self._sick = set()
        self._cordoned = set()
        self._unanswered = set()
        self._key = AT_REST

    def truth(self):
        return Truth(
            sick=frozenset(self._sick),
            recovering=frozenset(self._flaps.keys() - self._sick),
            cordoned=frozenset(self._cordoned),
            unanswered=frozenset(self._unanswered),
            config_text=self._soak.release.configs.get(self._key),
        )

    def calm(self):
        """No faults, no cordons, and whole GPUs under one name and its aliases."""
        while self._sick:
            self.mend_gpu(self._random)
        for gpu in sorted(self._cordoned | self._unanswered):
            self._uncordon(gpu)
        self._configure(AT_REST)

    def daemon_pid(self):
        """None while it does not run. A child has the daemon's name until it has started."""
        own = (pid for pid, env in environments("nvdp").items() if env.get("NODE_NAME") == self._name)
        return min(own, default=None)

    def _await_daemon(self, other_than=None):
        def is_ready():
            with suppress(OSError):
                is_new = self.daemon_pid() not in (None, other_than)
                return is_new and fetch(f"http://{self.node.address}:9835/readyz")[0] == 200
            return False

        eventually(is_ready, True, _START_SECONDS)

    def _holders(self):
        return self._soak.observer.holders(self.node)

    def _configure(self, key):
        patch = {"metadata": {"labels": {"nvidia.com/device-plugin.config": key}}}
        headers = {"Content-Type": "application/merge-patch+json"}
        self._api.patch(f"/api/v1/nodes/{self._name}", json=patch, headers=headers).raise_for_status()
        self._key = key
        return key

    def _command(self, *arguments):
        """It may well fail while the daemon is replaced."""
        result = nvdp(*arguments, "--on", self._name)
        self._soak.commands[result.returncode == 0] += 1
        if "Traceback" in result.stderr:
            self._soak.findings.append(f"nvdp {arguments[0]} ended in a traceback: {result.stderr}")
        return result

    def _ask_about(self, gpu, verb, *flags):
        result = self._command(verb, gpu, *flags)
        (self._unanswered.add if result.returncode else self._unanswered.discard)(gpu)
        return f"{gpu} {result.stderr.strip()}"

    def _uncordon(self, gpu):
        self._cordoned.discard(gpu)
        return self._ask_about(gpu, "uncordon")

    def _cordon(self, gpu, verb, *flags):
        if len(self._cordoned | self._unanswered) >= self._most_out_of_service:
            return False
        self._cordoned.add(gpu)
        return self._ask_about(gpu, verb, "--reason", "the soak", *flags)

    # Planned changes, which may fail no pod.

    def edit(self, draw):
        return self._configure(draw.choice(list(self._soak.release.configs)))

    def spoil_config(self, draw):
        return self._configure(draw.choice([*INVALID, "no-such-key"]))

    def empty_config_briefly(self, draw):
        """As an editor does while it saves. The file goes with its pod, which an upgrade may replace."""
        with suppress(OSError):
            for path in self.node.sockets.parent.glob(f"pods/*/volumes/*configmap/config/{self._key}"):
                text = path.read_text()
                path.write_text("")
                time.sleep(draw.uniform(0, 2))
                path.write_text(text)
                return None
        return False

    def delete_pod(self, draw):
        if not (holders := self._holders()):
            return False
        self._soak.workload.delete(pod := draw.choice(holders).pod)
        return pod

    def cordon(self, draw):
        return self._cordon(draw.randrange(len(self.node.cards)), "cordon")

    def drain(self, draw):
        slot = Slot(self._name, draw.randrange(len(self.node.cards)))
        self._judge.drained_until[slot] = inf
        outcome = self._cordon(slot.index, "drain", "--force", "--timeout=15s")
        self._judge.drained_until[slot] = time.time() + 5  # for the watch to bring the last eviction
        return outcome

    def uncordon(self, draw):
        gpus = sorted(self._cordoned | self._unanswered)
        return bool(gpus) and self._uncordon(draw.choice(gpus))

    def release_driver(self, draw):
        return self._command("release", "--seconds", draw.randint(1, 5)).stderr.strip()

    def restart_nvdp(self, _):
        if not (pid := self.daemon_pid()):
            return False
        own = {
            "labelSelector": "app.kubernetes.io/name=nvidia-device-plugin",
            "fieldSelector": f"spec.nodeName={self._name}",
        }
        self._api.delete("/api/v1/namespaces/kube-system/pods", params=own).raise_for_status()
        try:
            eventually(Path(f"/proc/{pid}").exists, False, _GRACE_SECONDS)
        except AssertionError:
            if not self._soak.timeline.excuses_at(self._name, time.time()):
                self._soak.findings.append(f"nvdp on {self._name} took over {_GRACE_SECONDS} s to stop")
        self._await_daemon(other_than=pid)
        return None

    def mend_gpu(self, draw):
        if not self._sick:
            return False
        index = draw.choice(sorted(self._sick))
        self._sick.remove(index)
        self.node.gpus[index].lost = 0
        self.node.gpus[index].recovery_action = 0
        return str(index)

    def kill_driver_process(self, _):
        """Nobody plans this, but admission does not depend on that process, so it excuses nothing."""
        children = processes.children(self.daemon_pid())
        for pid in children:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return None if children else False

    # Trouble.

    def fail_gpu(self, draw):
        state = draw.choice([{"lost": 1}, {"recovery_action": 1}])
        return self._sicken(draw, "a GPU's fault", AFTERMATH_SECONDS, xid=79, **state)

    def hang_gpu(self, draw):
        return self._sicken(draw, "a hung GPU", _HANG_NOTICED_SECONDS, lost=HANGS)

    def crash_gpu(self, draw):
        return self._sicken(draw, "a GPU that crashes the driver", AFTERMATH_SECONDS, lost=CRASHES)

    def _sicken(self, draw, cause, aftermath, *, lost=0, recovery_action=0, xid=None):
        """A GPU with a controller's pod is likelier, so that there is something to evict."""
        held = [holder.slot.index for holder in self._holders() if self._soak.pods.seen[holder.pod].owner]
        index = draw.choice([*range(len(self.node.cards)), *held * 4])
        is_exempt = index in self._sick or self._flaps[index] == _MOST_FLAPS
        if is_exempt or len(self._sick) == self._most_out_of_service:
            return False
        self._sick.add(index)
        self._flaps[index] += 1
        with self._trouble(cause, aftermath):
            self.node.gpus[index].lost = lost
            self.node.gpus[index].recovery_action = recovery_action
            if xid:
                self.node.xid(index, xid)
        return str(index)

    def force_delete_pod(self, draw):
        """Only the driver still knows of such a pod, so it is one that uses its GPU."""
        pods = [holder.pod for holder in self._holders() if holder.uses_cuda]
        if not pods:
            return False
        pod = draw.choice(pods)
        self._judge.forgotten.add(pod)
        with self._trouble("a force-deleted pod"):
            self._soak.workload.delete(pod)
            time.sleep(1)  # forced at once, it would get no grace period
            self._soak.workload.delete(pod, gracePeriodSeconds=0)
        return pod

    def kill_kubelet(self, draw):
        with self._trouble("a killed kubelet"):
            self._end_kubelet()
            time.sleep(draw.uniform(0, 1.5))
            self._revive_kubelet()

    def lose_checkpoint(self, draw):
        """The kubelet comes back with no checkpoint, or with half of one."""
        with self._trouble("a lost checkpoint"):
            self._end_kubelet()
            time.sleep(0.5)
            self.damage_checkpoint(draw)
            self._revive_kubelet()

    def damage_checkpoint(self, draw):
        """The kubelet runs on and soon writes it again, so this excuses nothing."""
        checkpoint = self.node.sockets / CHECKPOINT.name
        if draw.random() < 0.5:
            checkpoint.unlink(missing_ok=True)
        else:
            checkpoint.write_text('{"Data":{"PodDeviceEntries":[{"PodUID":')

    def _end_kubelet(self):
        self.node.kill_kubelet()
        self._judge.kubelet_killed_at[self._name] = time.time()

    def _revive_kubelet(self):
        checkpoint, socket = self.node.sockets / CHECKPOINT.name, self.node.sockets / "kubelet.sock"
        if not checkpoint.exists() or not checkpoint.read_text().endswith("}"):
            self._judge.forgotten.update(holder.pod for holder in self._holders())
        socket.unlink(missing_ok=True)
        self.node.restart_kubelet()
        eventually(socket.exists, True, _START_SECONDS)
        self._await_daemon()

    def kill_nvdp(self, draw):
        if not (pid := self.daemon_pid()):
            return False
        # Of a forgotten pod that does not use its GPU, nvdp's state is the only record.
        is_sole_record = any(holder.pod in self._judge.forgotten for holder in self._holders())
        loses_state = draw.random() < 0.25 and not is_sole_record
        with self._trouble(KILLED_NVDP):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            if loses_state:
                self.node.run("find", "/run/nvdp", "-type", "f", "-delete")
            self._await_daemon(other_than=pid)
        return "and lose its state" if loses_state else None

    def reboot(self, _):
        self._judge.rebooting.add(self._name)
        with self._trouble(REBOOT):
            self.node.reboot()
            self._sick.clear()
            self._flaps.clear()
            self._await_daemon()
        self._judge.rebooting.remove(self._name)


PLANNED = {
    FleetChurn.upgrade: 2,
    FleetChurn.change_quota: 3,
    FleetChurn.change_leader: 2,
    FleetChurn.renew_certificate: 1,
    FleetChurn.drain_node: 2,
    FleetChurn.burst_on_two_models: 4,
    NodeChurn.edit: 14,
    NodeChurn.spoil_config: 2,
    NodeChurn.empty_config_briefly: 1,
    NodeChurn.delete_pod: 4,
    NodeChurn.cordon: 2,
    NodeChurn.drain: 2,
    NodeChurn.uncordon: 4,
    NodeChurn.release_driver: 2,
    NodeChurn.restart_nvdp: 1,
    NodeChurn.mend_gpu: 6,
    NodeChurn.kill_driver_process: 2,
}
UNPLANNED = {
    FleetChurn.stop_api_server: 3,
    FleetChurn.kill_controllers: 5,
    NodeChurn.fail_gpu: 8,
    NodeChurn.hang_gpu: 3,
    NodeChurn.crash_gpu: 3,
    NodeChurn.force_delete_pod: 4,
    NodeChurn.kill_kubelet: 3,
    NodeChurn.lose_checkpoint: 2,
    NodeChurn.damage_checkpoint: 3,
    NodeChurn.kill_nvdp: 3,
    NodeChurn.reboot: 2,
}
ENDING_THE_DAEMON = (FleetChurn.upgrade, NodeChurn.restart_nvdp, NodeChurn.kill_nvdp, NodeChurn.reboot)

"""This module does to a busy node everything that operators and bad luck can, in an order drawn from a seed.

An action returns False if it found nothing to do.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

from tests.e2e.rig import CHECKPOINT, SOCKETS, api_server_stopped, kill_kubelet, restart_kubelet
from tests.support.configs import named, partitioned, shared, text_of
from tests.support.gpu_node import CRASHES, HANGS
from tests.support.waiting import eventually
from tools.soak.published import Truth
from tools.soak.timeline import AFTERMATH_SECONDS
from tools.soak.workload import BASE_OF_ALIAS


def _with_aliases(config, *names):
    aliases = [{"name": name, "of": BASE_OF_ALIAS[name]} for name in names]
    return {"resources": config.get("resources", {}) | {"aliases": aliases}}


_BY_MODEL = named(t4="*T4", ada="*4090")
_NAMES = [
    {},
    _with_aliases({}, "gpu-any"),
    _with_aliases({}, "gpu-any"),
    _with_aliases(_BY_MODEL, "gpu-any", "gpu-small"),
    {"resources": {"defaultGpuName": "gpu-{model}"}},
]
_SHARING = [
    {},
    shared(gpu=2),
    shared(gpu=4),
    shared(gpu=2, rename=True),
    {"sharing": {"timeSlicing": {"replicas": 3}}},
]
_WHOLE = partitioned("none", key="*A100*")
_LAYOUTS = [_WHOLE, _WHOLE, partitioned(2, key="*A100*"), partitioned(3, "single", "*A100*")]
_AT_REST = _with_aliases({}, "gpu-any") | _WHOLE
_INVALID = ["sharing: [oops", "resources: {gpu: []}", shared(gpu=0), "\0"]
_MOST_FLAPS = 3  # each one doubles the hold-down
_MOST_OUT_OF_SERVICE = 2  # of each kind, so that pods still have somewhere to go
_GRACE_SECONDS = 19  # the fence's time limit, and what the daemon may take after it
_HANG_NOTICED_SECONDS = 30


class Churn:
    def __init__(self, node, plugin, flags, workload, observer, timeline, seed):
        self._node = node
        self._plugin = plugin
        self._flags = flags
        self._workload = workload
        self._observer = observer
        self._timeline = timeline
        self._random = random.Random(seed)
        self._flaps = Counter()
        self._sick = set()
        self._cordoned = set()
        self._config_text = None
        self.findings = []
        self._configure(_AT_REST)

    def run(self, weights, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self._plugin.process.poll() is None, "nvdp ended by itself"
            (action,) = self._random.choices(list(weights), list(weights.values()))
            started_at = time.time()
            # A generator of its own, so that what the cluster answers cannot shift the later draws.
            if action(self, random.Random(self._random.random())) is not False:
                self._timeline.record(action.__name__, started_at)
            time.sleep(self._random.uniform(0, 2))

    def truth(self):
        sick = frozenset(self._sick)
        return Truth(sick, frozenset(self._flaps) - sick, frozenset(self._cordoned), self._config_text)

    def start_nvdp(self):
        self._plugin.start(None, *self._flags)
        eventually(lambda: self._plugin.run("status").returncode, 0, 60)

    def calm(self):
        """No faults, no cordons, and whole GPUs under one name and its alias."""
        while self.mend_gpu(self._random):
            pass
        for gpu in sorted(self._cordoned):
            self._uncordon(gpu)
        self._configure(_AT_REST)

    def _configure(self, config):
        self._config_text = text_of(config)
        self._plugin.configure(self._config_text)

    def _uncordon(self, gpu):
        is_done = self._plugin.run("uncordon", gpu).returncode == 0
        if is_done:
            self._cordoned.remove(gpu)
        return is_done

    # Planned changes, which may fail no pod.

    def edit(self, draw):
        self._configure(draw.choice(_NAMES) | draw.choice(_SHARING) | draw.choice(_LAYOUTS))

    def spoil_config(self, draw):
        self._plugin.configure(draw.choice(_INVALID))
        self._config_text = None

    def empty_config_briefly(self, draw):
        """As an editor does while it saves."""
        text = self._plugin.config_file.read_text()
        self._plugin.configure("")
        time.sleep(draw.uniform(0, 2))
        self._plugin.configure(text)

    def delete_pod(self, draw):
        pods = [holder.pod for holder in self._observer.holders()]
        return bool(pods) and self._workload.delete(draw.choice(pods))

    def cordon(self, draw):
        gpu = draw.randrange(self._node.state.count)
        if len(self._cordoned) == _MOST_OUT_OF_SERVICE:
            return False
        is_done = self._plugin.run("cordon", gpu, "--reason", "the soak").returncode == 0
        if is_done:
            self._cordoned.add(gpu)
        return is_done

    def uncordon(self, draw):
        return bool(self._cordoned) and self._uncordon(draw.choice(sorted(self._cordoned)))

    def release_driver(self, draw):
        return self._plugin.run("release", "--seconds", draw.randint(1, 5)).returncode == 0

    def restart_nvdp(self, draw):
        self._plugin.process.terminate()
        try:
            if status := self._plugin.process.wait(_GRACE_SECONDS):
                self.findings.append(f"nvdp ended with status {status} on SIGTERM")
        except subprocess.TimeoutExpired:
            self.findings.append(f"nvdp still ran {_GRACE_SECONDS} s after SIGTERM")
            self._plugin.kill()
        time.sleep(draw.uniform(0, 3))
        self.start_nvdp()

    def mend_gpu(self, draw):
        if not self._sick:
            return False
        index = draw.choice(sorted(self._sick))
        self._sick.remove(index)
        self._node.gpus[index].lost = 0
        self._node.gpus[index].recovery_action = 0
        return True

    def kill_driver_process(self, _):
        """Nobody plans this, but admission does not depend on that process, so it excuses nothing."""
        children = subprocess.run(["pgrep", "-P", str(self._plugin.process.pid)], capture_output=True).stdout
        for pid in children.split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        return bool(children)

    # Trouble.

    def fail_gpu(self, draw):
        state = draw.choice([{"lost": 1}, {"recovery_action": 1}])
        return self._sicken(draw, "a GPU's fault", AFTERMATH_SECONDS, xid=79, **state)

    def hang_gpu(self, draw):
        return self._sicken(draw, "a hung GPU", _HANG_NOTICED_SECONDS, lost=HANGS)

    def crash_gpu(self, draw):
        return self._sicken(draw, "a GPU that crashes the driver", AFTERMATH_SECONDS, lost=CRASHES)

    def _sicken(self, draw, cause, aftermath, *, lost=0, recovery_action=0, xid=None):
        index = draw.randrange(self._node.state.count)
        is_exempt = index in self._sick or self._flaps[index] == _MOST_FLAPS
        if is_exempt or len(self._sick) == _MOST_OUT_OF_SERVICE:
            return False
        self._sick.add(index)
        self._flaps[index] += 1
        with self._timeline.trouble(cause, aftermath):
            self._node.gpus[index].lost = lost
            self._node.gpus[index].recovery_action = recovery_action
            if xid:
                self._node.xid(index, xid)
        return True

    def force_delete_pod(self, draw):
        """Only the driver still knows of such a pod, so it is one that uses its GPU."""
        pods = [holder.pod for holder in self._observer.holders() if holder.uses_cuda]
        if not pods:
            return False
        pod = draw.choice(pods)
        self._observer.forgotten.add(pod)
        with self._timeline.trouble("a force-deleted pod"):
            self._workload.delete(pod)
            time.sleep(1)  # forced at once, it would get no grace period
            self._workload.delete(pod, gracePeriodSeconds=0)
        return True

    def kill_kubelet(self, draw):
        with self._timeline.trouble("a killed kubelet"):
            self._end_kubelet()
            time.sleep(draw.uniform(0, 1.5))
            self._revive_kubelet()

    def lose_checkpoint(self, draw):
        """The kubelet comes back with no checkpoint, or with half of one."""
        with self._timeline.trouble("a lost checkpoint"):
            self._end_kubelet()
            time.sleep(0.5)
            self._spoil_checkpoint(draw)
            self._revive_kubelet()

    def damage_checkpoint(self, draw):
        """The kubelet runs on and soon writes it again, so this excuses nothing."""
        self._spoil_checkpoint(draw)

    def _spoil_checkpoint(self, draw):
        if draw.random() < 0.5:
            CHECKPOINT.unlink(missing_ok=True)
        else:
            CHECKPOINT.write_text('{"Data":{"PodDeviceEntries":[{"PodUID":')

    def _end_kubelet(self):
        self._observer.kubelet_killed_at = time.monotonic()
        kill_kubelet()

    def _revive_kubelet(self):
        if not CHECKPOINT.exists() or not CHECKPOINT.read_text().endswith("}"):
            self._observer.forgotten.update(holder.pod for holder in self._observer.holders())
        (SOCKETS / "kubelet.sock").unlink(missing_ok=True)
        restart_kubelet()
        eventually((SOCKETS / "kubelet.sock").exists, True, 60)

    def stop_api_server(self, draw):
        with self._timeline.trouble("a stopped API server"), api_server_stopped():
            self.edit(draw)
            time.sleep(draw.choice([3, 8, 18]))

    def kill_nvdp(self, draw):
        with self._timeline.trouble("a killed nvdp"):
            self._plugin.kill()
            # Of a forgotten pod that does not use its GPU, nvdp's state is the only record.
            is_sole_record = any(
                holder.pod in self._observer.forgotten for holder in self._observer.holders()
            )
            if draw.random() < 0.25 and not is_sole_record:
                shutil.rmtree(self._plugin.state_dir, ignore_errors=True)
            time.sleep(draw.uniform(0, 1.5))
            self.start_nvdp()


PLANNED = {
    Churn.edit: 12,
    Churn.spoil_config: 2,
    Churn.empty_config_briefly: 1,
    Churn.delete_pod: 3,
    Churn.cordon: 3,
    Churn.uncordon: 3,
    Churn.release_driver: 2,
    Churn.restart_nvdp: 3,
    Churn.mend_gpu: 6,
    Churn.kill_driver_process: 2,
}
UNPLANNED = {
    Churn.fail_gpu: 4,
    Churn.hang_gpu: 3,
    Churn.crash_gpu: 3,
    Churn.force_delete_pod: 4,
    Churn.kill_kubelet: 3,
    Churn.lose_checkpoint: 2,
    Churn.damage_checkpoint: 3,
    Churn.stop_api_server: 2,
    Churn.kill_nvdp: 4,
}

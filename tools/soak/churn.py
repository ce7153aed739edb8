"""Everything that can happen to a busy node, drawn from a seed."""

import random
import shutil
import time
from collections import Counter

from tests.e2e.rig import Pod, allocatable, container, get, kill_kubelet, kubectl, restart_kubelet
from tests.support.configs import named, partitioned, shared

WHOLE = partitioned("none", key="*A100*")
_NAMES = [{}, {}, named(t4="*T4", ada="*4090"), {"resources": {"defaultGpuName": "gpu-{model}"}}]
_SHARING = [{}, {}, shared(gpu=2), shared(gpu=3), shared(gpu=2, rename=True)]
_SHARING += [{"sharing": {"timeSlicing": {"replicas": 2}}}]
_LAYOUTS = [WHOLE, WHOLE, partitioned(2, key="*A100*"), partitioned(3, "single", "*A100*")]
_INVALID = ["", "sharing: [oops", "resources: {gpu: []}", shared(gpu=0), "\0"]
_MOST_PODS = 14
_MOST_FLAPS = 3  # each one doubles the hold-down


class Churn:
    def __init__(self, node, plugin, observer, seed):
        self._node, self._plugin, self._observer, self._random = node, plugin, observer, random.Random(seed)
        self._flaps, self._sick, self._pods = Counter(), set(), 0
        self.done = Counter()

    def run(self, seconds, *, kills_nvdp):
        weights = {
            self.start_pod: 40,
            self.delete_pod: 8,
            self.edit: 12,
            self.spoil_config: 3,
            self.fail_gpu: 3,
        }
        weights |= {self.mend_gpu: 8, self.kill_kubelet: 2, self.kill_nvdp: 4 * kills_nvdp}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self._plugin.process.poll() is None, "nvdp ended by itself"
            (action,) = self._random.choices(list(weights), list(weights.values()))
            # A generator of its own, so that what the cluster answers cannot shift the later draws.
            self.done[action.__name__] += action(random.Random(self._random.random())) is not False
            time.sleep(self._random.uniform(0, 0.8))

    def start_pod(self, draw):
        self._sweep()
        names = sorted(allocatable())
        if not names:
            return False
        self._pods += 1
        name, seconds = f"pod-{self._pods}", draw.choice([2, 5, 10, 30])
        env = [{"name": "SOAK_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]
        env += [{"name": "SOAK_POD", "value": name}, {"name": "SOAK_SECONDS", "value": str(seconds)}]
        fields = {"env": env, "command": ["sh", "-c", f"trap exit TERM; sleep {seconds} & wait"]}
        work = [container("work", {draw.choice(names): 1}, **fields)]
        as_init = {"initContainers": work, "containers": [container("main", {}, command=["sleep", "3"])]}
        return Pod(name, {}, restartPolicy="Never", **draw.choice([{"containers": work}] * 3 + [as_init]))

    def delete_pod(self, draw):
        pods = self._own_pods()
        return bool(pods) and self._delete([draw.choice(pods)])

    def edit(self, draw):
        self._plugin.configure(draw.choice(_NAMES) | draw.choice(_SHARING) | draw.choice(_LAYOUTS))

    def spoil_config(self, draw):
        self._plugin.configure(draw.choice(_INVALID))

    def fail_gpu(self, draw):
        gpu = draw.randrange(self._node.state.count)
        if gpu in self._sick or self._flaps[gpu] == _MOST_FLAPS:
            return False
        self._sick.add(gpu)
        self._flaps[gpu] += 1
        self._node.gpus[gpu].lost, self._node.gpus[gpu].recovery_action = draw.choice([(1, 0), (0, 1)])
        return self._node.xid(gpu, 79)

    def mend_gpu(self, _):
        if not self._sick:
            return False
        gpu = self._node.gpus[self._sick.pop()]
        gpu.lost = gpu.recovery_action = 0
        return True

    def kill_kubelet(self, draw):
        kill_kubelet()
        time.sleep(draw.uniform(0, 1.5))
        restart_kubelet()
        time.sleep(0.2)

    def kill_nvdp(self, draw):
        self._plugin.kill()
        if draw.random() < 0.25:
            self.edit(draw)  # with no state it has no last good config
            shutil.rmtree(self._plugin.state_dir, ignore_errors=True)
        time.sleep(draw.uniform(0, 1.5))
        self._plugin.start()
        while not (self._plugin.state_dir / "config.json").exists():
            time.sleep(0.05)

    def calm(self):
        """No pods, no faults, and whole GPUs under one name."""
        while self.mend_gpu(None):
            pass
        self._delete(self._own_pods())
        self._plugin.configure(WHOLE)

    def _own_pods(self):
        pods = sorted(get("pods")["items"], key=lambda pod: pod["metadata"]["creationTimestamp"])
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def _sweep(self):
        """Finished pods, and the oldest of those that wait for a name which may never return."""
        pods = self._own_pods()
        if len(pods) >= _MOST_PODS:
            waiting = [pod for pod in pods if "nodeName" not in pod["spec"]]
            self._delete([p for p in pods if p["status"]["phase"] in ("Succeeded", "Failed")] + waiting[:3])

    def _delete(self, pods):
        names = [pod["metadata"]["name"] for pod in pods]
        self._observer.deleted.update(names)
        if names:
            kubectl("delete", "pod", "--wait=false", "--ignore-not-found", *names)

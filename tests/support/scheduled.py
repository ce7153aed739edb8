"""A node with two models, between a scheduler that lags and a kubelet that admits whole pods in turn."""

from collections import Counter

from msgspec.structs import replace

from nvdp.model import Claim, uuid_of
from nvdp.planning.allocation import Withheld
from nvdp.planning.holders.allocation_state import Checkpoint, KubeletSnapshot, Listing
from nvdp.planning.matching import NoCardFits
from tests.support.configs import MIXED_ALIASES
from tests.support.reconciled import ModelledKubelet, Reconciled

GPU = "nvidia.com/gpu"
STEP_SECONDS = 0.05
_SCHEDULER_LAG_STEPS = 10


class Rejected(Exception):
    pass


class PodKubelet(ModelledKubelet):
    """It allocates container by container, and writes its checkpoint after each."""

    def __init__(self):
        super().__init__()
        self.pods = {}  # those that it has begun to admit, by name
        self.claims = []
        self._recorded = ()

    def read(self, now):
        self._forget_dead_pods()
        inits = {
            (name, container.name)
            for name, pod in self.pods.items()
            for container in pod.spec.init_containers
            if container.restart_policy != "Always"
        }
        listed = (
            Claim(*claim.key, claim.holder, claim.container, listed=True)
            for claim in self.claims
            if (claim.holder, claim.container) not in inits
        )
        listing = Listing(frozenset({"kube-system/nvdp", *self.pods}), tuple(listed))
        return KubeletSnapshot(now, str(self.run), Checkpoint(self._writes, self._recorded), listing)

    def _forget_dead_pods(self):
        self.claims = [claim for claim in self.claims if claim.holder in self.pods]

    def _write(self):
        self._recorded = tuple(
            claim._replace(holder=f"the pod with UID {claim.pod_uid}") for claim in self.claims
        )
        self._writes += 1
        self.watcher.poll_now()

    def admit(self, pod, parts, chance, allocatable):
        """Yields while a call waits. Raises Rejected."""
        self.pods[pod.metadata.path] = pod
        counted = sum((each.spec.requests() for each in self.pods.values()), Counter())
        yield from self._allocate(pod, parts, chance)
        # A count that the Node has too low is raised to the devices that are allocated by now.
        for name in pod.spec.requests():
            allocated = {claim.device_id for claim in self.claims if claim.resource == name}
            if counted[name] > max(allocatable.get(name, 0), len(allocated)):
                raise Rejected(f"OutOf{name}")

    def _allocate(self, pod, parts, chance):
        reusable = {}
        for container in pod.spec.all_containers:
            requests = container.requests()
            self._forget_dead_pods()
            for name in chance.sample(sorted(requests), len(requests)):
                pool = reusable.setdefault(name, set())
                device_ids = chance.sample(sorted(pool), min(len(pool), requests[name]))
                if len(device_ids) < requests[name]:
                    device_ids = yield from self._choose(name, device_ids, requests[name], parts, chance)
                try:
                    (answer,) = parts.plans.allocate(name, [device_ids])
                except Withheld as refusal:
                    raise Rejected(refusal) from None
                owner = {
                    "holder": pod.metadata.path,
                    "container": container.name,
                    "pod_uid": pod.metadata.uid,
                }
                self.claims += [claim._replace(**owner) for claim in answer.claims]
                is_plain_init = container in pod.spec.init_containers and container.restart_policy != "Always"
                reusable[name] = pool | set(device_ids) if is_plain_init else pool - set(device_ids)
                yield
            self._write()

    def _choose(self, name, reused, size, parts, chance):
        held = {
            claim.device_id for claim in self.claims if claim.resource == name and claim.holder in self.pods
        }
        free = sorted(self.healthy.get(name, set()) - held)
        if len(free) + len(reused) < size:
            raise Rejected(f"too few of {name}")
        if not parts.plans.plan.resources[name].is_steered:
            return reused + chance.sample(free, size - len(reused))
        try:
            return (yield from parts.steering.steer(name, free + reused, reused, size))
        except NoCardFits as refusal:
            raise Rejected(refusal) from None


class Scheduled(Reconciled):
    def __init__(self, folder, node, chance):
        super().__init__(folder, node, fence=True, overrides=MIXED_ALIASES)
        self.kubelet = PodKubelet()
        self.chance = chance
        self.pending = []
        self.bound = {}
        self.rejected = {}
        self.seconds = {}  # from binding to admission
        self.queue = []
        self._admitting = None
        self._bound_at = {}
        self._node_views = []

    def submit(self, *pods):
        self.pending += pods
        return self

    def end(self, name):
        del self.bound[f"default/{name}"]
        self.kubelet.pods.pop(f"default/{name}", None)
        self.api.bind(*self.bound.values())

    def update_node(self):
        self.api.kubelet_writes({name: len(device_ids) for name, device_ids in self.kubelet.healthy.items()})

    def bind(self, pod):
        self.bound[pod.metadata.path] = pod
        self._bound_at[pod.metadata.name] = self.clock()
        self.queue.append(pod)
        self.api.bind(*self.bound.values())

    def step(self, seconds=STEP_SECONDS):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.workers.advance(STEP_SECONDS)
            self._schedule()
            self._admit()
        return self

    def models_of(self, name, container=None):
        products = {unit.uuid: unit.product for unit in self.driver.node.units()}
        claims = (
            claim for claim in self.kubelet.claims if claim.holder == f"default/{name}" and not claim.base
        )
        return [
            products[uuid_of(c.device_id)].split()[-1] for c in claims if container in (None, c.container)
        ]

    def _schedule(self):
        self._node_views = [*self._node_views[-_SCHEDULER_LAG_STEPS:], Counter(self.api.allocatable)]
        for pod in list(self.pending):
            requested = sum((other.spec.requests() for other in (pod, *self.bound.values())), Counter())
            if all(requested[name] <= self._node_views[0][name] for name in pod.spec.requests()):
                self.pending.remove(pod)
                self.bind(pod)

    def _admit(self):
        if self._admitting is None and self.queue:
            self._admitting = self.kubelet.admit(self.queue[0], self.parts, self.chance, self.api.allocatable)
        if self._admitting is None:
            return
        pod = self.queue[0]
        try:
            next(self._admitting)
            return
        except StopIteration:
            self.seconds[pod.metadata.name] = self.clock() - self._bound_at.get(pod.metadata.name, 0)
            self.bound[pod.metadata.path] = replace(pod, status=replace(pod.status, start_time="now"))
            self.api.bind(*self.bound.values())
        except Rejected as rejection:
            self.rejected[pod.metadata.name] = str(rejection)
            self.end(pod.metadata.name)
        self._admitting = None
        self.queue.pop(0)

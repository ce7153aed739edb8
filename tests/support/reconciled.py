"""A reconciler whose parts are plain values, so that a test needs no socket, thread or sleep."""

from dataclasses import replace

from nvdp.daemon.config.config_files import Source
from nvdp.daemon.config.config_store import NO_LABEL, ConfigStore
from nvdp.daemon.cordons import CordonStore
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.daemon.history_files import HistoryFiles
from nvdp.daemon.outputs import Outputs
from nvdp.daemon.reconciler import Parts, Reconciler
from nvdp.daemon.serve_options import Options
from nvdp.features.fence.node_fence import NodeFence
from nvdp.features.steering.steering import Steering
from nvdp.hardware import catalog
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.mps import shared_files
from nvdp.planning.facts import Mps
from nvdp.planning.holders import allocation_state
from nvdp.reporting import status_document
from nvdp.simulation.node import SimulatedNode
from tests.support.api_model import ApiModel
from tests.support.configs import short, text_of
from tests.support.kubelet_model import Booking, KubeletModel
from tests.support.virtual_time import VirtualWorkers


class ManualDriver(SimulatedNode):
    """A MIG change lasts until `finish_change`, and the driver is absent while `problem` is set."""

    def __init__(self, node, clock):
        super().__init__(node, clock=clock)
        self.problem = None
        self.change = None
        self.changed = []  # the index of each GPU that a change began on

    def take(self):
        snapshot, events = super().take()
        if self.problem:
            return DriverSnapshot(GpuInventory(), self.problem), events
        return replace(snapshot, changing=frozenset([self.change.gpu.uuid] if self.change else [])), events

    def repartition(self, change, *upcoming):
        assert self.change is None, "a second change began during the first"
        self.change = change
        self.changed.append(change.gpu.index)

    def finish_change(self):
        if self.change:
            super().repartition(self.change)
            self.change = None


class ModelledKubelet(KubeletModel):
    """It is read anew for each pass, and gets each list at once unless it `is_slow`."""

    def __init__(self, clock):
        super().__init__()
        self.is_slow = False
        self._clock = clock
        self._resources = {}
        self._state = None
        self._stored = {}

    def reconnect(self, stored):
        self._resources = {}
        self._state = None
        self._stored = stored

    def start(self):
        super().start()
        self._resources = {}

    def allocation_state(self):
        self._state = allocation_state.observe(self._state, self.read(self._clock()), self._stored)
        return self._state

    def poll_fast(self, fast):
        """Every pass reads it."""

    def serve(self, resources):
        if self.is_slow or not self.up:
            return
        for name in self._resources.keys() - resources.keys():
            self.receive(name, [])
        for name, resource in resources.items():
            if name not in self._resources or self._resources[name].listing != resource.listing:
                self.receive(name, list(resource.devices()))
        self._resources = resources

    def delivered(self):
        return self._resources

    def rewrite_checkpoint(self):
        for name, resource in self._resources.items():
            self.receive(name, list(resource.devices()))
        return bool(self._resources)


class ModelledMps:
    """`nvdp mps-daemon`, which carries out the orders only when it is told to."""

    def __init__(self, root, kubelet):
        self.root = root
        self.running = {}
        self.is_dead = False
        self.kubelet = kubelet

    def obey(self):
        orders = shared_files.read_orders(self.root) or {}
        in_use = {booking.resource for booking in self.kubelet.running.values() if booking.mps}
        kept = {name: daemon for name, daemon in self.running.items() if name in in_use}
        unmoved = {name: order for name, order in orders.items() if order.gpus == kept.get(name, order).gpus}
        self.running = kept | unmoved
        self.is_dead = False

    def report(self, now):
        if self.running or self.root.exists():
            answering = () if self.is_dead else tuple(self.running)
            shared_files.write_report(self.root, Mps(self.running, answering, at=now))


class Reconciled:
    def __init__(self, folder, node="workstation", *, fence=False, **options):
        self.workers = VirtualWorkers(100.0)
        self.boot = "first boot"
        self.driver = ManualDriver(catalog.load(node) if isinstance(node, str) else node, self.clock)
        self.kubelet = ModelledKubelet(self.clock)
        self.api = ApiModel(self.clock) if fence else None
        self.mps = ModelledMps(folder / "mps", self.kubelet)
        paths = KubeletPaths(folder / "plugins/kubelet.sock", folder / "pods.sock")
        self.options = Options(
            paths, folder / "state", folder / "config.yaml", hold_down_seconds=10, **options
        )

    def clock(self):
        return self.workers.now

    def start(self, config, passes=4):
        """Also a restart: only the files, the driver and the kubelet stay."""
        options = self.options if config is not None else replace(self.options, config_path=None)
        self.workers.stop()
        self.workers = VirtualWorkers(self.clock())
        self.source = self._source(config)
        history_files = HistoryFiles(options.state_dir, self.boot, options.kubelet.socket)
        history, admitted = history_files.load()
        self.kubelet.reconnect(admitted)
        plans = PlanStore(history, self.clock)
        fence = self.api and NodeFence(self.api.connect(), self.workers, options.fence_seconds)
        self.parts = Parts(
            driver=self.driver,
            kubelet=self.kubelet,
            kubelet_paths=options.kubelet,
            config=ConfigStore(options, lambda: self.source, lambda: NO_LABEL),
            plans=plans,
            health=HealthTracker(options.state_dir, self.boot, options.hold_down_seconds),
            cordons=CordonStore(options.kubelet.durable_dir),
            history=history_files,
            outputs=Outputs(options),
            runtime=self.driver,
            cdi_names=lambda flags, snapshot: None,
            fence=fence,
            steering=fence and Steering(plans, fence, lambda: self.kubelet.read(self.clock()), self.workers),
            clock=self.clock,
        )
        self.reconciler = Reconciler(self.parts)
        return self.run(passes=passes)

    def edit(self, config, passes=4):
        self.source = self._source(config)
        return self.run(passes=passes)

    def run(self, seconds=0.0, passes=4):
        self.workers.advance(seconds)
        for _ in range(passes):
            self.workers.advance(0.8)
            self.reconcile()
        return self

    def reconcile(self):
        self.mps.report(self.clock())
        self.reconciler.reconcile()
        self.workers.advance()

    def admit(self, pod, name="gpu", *, init_only=False):
        """Gives the device that the pod got."""
        resource, device_id = next(key for key in self.kubelet.free() if key[0] == f"nvidia.com/{name}")
        (answer,) = self.parts.plans.allocate(resource, [[device_id]])
        self.kubelet.record(pod, Booking(resource, device_id, init_only, mps=answer.claims[0].mps))
        self.run()
        return device_id

    def offered(self):
        return short({name: len(device_ids) for name, device_ids in self.kubelet.healthy.items()})

    def status(self):
        return status_document.describe(self.reconciler.view).as_dict()

    def codes(self):
        """Why each device is not offered."""
        return [device["code"] for device in self.status()["devices"]]

    def warning_codes(self):
        return [warning.code for warning in status_document.warnings_of(self.reconciler.view)]

    def _source(self, config):
        if config is None:
            return Source()
        if "mps" in str(config) or self.mps.root.exists():
            config = config | {"flags": {"mpsRoot": str(self.mps.root), **config.get("flags", {})}}
        return Source(str(self.options.config_path), {"": text_of(config)})

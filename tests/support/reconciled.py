"""A reconciler whose parts are plain values, so that a test needs no socket, thread or sleep."""

from dataclasses import replace

from nvdp.daemon.config_files import Source
from nvdp.daemon.config_store import NO_LABEL, ConfigStore
from nvdp.daemon.cordons import CordonStore
from nvdp.daemon.fence_gate import FenceGate
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.daemon.outputs import Outputs
from nvdp.daemon.reconciler import Parts, Reconciler
from nvdp.daemon.serve_options import Options
from nvdp.daemon.state import HistoryFiles
from nvdp.hardware import catalog
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.planning.holders import allocation_state
from nvdp.reporting import status_document
from nvdp.simulation.node import SimulatedNode
from tests.support.configs import short, text_of
from tests.support.kubelet_model import Booking, KubeletModel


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


class ManualFence:
    def __init__(self):
        self.outcome = "waiting"
        self.allocatable = {}
        self.counts = {}
        self.rewrites = 0

    def apply(self, counts, closed, claims):
        self.counts = counts
        self.allocatable = short(
            {name: healthy for name, (_, healthy) in counts.items() if name not in closed}
        )

    def write_again(self):
        self.rewrites += 1

    def verdict(self, names):
        return self.outcome


class Reconciled:
    def __init__(self, folder, node="workstation"):
        self.now = 100.0
        self.boot = "first boot"
        self.driver = ManualDriver(catalog.load(node), self.clock)
        self.kubelet = ModelledKubelet(self.clock)
        self.fence = None
        paths = KubeletPaths(folder / "plugins/kubelet.sock", folder / "pods.sock")
        self.options = Options(paths, folder / "state", folder / "config.yaml", hold_down_seconds=10)

    def clock(self):
        return self.now

    def start(self, config):
        """Also a restart: only the files, the driver and the kubelet stay."""
        options = self.options
        self.source = self._source(config)
        history_files = HistoryFiles(options.state_dir, self.boot, options.kubelet.socket)
        history, admitted = history_files.load()
        self.kubelet.reconnect(admitted)
        self.parts = Parts(
            driver=self.driver,
            kubelet=self.kubelet,
            kubelet_paths=options.kubelet,
            config=ConfigStore(options, lambda: self.source, lambda: NO_LABEL),
            plans=PlanStore(history, self.clock),
            health=HealthTracker(options.state_dir, self.boot, options.hold_down_seconds),
            cordons=CordonStore(options.kubelet.durable_dir),
            history=history_files,
            outputs=Outputs(options),
            runtime=self.driver,
            cdi_names=lambda flags, snapshot: None,
            fence=self.fence and FenceGate(lambda: self.fence, options.fence_seconds),
            clock=self.clock,
        )
        self.reconciler = Reconciler(self.parts)
        return self.run()

    def edit(self, config):
        self.source = self._source(config)
        return self.run()

    def run(self, seconds=0.0, passes=4):
        self.now += seconds
        for _ in range(passes):
            self.now += 0.8
            self.reconciler.reconcile()
        return self

    def admit(self, pod, name="gpu", *, init_only=False):
        """Gives the device that the pod got."""
        resource, device_id = next(key for key in self.kubelet.free() if key[0] == f"nvidia.com/{name}")
        self.parts.plans.allocate(resource, [[device_id]])
        self.kubelet.record(pod, Booking(resource, device_id, init_only))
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
        return [warning["code"] for warning in self.status()["warningDetails"]]

    def _source(self, config):
        return Source(str(self.options.config_path), {"": text_of(config)})

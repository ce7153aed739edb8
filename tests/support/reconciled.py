"""The reconciler among models of its parts, in virtual time, so that a test needs no socket, thread or sleep.

A pass runs only on a wake or when the last one has said so, and each model wakes it no more often than the
real part does. So a test fails if a wake or a due time is missing.
"""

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
from nvdp.hardware.driver.client import POLL_SECONDS
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.watcher import KubeletWatcher
from nvdp.mps import shared_files
from nvdp.planning.facts import MigFailure, Mps
from nvdp.reporting import status_document
from nvdp.simulation.node import SimulatedNode
from nvdp.support.workers import NEVER
from tests.support.api_model import ApiModel
from tests.support.configs import short, text_of
from tests.support.kubelet_model import Booking, KubeletModel
from tests.support.virtual_time import VirtualWorkers

SETTLE_SECONDS = 3.2  # longer than a fence and a poll of the driver, and shorter than one of an idle kubelet


class ManualDriver(SimulatedNode):
    """A MIG change lasts until `finish_change`, and the driver is absent while `problem` is set."""

    def __init__(self, node, clock):
        super().__init__(node, clock=clock)
        self.problem = None
        self.change = None
        self.changed = []  # the index of each GPU that a change began on

    def connect(self, workers):
        self._snapshot = DriverSnapshot()
        self._is_wanted = False
        self._workers = workers
        self._job = workers.essential_job("driver", self.poll)

    def poll(self, now):
        before = self._snapshot
        is_released = now < self._released_until
        inventory = before.inventory
        if not (is_released and inventory):
            inventory = GpuInventory() if self.problem else replace(self.inventory(), polled_at=now)
        released_until = self._released_until if is_released else None
        self._snapshot = DriverSnapshot(
            inventory, self.problem, frozenset(), self._mig_failures, released_until
        )
        timeless = before.inventory and replace(inventory, polled_at=before.inventory.polled_at)
        if self._is_wanted or not timeless or replace(self._snapshot, inventory=timeless) != before:
            self._workers.wake("the driver")
        self._is_wanted = False
        return released_until or now + POLL_SECONDS

    def poll_now(self):
        self._is_wanted = True
        self._job.wake()

    def raise_event(self, event):
        self._events.put(event)
        self._workers.wake("a GPU's fault")

    def take(self):
        events = [self._events.get() for _ in range(self._events.qsize())]
        return replace(
            self._snapshot, changing=frozenset([self.change.gpu.uuid] if self.change else [])
        ), events

    def repartition(self, change, *upcoming):
        assert self.change is None, "a second change began during the first"
        self.change = change
        self.changed.append(change.gpu.index)

    def finish_change(self, failure=None):
        if change := self.change:
            if failure:
                self._mig_failures = {
                    change.gpu.uuid: MigFailure(str(change.layout), failure, "no", self._clock())
                }
            else:
                super().repartition(change)
            self.change = None
            self._is_wanted = True
            self.poll(self._clock())


class ModelledKubelet(KubeletModel):
    """It gets each list at once, but none between `stall` and `resume`."""

    def __init__(self):
        super().__init__()
        self.live_pods = None  # names by UID, as the daemon's watch of its pods has them
        self._is_stalled = False

    def connect(self, workers, stored):
        self._planned = {}
        self._delivered = {}
        self._must_rewrite = False
        self._workers = workers
        self.watcher = KubeletWatcher(
            lambda _: self.read(workers.clock()), workers, stored, lambda: self.live_pods
        )
        self._job = workers.essential_job("lists", self.get_lists)

    def serve(self, resources):
        self._planned = resources
        self._job.wake()

    def delivered(self):
        return self._delivered

    def rewrite_checkpoint(self):
        self._must_rewrite = bool(self._delivered)
        self._job.wake()
        return self._must_rewrite

    def get_lists(self, _now=None):
        if self._is_stalled or not self.up:
            return NEVER
        before = {name: resource.listing for name, resource in self._delivered.items()}
        after = {name: resource.listing for name, resource in self._planned.items()}
        for name in sorted(before.keys() | after.keys()):
            if self._must_rewrite or before.get(name) != after.get(name):
                self.receive(name, list(self._planned[name].devices()) if name in after else [])
        self._delivered = self._planned
        self._must_rewrite = False
        if before != after:
            self._workers.wake("the kubelet's stream")
        return NEVER

    def stall(self):
        self._is_stalled = True

    def resume(self):
        self._is_stalled = False
        self._job.wake()

    def stop(self):
        super().stop()
        self._delivered = {}
        self.watcher.poll_now()

    def start(self):
        super().start()
        self._delivered = {}
        self.watcher.poll_now()
        self._job.wake()

    def _write(self):
        super()._write()
        self.watcher.poll_now()


class ModelledMps:
    """`nvdp mps-daemon`, which carries out the orders only when it is told to."""

    def __init__(self, root, kubelet):
        self.root = root
        self.running = {}
        self.is_dead = False
        self.kubelet = kubelet

    def connect(self, workers):
        self._workers = workers
        self._job = workers.essential_job("mps", self.report)

    def obey(self):
        orders = shared_files.read_orders(self.root) or {}
        in_use = {booking.resource for booking in self.kubelet.running.values() if booking.mps}
        kept = {name: daemon for name, daemon in self.running.items() if name in in_use}
        unmoved = {name: order for name, order in orders.items() if order.gpus == kept.get(name, order).gpus}
        self.running = kept | unmoved
        self.is_dead = False
        self._job.wake()

    def report(self, now):
        if not (self.running or self.root.exists()):
            return NEVER
        answering = () if self.is_dead else tuple(self.running)
        shared_files.write_report(self.root, Mps(self.running, answering, at=now))
        self._workers.wake("the MPS report")
        return now + 1


class Reconciled:
    def __init__(self, folder, node="workstation", *, fence=False, **options):
        self.workers = VirtualWorkers(100.0)
        self.boot = "first boot"
        self.driver = ManualDriver(catalog.load(node) if isinstance(node, str) else node, self.clock)
        self.kubelet = ModelledKubelet()
        self.api = ApiModel(self.clock) if fence else None
        self.mps = ModelledMps(folder / "mps", self.kubelet)
        paths = KubeletPaths(folder / "plugins/kubelet.sock", folder / "pods.sock")
        self.options = Options(
            paths, folder / "state", folder / "config.yaml", hold_down_seconds=10, **options
        )

    def clock(self):
        return self.workers.now

    def start(self, config, seconds=SETTLE_SECONDS):
        """Also a restart: only the files, the driver and the kubelet stay."""
        options = self.options if config is not None else replace(self.options, config_path=None)
        self.workers.stop()
        held_back = self.workers.held_back
        self.workers = workers = VirtualWorkers(self.clock())
        workers.held_back = held_back
        self.source = self._source(config)
        history_files = HistoryFiles(options.state_dir, self.boot, options.kubelet.socket)
        history, admitted = history_files.load()
        self.kubelet.connect(workers, admitted)
        self.driver.connect(workers)
        self.mps.connect(workers)
        plans = PlanStore(history, self.clock)
        fence = self.api and NodeFence(self.api.connect(), self.workers, options.fence_seconds)
        self.parts = Parts(
            driver=self.driver,
            plugins=self.kubelet,
            kubelet=self.kubelet.watcher,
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
            steering=fence and Steering(plans, fence, self.kubelet.watcher, workers),
            other_warnings=workers.failures,
            clock=self.clock,
        )
        self.reconciler = Reconciler(self.parts)
        workers.main_loop("reconciler", lambda _: self.reconciler.reconcile())
        return self.run(seconds)

    def edit(self, config, seconds=SETTLE_SECONDS):
        self.source = self._source(config)
        self.workers.wake("the config file")
        return self.run(seconds)

    def operator(self):
        """The parts, for a change that a command would make. It wakes the reconciler, as a command does."""
        self.workers.wake("an operator's request")
        return self.parts

    def begin_stop(self):
        self.reconciler.begin_stop()
        self.workers.wake("a request to stop")

    def run(self, seconds=SETTLE_SECONDS):
        self.workers.advance(seconds)
        return self

    def skip(self, seconds):
        """Time in which nothing runs, which is far quicker than thousands of polls."""
        self.workers.now += seconds
        return self.run()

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

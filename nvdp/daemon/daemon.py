"""This module builds the reconciler's parts, and runs a pass when one of them wakes it or one is due.

Each slow poll of the config brings a pass too. That mends what gives no event, such as a lost labels file.
"""

import fcntl
import logging
import os
import sys
import threading
from contextlib import ExitStack

from nvdp import __version__
from nvdp.daemon import control_socket, readiness, requests
from nvdp.daemon.api_features import ApiFeatures
from nvdp.daemon.config.config_store import ConfigStore
from nvdp.daemon.config.config_watch import ConfigWatch
from nvdp.daemon.cordons import CordonStore
from nvdp.daemon.folder_watch import FolderWatch
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.daemon.history_files import HistoryFiles
from nvdp.daemon.outputs import Outputs
from nvdp.daemon.reconciler import Parts, Reconciler
from nvdp.daemon.serve_options import Options
from nvdp.features.steering.steering import Scheduler, Steering
from nvdp.features.use.meter import MeterParts, UseMeter
from nvdp.hardware.cdi.resolver import CdiResolver
from nvdp.hardware.driver.client import DriverClient
from nvdp.hardware.driver.interface import Driver
from nvdp.hardware.runtime import HostRuntimeFiles, RuntimeFiles
from nvdp.kubelet.manager import PluginManager
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.servicer import ServicerParts
from nvdp.kubelet.watcher import KubeletReader, KubeletWatcher
from nvdp.mps.shared_files import REPORT
from nvdp.reporting import web
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason
from nvdp.support.state_file import boot_id, kept_files
from nvdp.support.workers import Workers, side_job_failure

log = logging.getLogger(__name__)
_STOP_SECONDS = 0.6  # for each of the kubelet and the driver
_API_STOP_SECONDS = 2.0
_LOCK_POLL_SECONDS = 0.2
_FIRST_PLAN_SECONDS = 5.0
# An admission takes Python's global lock about twenty times, and waits this long each time for a busy thread.
_SWITCH_SECONDS = 0.0002


class Daemon:
    def __init__(
        self,
        options: Options,
        workers: Workers,
        driver: Driver | None = None,
        runtime: RuntimeFiles | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        """`driver`, `runtime` and `scheduler` are the real node's unless given."""
        self._options = options
        self._workers = workers
        self._driver = driver or DriverClient(workers, options.state_dir, options.poll_seconds)
        self._runtime = runtime or HostRuntimeFiles(options.cdi_dir)
        self._scheduler = scheduler
        self._calls = Calls()
        self._meter = UseMeter(workers, options.state_dir, options.node_name, options.sample_seconds)
        self._view = View(waiting_for="another nvdp to end")
        self._has_planned = threading.Event()
        self._publishing_failures: list[Reason] = []
        self._stopping = False
        self._reloading = False
        self._passed_at = self._workers.clock()

    def run(self) -> None:
        """Until `stop`. Raises NvdpError."""
        log.info("nvdp %s is starting", __version__)
        sys.setswitchinterval(_SWITCH_SECONDS)
        with ExitStack() as stack:
            stack.callback(self._workers.stop)
            readiness.notify_when_ready(self._workers, self.view)
            self._serve_web(stack)
            if self._lock_node(stack):
                self._serve(stack)
        log.info("stopped")

    def stop(self) -> None:
        self._stopping = True
        self._workers.wake("a request to stop")

    def reload(self) -> None:
        self._reloading = True
        self._workers.wake("a request to reload")

    def view(self) -> View:
        """Of the last pass, with the latest sample."""
        view, use = self._view, self._meter.report
        return view._replace(use=use, warnings=(*view.warnings, *use.warnings))

    def why_not_alive(self) -> str | None:
        """A sick driver is no reason: a new pod would meet the same one, and meanwhile admit nothing."""
        stalled = self._workers.clock() - self._passed_at
        return (
            f"the reconciler has been stuck for {stalled:.0f} s"
            if stalled > self._options.stall_seconds
            else None
        )

    def _serve(self, stack: ExitStack) -> None:
        boot = boot_id()
        api = ApiFeatures(self._options, self._workers, boot)
        stack.callback(api.stop, _API_STOP_SECONDS)
        config_watch = ConfigWatch(self._options.config_path, self._workers)
        stack.callback(config_watch.stop)
        config = ConfigStore(self._options, config_watch.settled, api.node_label)
        config.refresh(None)
        stack.callback(self._driver.stop, _STOP_SECONDS)
        self._meter.start(MeterParts(self._driver, self.view, api.pods), boot)
        if config.settings:
            self._driver.configure(config.settings.flags)  # it is the slowest to start
        parts, kubelet_watch = self._build_parts(stack, boot, config, api)
        reconciler = Reconciler(parts)
        self._serve_control(stack, parts, api)
        mps_watch = FolderWatch(self._on_mps_file)
        stack.callback(mps_watch.stop)

        causes = {"the start"}
        while True:
            log.debug("reconciling, woken by %s", ", ".join(sorted(causes)) or "the timer")
            if self._stopping:
                reconciler.begin_stop()
            if self._reloading:
                self._reloading = False
                config.read_again()
                config_watch.poll_now()
            config_watch.poll()
            kubelet_watch.follow([self._options.kubelet.folder])
            due = reconciler.reconcile()
            if reconciler.may_exit:
                return
            mps_watch.follow(filter(None, [reconciler.mps_root]))
            self._show(reconciler.view, api)
            causes = self._workers.wait(min(due, config_watch.due) - self._workers.clock())

    def _on_mps_file(self, _kind: str, name: str) -> None:
        if name == REPORT:
            self._workers.wake("the MPS report")

    def _build_parts(
        self, stack: ExitStack, boot: str, config: ConfigStore, api: ApiFeatures
    ) -> tuple[Parts, FolderWatch]:
        options = self._options
        history_files = HistoryFiles(options.state_dir, boot, options.kubelet.socket)
        history, admitted_pods = history_files.load()
        plans = PlanStore(history, self._workers.clock)
        reader = KubeletReader(options.kubelet, self._workers.clock)
        stack.callback(reader.close)
        watcher = KubeletWatcher(reader.read, self._workers, admitted_pods, api.live_pods)
        stack.callback(watcher.stop)
        scheduler = self._scheduler or api.fence
        steering = Steering(plans, scheduler, watcher, self._workers) if scheduler else None
        callers_reader = KubeletReader(options.kubelet)  # for the kubelet's calls, which come one at a time
        stack.callback(callers_reader.close)
        servicer_parts = ServicerParts(
            plans,
            options.kubelet.checkpoint,
            self._calls.record,
            callers_reader.read_holders,
            steering.steer if steering else None,
        )
        plugins = PluginManager(options.kubelet, servicer_parts, self._workers)
        stack.callback(plugins.stop, _STOP_SECONDS)
        reader.own_names = plugins.own_names

        def on_kubelet_file(_kind: str, name: str) -> None:
            is_socket = name.endswith(".sock") or name == options.kubelet.socket.name
            if is_socket:
                plugins.wake()
            if is_socket or name == options.kubelet.checkpoint.name:
                watcher.poll_now()

        kubelet_watch = FolderWatch(on_kubelet_file)
        stack.callback(kubelet_watch.stop)
        cdi = CdiResolver(self._runtime, self._workers)
        stack.callback(cdi.stop)
        parts = Parts(
            driver=self._driver,
            plugins=plugins,
            kubelet=watcher,
            kubelet_paths=options.kubelet,
            config=config,
            plans=plans,
            health=HealthTracker(options.state_dir, boot, options.hold_down_seconds),
            cordons=CordonStore(options.kubelet.durable_dir),
            history=history_files,
            outputs=Outputs(options),
            runtime=self._runtime,
            cdi_names=cdi.names,
            fence=api.fence,
            steering=steering,
            clock=self._workers.clock,
            other_warnings=lambda: [
                *self._workers.failures(),
                *self._publishing_failures,
                *cdi.warnings(),
                *kept_files(options.state_dir, options.kubelet.durable_dir),
            ],
        )
        return parts, kubelet_watch

    def _show(self, view: View, api: ApiFeatures) -> None:
        view = view._replace(warnings=(*view.warnings, *api.problems()), api_errors=api.error_counts())
        self._view = view
        if view.plan:
            self._has_planned.set()
        self._passed_at = self._workers.clock()
        self._calls.keep(view.plan.resources if view.plan else ())
        try:
            api.follow(self.view())
            self._publishing_failures = []
        except Exception as error:
            self._publishing_failures = [side_job_failure("status", error)]

    def _lock_node(self, stack: ExitStack) -> bool:
        """Two daemons on one kubelet would each think a GPU theirs, so the later one waits."""
        try:
            folder = os.open(self._options.kubelet.folder, os.O_RDONLY)
        except OSError:
            return True
        stack.callback(os.close, folder)
        has_warned = False
        while not self._stopping:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if not has_warned:
                    log.warning("another nvdp still serves this node's GPUs; waiting for it to end")
                has_warned = True
                self._passed_at = self._workers.clock()
                self._workers.wait(_LOCK_POLL_SECONDS)
        return False

    def _serve_web(self, stack: ExitStack) -> None:
        if self._options.metrics_address:
            sources = web.Sources(self.view, self._calls, self.why_not_alive)
            server = web.WebServer(self._options.metrics_address, sources)
            stack.callback(server.close)
            self._workers.blocking_job("metrics", server.serve)

    def _serve_control(self, stack: ExitStack, parts: Parts, api: ApiFeatures) -> None:
        def answer(request: control_socket.Request) -> control_socket.Reply:
            # A remote request that was sent during an upgrade is there before the GPUs are known.
            if not isinstance(request, control_socket.Status | control_socket.Release):
                self._has_planned.wait(_FIRST_PLAN_SECONDS)
            reply = requests.answer(request, parts, self.view(), self._options.node_name)
            if not isinstance(request, control_socket.Status | control_socket.Inspect | control_socket.Top):
                self._workers.wake("an operator's request")
            return reply

        server = control_socket.ControlServer(self._options.state_dir, answer)
        stack.callback(server.close)
        self._workers.blocking_job("control", server.serve)
        api.serve_remote_commands(answer)

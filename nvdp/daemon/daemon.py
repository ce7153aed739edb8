"""The daemon's life: the endless loop around the supervisor's step, and the ways in from outside."""

import fcntl
import logging
import os
import time
from contextlib import ExitStack
from functools import partial

from nvdp import __version__
from nvdp.daemon.config_store import NO_LABEL, LabelOf
from nvdp.daemon.control import ControlServer, Message
from nvdp.daemon.options import Options
from nvdp.daemon.reconciler import Reconciler
from nvdp.hardware.client import DriverClient
from nvdp.hardware.driver import Driver
from nvdp.hardware.runtime import HostRuntimeFiles, RuntimeFiles
from nvdp.reporting import status, web
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import InputError
from nvdp.support.threads import Workers

log = logging.getLogger(__name__)
_STOP_SECONDS = 1.2
_FOREVER = 86400.0


class Daemon:
    def __init__(
        self,
        options: Options,
        workers: Workers,
        driver: Driver | None = None,
        files: RuntimeFiles | None = None,
    ) -> None:
        self._options = options
        self._driver = driver or DriverClient(workers, options.state_dir, options.poll_seconds)
        self._files = files or HostRuntimeFiles(options.cdi_dir)
        self._workers, self._calls = workers, Calls()
        self._supervisor: Reconciler | None = None
        self._label_watch: LabelOf | None = None
        self._stopping = self._reloading = False
        self._turned_at = time.monotonic()

    def run(self) -> None:
        """Until `stop`. Raises NvdpError."""
        log.info("nvdp %s is starting", __version__)
        with ExitStack() as stack:
            self._serve_web(stack)
            if not self._take_turn(stack):
                return
            supervisor = Reconciler(
                self._options, self._driver, self._files, self._workers, self._calls, self._label_of
            )
            self._supervisor = supervisor
            stack.callback(supervisor.stop, _STOP_SECONDS)
            self._serve_control(stack, supervisor)
            while not self._stopping:
                if self._reloading:
                    self._reloading = False
                    supervisor.config.forget()
                    supervisor.config_watch.hurry()
                supervisor.step()
                self._turned_at = time.monotonic()
                self._workers.wait(supervisor.config_watch.due - self._turned_at)
        log.info("stopped")

    def stop(self) -> None:
        self._stopping = True
        self._workers.wake()

    def reload(self) -> None:
        self._reloading = True
        self._workers.wake()

    def view(self) -> View:
        return self._supervisor.view if self._supervisor else View(waiting_for="another nvdp to end")

    def why_not_alive(self) -> str | None:
        if (stalled := time.monotonic() - self._turned_at) > self._options.stall_seconds:
            return f"the reconciler has been stuck for {stalled:.0f} s"
        return None

    def _take_turn(self, stack: ExitStack) -> bool:
        """Two daemons on one kubelet would each think a GPU theirs, so the later one waits."""
        try:
            folder = os.open(self._options.kubelet.folder, os.O_RDONLY)
        except OSError:
            return True
        stack.callback(os.close, folder)
        said = False
        while not self._stopping:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if not said:
                    log.warning("another nvdp still serves this node's GPUs; waiting for it to end")
                said, self._turned_at = True, time.monotonic()
                self._workers.wait(0.2)
        return False

    def _label_of(self) -> str | None:
        """The API client is loaded, and the API server asked, only once a config depends on the label."""
        if self._options.node_name is None:
            return NO_LABEL
        if self._label_watch is None:
            from nvdp.cluster.node_label import NodeLabel

            self._label_watch = NodeLabel(
                self._options.node_name, self._options.node_label, self._workers
            ).value
        return self._label_watch()

    def _serve_web(self, stack: ExitStack) -> None:
        if self._options.metrics_address:
            server = web.listen(self._options.metrics_address, self.view, self._calls, self.why_not_alive)
            stack.callback(web.close, server)
            self._workers.start("web", partial(server.serve_forever, _FOREVER))

    def _serve_control(self, stack: ExitStack, supervisor: Reconciler) -> None:
        def answer(request: Message) -> Message:
            if request.get("command") == "status":
                return status.describe(self.view())
            if request.get("command") != "clear":
                raise InputError("the daemon does not know this request; use the nvdp of its own version")
            cleared = supervisor.medic.clear(str(request.get("gpu")))
            self._workers.wake()
            return {"cleared": cleared}

        try:
            server = ControlServer(self._options.state_dir, answer)
        except OSError as error:
            log.warning("`nvdp status` will not work: no socket in %s (%s)", self._options.state_dir, error)
            return
        stack.callback(server.close)
        self._workers.start("control", server.serve)

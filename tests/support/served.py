"""The daemon in a thread, on the stand-in driver and the embedded kubelet, with short waits."""

import socket
import threading
import urllib.error
import urllib.request
from dataclasses import replace
from unittest import mock

from nvdp.daemon.config import config_watch
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.serve_options import Options
from nvdp.kubelet.paths import KubeletPaths
from nvdp.reporting import status_document
from nvdp.simulation.kubelet import EmbeddedKubelet
from nvdp.support.files import replace_file
from nvdp.support.workers import Workers
from tests.support.configs import short, text_of
from tests.support.waiting import eventually


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def fetch(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Served:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config/config.yaml"
        self.state = folder / "state"
        self.kubelet = EmbeddedKubelet(KubeletPaths.of(str(folder / "device-plugins/kubelet.sock")))
        self.options = Options(
            self.kubelet.paths,
            self.state,
            self.config,
            cdi_dir=folder / "cdi",
            hold_down_seconds=0.2,
            poll_seconds=0.1,
        )
        self.daemon = None
        self.kubelet.start()

    def configure(self, config):
        replace_file(self.config, text_of(config))

    def start(self, config=None, **options):
        if config is not None:
            self.configure(config)
        self.options = replace(self.options, **options)
        self.daemon = Daemon(self.options, Workers())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def _run(self):
        # The pass that comes with each slow poll of the config would hide a missing wake.
        with mock.patch.object(config_watch, "POLL_SECONDS", 3600):
            self.daemon.run()

    def stop(self):
        if self.daemon:
            self.daemon.stop()
            self._thread.join()
            self.expect()

    def offered(self):
        return short(self.kubelet.allocatable())

    def expect(self, **counts):
        eventually(self.offered, counts)
        return self

    def admit(self, pod, name="gpu"):
        return self.kubelet.admit(pod, f"nvidia.com/{name}")

    def status(self):
        return status_document.describe(self.daemon.view()).as_dict()

    def reason(self, position=0):
        devices = self.status()["devices"]
        return devices[position]["reason"] if devices else ""

    def get(self, path):
        return fetch(f"http://{self.options.metrics_address}{path}")

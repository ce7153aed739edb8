"""This is the child's main loop. It reads requests on standard input and replies on standard output.

Each request runs on a thread of its own. So the main thread sees the end of its input even while a call
hangs, and the child never outlives the daemon.
"""

import os
import resource
import sys
import threading

import pynvml

from nvdp.hardware.child.session import Session
from nvdp.hardware.driver import messages, nvml
from nvdp.hardware.driver.messages import ChildMessage, NoDriver, Poll, PollReport, Reply, Request, Unchanged
from nvdp.hardware.use.samples import Sample


class Child:
    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the library prints is no message
        self._output_lock = threading.Lock()
        self._session: Session | None = None
        self._latest: threading.Thread | None = None
        self._last_report: PollReport | None = None

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            self._latest = threading.Thread(target=self._reply, args=(messages.REQUESTS.decode(line),))
            self._latest.start()

    def _reply(self, request: Request) -> None:
        try:
            self._send(self._carry_out(request))
        except nvml.DriverUnavailable as error:
            self._send(NoDriver(str(error), error.code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))

    def _carry_out(self, request: Request) -> Reply:
        if isinstance(request, Poll):
            self._session = self._session or Session(request, self._send)
            return self._session.poll(request)
        assert self._session, "the daemon polls first"
        return self._session.repartition(request)

    def _send(self, message: ChildMessage | Sample) -> None:
        with self._output_lock:
            if (
                not isinstance(message, messages.Events | Sample)
                and threading.current_thread() is not self._latest
            ):
                raise SystemExit  # ends only this thread, whose call hung and was given up on
            if isinstance(message, PollReport):
                is_repeat = message == self._last_report
                self._last_report = message
                message = Unchanged() if is_repeat else message
            try:
                self._output.write(messages.encode(message))
                self._output.flush()
            except BrokenPipeError:
                os._exit(0)


def _exit_on_error(error: threading.ExceptHookArgs) -> None:
    """A child that has lost a thread would look hung or deaf. One that has ended is replaced at once."""
    if error.exc_type is not SystemExit:
        threading.__excepthook__(error)
        os._exit(1)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU that crashes NVML is tried again and again
    threading.excepthook = _exit_on_error
    Child().serve()
    os._exit(0)  # without nvmlShutdown, which could hang


if __name__ == "__main__":
    main()

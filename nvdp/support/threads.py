"""Background threads whose failure ends the daemon, so that none dies unseen."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress


class Workers:
    def __init__(self) -> None:
        # Unlike an Event, this may be used from a signal handler.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failure: BaseException | None = None

    def start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as failure:
                self._failure = failure
                self.wake()

        # A daemon thread: one that is stuck in the driver must not block the exit.
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    def wake(self) -> None:
        """Tell the owner that one of its inputs has changed."""
        self._wakes.put(None)

    def wait(self, seconds: float) -> None:
        """Sleep until woken. Raises what a worker raised."""
        with suppress(queue.Empty):
            self._wakes.get(timeout=max(seconds, 0))
            while True:
                self._wakes.get_nowait()
        if self._failure:
            raise self._failure


def pause(poke: threading.Event, seconds: float) -> None:
    if poke.wait(max(seconds, 0)):
        poke.clear()

"""This module serves a socket with bounded connections, and tells whether anything listens on one.

A client must never be able to use up the daemon's descriptors or threads.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)
MOST_CONNECTIONS = 32


def is_listening(path: Path) -> bool:
    """A socket file outlives its process, so only connecting tells."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True
        except OSError:
            return False
    return True


class BoundedServer:
    """Answers each connection in a thread, within a time limit.

    When it is full the oldest connection is dropped, so that idle clients cannot lock out a liveness probe.
    """

    def __init__(
        self, listener: socket.socket, answer: Callable[[socket.socket], object], seconds: float
    ) -> None:
        self._listener = listener
        self._answer = answer
        self._seconds = seconds
        self._deadlines: dict[socket.socket, float] = {}  # oldest first
        self._lock = threading.Lock()
        self._closing = False

    def serve(self) -> None:
        """Until `close`. Raises OSError."""
        with self._listener:
            while not self._closing:
                self._listener.settimeout(self._drop_overdue())
                try:
                    connection, _ = self._listener.accept()
                except (TimeoutError, ConnectionError):
                    continue
                except OSError:
                    if self._closing:
                        return
                    raise
                connection.settimeout(None)
                with self._lock:
                    self._deadlines[connection] = time.monotonic() + self._seconds
                threading.Thread(target=self._run, args=(connection,), name="client", daemon=True).start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `serve`, which therefore need not poll

    def _drop_overdue(self) -> float | None:
        """Gives the time until the next is due."""
        now = time.monotonic()
        with self._lock:
            for connection, deadline in list(self._deadlines.items()):
                if deadline > now and len(self._deadlines) <= MOST_CONNECTIONS:
                    return deadline - now
                del self._deadlines[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        return None

    def _run(self, connection: socket.socket) -> None:
        try:
            self._answer(connection)
        except OSError:
            pass  # the client has gone, or was dropped
        except Exception:
            log.exception("cannot answer a client")
        finally:
            with self._lock:
                self._deadlines.pop(connection, None)
                connection.close()

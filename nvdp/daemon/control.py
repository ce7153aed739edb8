"""The socket over which `nvdp status` and `nvdp health` ask the daemon: one JSON line each way."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvdp.support.errors import InputError, MachineError

SOCKET = "control.sock"
_SECONDS = 5.0
Message = dict[str, Any]


class ControlServer:
    def __init__(self, state_dir: Path, answer: Callable[[Message], Message]) -> None:
        """Raises OSError."""
        self._path, self._answer = state_dir / SOCKET, answer
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(self._path))
            self._path.chmod(0o600)  # before it listens, so nobody else can get in first
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise

    def serve(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            with connection, suppress(OSError, ValueError):
                connection.settimeout(1.0)
                request = json.loads(connection.makefile("rb").readline(4096))
                try:
                    reply = self._answer(request if isinstance(request, dict) else {})
                except InputError as error:
                    reply = {"error": str(error)}
                connection.sendall(json.dumps(reply).encode() + b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def ask(state_dir: Path, request: Message) -> Message:
    path = state_dir / SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(os.fspath(path))
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as stream:
                reply: Message = json.loads(stream.readline())
    except PermissionError:
        raise MachineError(f"{path} is for the daemon's own user; run this as root") from None
    except (OSError, ValueError) as error:
        fix = "run this in the daemon's pod (kubectl exec), or give its --state-dir"
        raise MachineError(f"no daemon answers at {path} ({error}); {fix}") from None
    if "error" in reply:
        raise InputError(reply["error"])
    return reply

"""Commands such as `nvdp status` reach the daemon through a Unix socket, with one JSON line each way."""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from nvdp.support.errors import InputError, MachineError, NvdpError
from nvdp.support.sockets import BoundedServer

SOCKET = "control.sock"
LONGEST_RELEASE_SECONDS = 86400
_SECONDS = 30.0  # closing a slow driver takes the longest
_MOST_REQUEST_BYTES = 64 << 10
Reply = dict[str, Any]


class _Request(msgspec.Struct, tag_field="command", tag=str.lower):
    """The name of the class is the command."""


class Status(_Request):
    pass


class Clear(_Request):
    gpu: str


class Cordon(_Request):
    gpu: str
    reason: str


class Uncordon(_Request):
    gpu: str


class Handover(_Request):
    gpu: str


class Release(_Request):
    seconds: Annotated[int, msgspec.Meta(ge=0, le=LONGEST_RELEASE_SECONDS)]


Request = Status | Clear | Cordon | Uncordon | Handover | Release


class ControlServer:
    def __init__(self, state_dir: Path, answer: Callable[[Request], Reply]) -> None:
        self._path = state_dir / SOCKET
        self._answer = answer
        self._server: BoundedServer | None = None
        self._closing = False

    def serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.unlink(missing_ok=True)
                listener.bind(str(self._path))
                self._path.chmod(0o600)  # before it listens, so nobody else can get in first
                listener.listen()
            except OSError as error:
                raise MachineError(
                    f"`nvdp status` will not work: no socket in {self._path.parent} ({error})"
                ) from None
            self._server = BoundedServer(listener, self._answer_client, _SECONDS)
            if not self._closing:
                self._server.serve()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self._path.unlink()
        if self._server:
            self._server.close()

    def _answer_client(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as stream:
            line = stream.readline(_MOST_REQUEST_BYTES)
        try:
            reply = self._answer(_parse(line))
        except NvdpError as error:
            reply = {"error": str(error), "exitStatus": error.exit_status}
        connection.sendall(json.dumps(reply).encode() + b"\n")


def _parse(line: bytes) -> Request:
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError):
        raise InputError("the daemon does not know this request; use the nvdp of its own version") from None
    return request


def ask(state_dir: Path, request: Request) -> Reply:
    path = state_dir / SOCKET
    try:
        line = msgspec.json.encode(request) + b"\n"
    except UnicodeEncodeError:
        raise InputError("an argument is not valid UTF-8; check the terminal's encoding") from None
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(str(path))
            connection.sendall(line)
            with connection.makefile("rb") as stream:
                reply: Reply = json.loads(stream.readline())
    except PermissionError:
        raise MachineError(f"{path} is for the daemon's own user; run this as root") from None
    except (OSError, ValueError) as error:
        fix = "run this in the daemon's pod (kubectl exec), or give its --state-dir"
        raise MachineError(f"no daemon answers at {path} ({error}); {fix}") from None
    if "error" in reply:
        is_machines_fault = reply.get("exitStatus") == MachineError.exit_status
        raise MachineError(reply["error"]) if is_machines_fault else InputError(reply["error"])
    return reply

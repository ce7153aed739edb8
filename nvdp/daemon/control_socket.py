"""This module has both ends of the daemon's control socket, and the requests and replies that pass over it.

Commands such as `nvdp status` reach the daemon through it, with one JSON line each way.
"""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from nvdp.reporting.json_formats import JsonObject, StatusDocument
from nvdp.support.errors import InputError, MachineError, NvdpError
from nvdp.support.sockets import BoundedServer

SOCKET = "control.sock"
LONGEST_RELEASE_SECONDS = 86400
_SECONDS = 30.0  # closing a slow driver takes the longest
_MOST_REQUEST_BYTES = 64 << 10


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


class ClearReply(JsonObject):
    cleared: dict[str, str]  # each fault, by its device's UUID


class CordonReply(JsonObject):
    """Also the reply to Uncordon."""

    gpus: dict[str, str]  # each GPU's name, by its UUID
    warning: str | None  # why the change would not outlive a reboot


class HandoverReply(JsonObject):
    dropped: list[str]  # the holders that nvdp no longer waits for
    running: list[str]  # the pods that it still waits for, since the kubelet runs them


class ReleaseReply(JsonObject):
    pass


class ErrorReply(JsonObject):
    error: str
    exit_status: int = InputError.exit_status


Reply = StatusDocument | ClearReply | CordonReply | HandoverReply | ReleaseReply | ErrorReply
R = TypeVar("R", bound=Reply)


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
            reply = ErrorReply(str(error), error.exit_status)
        connection.sendall(json.dumps(reply.as_dict()).encode() + b"\n")


def _parse(line: bytes) -> Request:
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError):
        raise InputError("the daemon does not know this request; use the nvdp of its own version") from None
    return request


def ask_for(kind: type[R], state_dir: Path, request: Request) -> R:
    return _read(kind, ask(state_dir, request))


def ask(state_dir: Path, request: Request) -> dict[str, Any]:
    """The reply as it came. An ErrorReply is raised."""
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
                reply: dict[str, Any] = json.loads(stream.readline())
    except PermissionError:
        raise MachineError(f"{path} is for the daemon's own user; run this as root") from None
    except (OSError, ValueError) as error:
        fix = "run this in the daemon's pod (kubectl exec), or give its --state-dir"
        raise MachineError(f"no daemon answers at {path} ({error}); {fix}") from None
    if "error" in reply:
        refusal = _read(ErrorReply, reply)
        is_machines_fault = refusal.exit_status == MachineError.exit_status
        raise MachineError(refusal.error) if is_machines_fault else InputError(refusal.error)
    return reply


def _read(kind: type[R], reply: dict[str, Any]) -> R:
    try:
        return msgspec.convert(reply, kind)
    except msgspec.ValidationError as error:
        raise MachineError(
            f"cannot read the daemon's reply ({error}); use the nvdp of its own version"
        ) from None

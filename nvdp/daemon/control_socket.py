"""This module has both ends of the daemon's control socket, and the requests and replies that pass over it.

Commands such as `nvdp status` reach the daemon through it, with one JSON line each way. With `--on NODE` the
same lines pass through the Node's annotations instead.
"""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from nvdp.fleet.top.node_use import NodeUse
from nvdp.reporting.json_formats import JsonObject, StatusDocument
from nvdp.support.errors import InputError, MachineError, NvdpError
from nvdp.support.sockets import BoundedServer

SOCKET = "control.sock"
LONGEST_RELEASE_SECONDS = 86400
_SECONDS = 30.0  # closing a slow driver takes the longest
_MOST_REQUEST_BYTES = 64 << 10
_LONGEST_CORDON_REASON = 256
_TOO_LONG = f"the request is longer than {_MOST_REQUEST_BYTES} bytes; shorten its arguments"


class _Request(msgspec.Struct, tag_field="command", tag=str.lower):
    """The name of the class is the command."""


class Status(_Request):
    pass


class Top(_Request):
    pass


class Inspect(_Request):
    """What `nvdp drain` must know of a card."""

    gpu: str


class Clear(_Request):
    gpu: str


class Cordon(_Request):
    gpu: str
    reason: str

    def __post_init__(self) -> None:
        """It runs at both ends, so a reason that is too long even to send gets this error too."""
        if len(self.reason) > _LONGEST_CORDON_REASON:
            raise InputError(
                f"--reason has {len(self.reason)} characters; shorten it to {_LONGEST_CORDON_REASON}"
            )


class Uncordon(_Request):
    gpu: str


class Handover(_Request):
    gpu: str


class Release(_Request):
    seconds: Annotated[int, msgspec.Meta(ge=0, le=LONGEST_RELEASE_SECONDS)]


Request = Status | Top | Inspect | Clear | Cordon | Uncordon | Handover | Release


class InspectReply(JsonObject):
    node: str | None  # the daemon's --node-name
    gpus: dict[str, str]  # each GPU's name, by its UUID
    is_cordoned: bool  # by the plan in force, which may wait for the fence
    pods: list[str]  # each holder's UID, or else its "namespace/name"; some may have ended
    healthy: dict[str, int]  # each resource's count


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


Reply = (
    StatusDocument
    | NodeUse
    | InspectReply
    | ClearReply
    | CordonReply
    | HandoverReply
    | ReleaseReply
    | ErrorReply
)
R = TypeVar("R", bound=Reply)
# The daemon's state folder, or else a function that sends one line and gives the line that comes back.
Channel = Path | Callable[[bytes], bytes]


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
            line = stream.readline(_MOST_REQUEST_BYTES + 1)
        connection.sendall(respond(self._answer, line.rstrip(b"\n")).encode() + b"\n")


def respond(answer: Callable[[Request], Reply], line: bytes) -> str:
    try:
        reply = answer(_parse(line))
    except NvdpError as error:
        reply = ErrorReply(str(error), error.exit_status)
    return json.dumps(reply.as_dict())


def refusal(problem: str) -> str:
    return json.dumps(ErrorReply(problem, MachineError.exit_status).as_dict())


def _parse(line: bytes) -> Request:
    if len(line) > _MOST_REQUEST_BYTES:
        raise InputError(_TOO_LONG)
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError):
        raise InputError("the daemon does not know this request; use the nvdp of its own version") from None
    return request


def ask_for(kind: type[R], channel: Channel, request: Request) -> R:
    return _read(kind, ask(channel, request))


def ask(channel: Channel, request: Request) -> dict[str, Any]:
    """The reply as it came. An ErrorReply is raised."""
    try:
        line = msgspec.json.encode(request)
    except UnicodeEncodeError:
        raise InputError("an argument is not valid UTF-8; check the terminal's encoding") from None
    if len(line) > _MOST_REQUEST_BYTES:
        raise InputError(_TOO_LONG)
    answer = _exchange(channel, line) if isinstance(channel, Path) else channel(line)
    try:
        reply = msgspec.json.decode(answer, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise MachineError(f"cannot read the daemon's reply ({error}); see its log") from None
    if "error" in reply:
        refused = _read(ErrorReply, reply)
        is_machines_fault = refused.exit_status == MachineError.exit_status
        raise MachineError(refused.error) if is_machines_fault else InputError(refused.error)
    return reply


def _exchange(state_dir: Path, line: bytes) -> bytes:
    path = state_dir / SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(str(path))
            connection.sendall(line + b"\n")
            with connection.makefile("rb") as stream:
                return stream.readline()
    except PermissionError:
        raise MachineError(f"{path} is for the daemon's own user; run this as root") from None
    except OSError as error:
        fix = "give --on NODE, or on the node the daemon's --state-dir"
        raise MachineError(f"no daemon answers at {path} ({error}); {fix}") from None


def _read(kind: type[R], reply: dict[str, Any]) -> R:
    try:
        return msgspec.convert(reply, kind)
    except msgspec.ValidationError as error:
        raise MachineError(
            f"cannot read the daemon's reply ({error}); use the nvdp of its own version"
        ) from None

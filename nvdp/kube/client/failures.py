"""This module declares how a request to the API server fails, in words that say what to do."""

from http import HTTPStatus
from typing import NamedTuple

import msgspec

from nvdp.support.errors import InputError, MachineError, one_line
from nvdp.support.workers import TryAgain


class Call(NamedTuple):
    """A request, as RBAC sees it."""

    verb: str
    resource: str  # such as "pods/eviction"
    namespace: str | None = None


class Cause(msgspec.Struct, frozen=True):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct, frozen=True):
    causes: tuple[Cause, ...] = ()


class Status(msgspec.Struct, frozen=True):
    """The API server's account of a failure."""

    kind: str = ""  # empty if a proxy or the server's rate limiter has answered
    code: int | None = None
    reason: str = ""
    message: str = ""
    details: _Details = _Details()

    @property
    def reasons(self) -> set[str]:
        return {self.reason, *(cause.reason for cause in self.details.causes)}


class ApiFailure(MachineError, TryAgain):
    """A command shows its message. In a job it only causes a back-off, since the client has reported it."""

    def __init__(self, message: str, answer: Status | None = None) -> None:
        super().__init__(message)
        self.answer = answer or Status(message=message)
        self.status = self.answer.code  # None: there was no answer
        if self.status == HTTPStatus.BAD_REQUEST:
            self.exit_status = InputError.exit_status

    @property
    def is_busy(self) -> bool:
        return self.status in (HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


class Forbidden(ApiFailure):
    """The user is known, but lacks a right."""

    def __init__(
        self, lack: str, fix: str = "ask for a role that grants it", answer: Status | None = None
    ) -> None:
        super().__init__(f"{lack}; {fix}", answer)
        self.lack = lack


class NotFound(ApiFailure):
    """There is no such object, or the API server has no such kind."""


def refusal(call: Call, answer: Status, server: str, remedy: str) -> ApiFailure:
    says = one_line(answer.message.strip())
    match answer.code:
        case 400:
            message = f"the API server refuses the request: {says}"
        case 401:
            message = f"the API server says: {says}; log in again"
        case 403 if "impersonate" in says:
            message = f"the API server says: {says}; check the kubeconfig"
        case 403 if "denied" in says:  # by an admission policy or webhook, and not by RBAC
            message = f"the API server says: {says}"
        case 403:
            where = f"in the namespace {call.namespace}" if call.namespace else "across the cluster"
            return Forbidden(f"not allowed to {call.verb} {call.resource} {where}", answer=answer)
        case 404:
            return NotFound(f"the API server at {server} says: {says}", answer)
        case 429:
            message = f"the API server is busy, and stays so ({says}); try again later"
        case _ if answer.kind == "Status":
            message = f"the API server says: {says}; try again"
        case _:
            message = f"cannot reach the API server at {server} ({says}); {remedy}"
    return ApiFailure(message, answer)

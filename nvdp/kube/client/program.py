"""This module gives a program that runs for long, the daemon or the controller, its way to the API server.

The credentials are read at the first request and again after a 401, so their absence stops no program. A
failure is counted, logged once and kept for the program's status here, so a job has only to back off.
"""

import logging
import threading
from collections import Counter
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from nvdp.kube.client import credentials
from nvdp.kube.client.api import Api
from nvdp.kube.client.credentials import Endpoint
from nvdp.kube.client.failures import ApiFailure, Call
from nvdp.kube.purpose import Purpose
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

API_FORBIDDEN = ReasonType(
    "ApiForbidden",
    "cannot {job}: nvdp may not {verb} {resource}; set the chart value {value}, which grants that ({answer})",
    "nvdp's account lacks a right, or an admission policy refused the write. The GPUs stay on offer. Set the "
    "chart value in place of the flag or variable; without the chart, grant the right that is named.",
)
API_UNAVAILABLE = ReasonType(
    "ApiUnavailable",
    "cannot {job}: {error}",
    "The API server is down, slow or busy, or does not know nvdp's account or Node. The GPUs stay on offer "
    "and nvdp retries. Until then a planned change can fail pods, and the published status is out of date.",
)

_REQUEST_SECONDS = 5.0
_PROBLEM_SHOWN_SECONDS = 600.0  # a request that is never made again must not leave its warning for ever
_MOST_ANSWER_CHARACTERS = 300


class _Attempt(NamedTuple):
    purpose: Purpose
    verb: str
    resource: str


class _Problem(NamedTuple):
    reason: Reason
    seen_at: float

    @property
    def is_forbidden(self) -> bool:
        return self.reason.code == API_FORBIDDEN.code


class Client:
    def __init__(self, workers: Workers, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._workers = workers
        self._source = kubeconfig, context
        self._paused_until: dict[str, float] = {}
        self._lock = threading.Lock()  # guards all that follows
        self._endpoint: Endpoint | None = None
        self._problems: dict[_Attempt, _Problem] = {}
        self._error_counts: Counter[str] = Counter()

    def api(self, purpose: Purpose) -> Api:
        report = partial(self._record, purpose)
        return Api(self.connect, report, clock=self._workers.clock, paused_until=self._paused_until)

    def connect(self) -> Endpoint:
        """Reads the credentials, unless it has them. Raises InputError."""
        with self._lock:
            self._endpoint = self._endpoint or credentials.for_program(*self._source, _REQUEST_SECONDS)
            return self._endpoint

    def problems(self) -> tuple[Reason, ...]:
        """What fails at present: each missing right, and one failure for each purpose. All are logged."""
        with self._lock:
            return tuple(self._shown_problems().values())

    def error_counts(self) -> dict[str, int]:
        """By HTTP status, or "unreachable"."""
        with self._lock:
            return dict(self._error_counts)

    def _shown_problems(self) -> dict[_Attempt | Purpose, Reason]:
        oldest = self._workers.clock() - _PROBLEM_SHOWN_SECONDS
        shown: dict[_Attempt | Purpose, Reason] = {}
        for attempt, problem in self._problems.items():
            if problem.seen_at > oldest:
                shown.setdefault(attempt if problem.is_forbidden else attempt.purpose, problem.reason)
        return shown

    def _record(self, purpose: Purpose, call: Call, failure: ApiFailure | None) -> None:
        attempt = _Attempt(purpose, call.verb, call.resource)
        if failure is None:
            self._record_success(attempt)
        elif not self._workers.is_stopped:
            self._record_failure(attempt, failure)

    def _record_success(self, attempt: _Attempt) -> None:
        with self._lock:
            before = self._shown_problems()
            # A write or a watch is repeated until it works, but a read may never be made again.
            self._problems = {
                other: problem
                for other, problem in self._problems.items()
                if other != attempt
                and (
                    other.purpose != attempt.purpose
                    or problem.is_forbidden
                    or other.verb not in ("get", "list")
                )
            }
            is_solved = before.keys() != self._shown_problems().keys()
        if is_solved:
            log.info("the API server lets nvdp %s %s again", attempt.verb, attempt.resource)
            self._workers.wake("the API server")

    def _record_failure(self, attempt: _Attempt, failure: ApiFailure) -> None:
        reason = _reason_of(attempt, failure)
        with self._lock:
            self._error_counts[str(failure.status or "unreachable")] += 1
            before = self._shown_problems()
            known = self._problems.get(attempt)
            first_reason = known.reason if known and known.reason.code == reason.code else reason
            self._problems[attempt] = _Problem(first_reason, self._workers.clock())
            is_new = not self._shown_problems().keys() <= before.keys()
            if failure.status == HTTPStatus.UNAUTHORIZED:
                self._endpoint = None  # the kubeconfig may have new credentials by now
        log.log(logging.WARNING if is_new else logging.DEBUG, "%s", reason)
        self._workers.wake("the API server")


def _reason_of(attempt: _Attempt, failure: ApiFailure) -> Reason:
    answer = one_line(failure.answer.message.strip()[:_MOST_ANSWER_CHARACTERS])
    (job, value), verb, resource = attempt
    if failure.status == HTTPStatus.FORBIDDEN:
        return API_FORBIDDEN(job=job, verb=verb, resource=resource, value=value, answer=answer)
    if failure.status == HTTPStatus.NOT_FOUND and resource.startswith("nodes"):
        return API_UNAVAILABLE(job=job, error=f"{answer}; give --node-name the name of this Node")
    if failure.status:
        return API_UNAVAILABLE(job=job, error=f"the API server answers {failure.status} ({answer})")
    return API_UNAVAILABLE(job=job, error=answer)

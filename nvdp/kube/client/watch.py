"""This module follows the objects of one kind: it lists them, and then hands on each change.

A watch that ends or is cut, as a load balancer does to a quiet one, goes on from the last version that it
saw. Only a version that the API server no longer has costs a new list.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from http import HTTPStatus
from typing import Generic

import msgspec

from nvdp.kube.client.api import Api, Kind, T, decode, readable, selection
from nvdp.kube.client.failures import ApiFailure, Call, Status
from nvdp.support.pacing import Backoff
from nvdp.support.workers import Job, TryAgain, Workers

_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=10.0)
_SHORTEST_SECONDS = 5.0  # a watch that ends sooner is a failure, and must not be renewed in a tight loop
_SECONDS = (240, 360)  # of one watch, so that a fleet's do not end together
_SILENT_SECONDS = 75.0  # the API server sends a bookmark each minute


class _Identity(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class _Header(msgspec.Struct):
    metadata: _Identity = _Identity()


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass
class Watch(Generic[T]):
    """The callbacks run on the watch's own thread, one at a time, and must not block.

    `on_list` gets all the objects as they are read. It must keep its old ones until it has reached the end,
    since a later page can fail. `on_change` gets "ADDED", "MODIFIED" or "DELETED" with the object. One that
    can no longer be read counts as deleted, and has only its name and UID.
    """

    api: Api
    kind: Kind[T]
    on_list: Callable[[Iterator[T]], None]
    on_change: Callable[[str, T], None]
    _: KW_ONLY
    on_live: Callable[[bool], None] = lambda _: None  # whether the changes now arrive as they happen
    namespace: str | None = None
    labels: str | None = None
    fields: str | None = None
    # For few objects. The server's cache gives the list, and gives a new one after any failure.
    cached: bool = False
    # For one object, which must exist. Each watch starts by getting it, so it needs no right to list.
    name: str | None = None
    _version: str | None = field(default=None, init=False)
    _is_live: bool = field(default=False, init=False)

    def start(self, workers: Workers) -> Job:
        return workers.side_job(f"watch-{self.kind.plural}", lambda now: self._step(workers, now), _BACKOFF)

    def _step(self, workers: Workers, now: float) -> float:
        is_resumed = self._version is not None and not self.name
        try:
            if not is_resumed:
                self._list()
            self._follow(workers)
            has_expired = is_resumed and self._version is None
            if workers.clock() - now < _SHORTEST_SECONDS and not has_expired:
                raise TryAgain
        except Exception as failure:
            if self.cached or not isinstance(failure, TryAgain):
                self._version = None
            self._set_live(False)
            raise
        return now

    def _list(self) -> None:
        if self.name:
            self.on_list(iter([self.api.get(self.kind, self.namespace, self.name)]))
            self._version = ""
        else:
            self.on_list(self._listed())

    def _listed(self) -> Iterator[T]:
        query = selection(self.labels, self.fields, cached=self.cached)
        for page in self.api.pages(self.kind, self.namespace, query):
            yield from readable(page.items or (), self.kind)
        self._version = page.metadata.resource_version

    def _follow(self, workers: Workers) -> None:
        query = selection(self.labels, f"metadata.name={self.name}" if self.name else self.fields)
        query |= {"resourceVersion": self._version or "", "timeoutSeconds": str(random.randint(*_SECONDS))}
        try:
            with self.api.watch(self.kind, self.namespace, query, _SILENT_SECONDS) as lines:
                self._set_live(True)
                for line in lines:
                    if workers.is_stopped:
                        return
                    self._take(decode(line, _Change))
        except ApiFailure as failure:
            if failure.status != HTTPStatus.GONE:
                raise
            self._version = None

    def _take(self, change: _Change) -> None:
        if change.type == "ERROR":
            status = decode(change.object, Status)
            failure = ApiFailure(status.message, status)
            if status.code != HTTPStatus.GONE:
                self.api.report(Call("watch", self.kind.plural), failure)
                self._version = None  # it may lie ahead of an etcd that was restored
            raise failure
        header = decode(change.object, _Header)
        if change.type != "BOOKMARK":
            if changed := list(readable([change.object], self.kind)):
                self.on_change(change.type, changed[0])
            else:
                self.on_change("DELETED", decode(msgspec.json.encode(header), self.kind.decoded_as))
        self._version = header.metadata.resource_version

    def _set_live(self, is_live: bool) -> None:
        if is_live != self._is_live:
            self._is_live = is_live
            self.on_live(is_live)

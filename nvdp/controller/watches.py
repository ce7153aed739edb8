"""This module keeps the controller's watches, one for each kind, and hands their objects to its parts.

It stores no object. Each part keeps only the fields that it needs, which is what lets a large fleet fit.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from nvdp.kube.client.api import Api, Kind
from nvdp.kube.client.watch import Watch
from nvdp.kube.objects import Object
from nvdp.support.workers import Workers

T = TypeVar("T", bound=Object)
# It gets "namespace/name" ("/name" for a Node) with the object, or with None once that has gone.
Follower = Callable[[str, T | None], None]


class Watches:
    """Followers are called with `lock` held, and must not block. Whoever reads their state takes it too."""

    def __init__(self, api: Api, workers: Workers) -> None:
        self.lock = threading.Lock()
        self._api = api
        self._workers = workers
        self._feeds: dict[Kind[Any], _Feed[Any]] = {}

    def follow(self, kind: Kind[T], follower: Follower[T]) -> None:
        """Before `start`."""
        self._feeds.setdefault(kind, _Feed(self.lock, self._workers)).followers.append(follower)

    def start(self) -> None:
        for kind, feed in self._feeds.items():
            Watch(self._api, kind, feed.on_list, feed.on_change, on_live=feed.on_live).start(self._workers)

    def unread(self) -> list[str]:
        """The kinds that have not been listed yet."""
        return [kind.plural for kind, feed in self._feeds.items() if not feed.has_listed]

    @property
    def is_current(self) -> bool:
        """Whether every change arrives as it happens. Nothing may be evicted or deleted otherwise."""
        return all(feed.is_live for feed in self._feeds.values())


class _Feed(Generic[T]):
    def __init__(self, lock: threading.Lock, workers: Workers) -> None:
        self.followers: list[Follower[T]] = []
        self.has_listed = False
        self.is_live = False
        self._lock = lock
        self._workers = workers
        self._paths: set[str] = set()

    def on_list(self, listed: Iterator[T]) -> None:
        gone = set(self._paths)
        for item in listed:
            gone.discard(item.metadata.path)
            self._hand_on(item.metadata.path, item)
        for path in gone:
            self._hand_on(path, None)
        self.has_listed = True
        self._workers.wake("a list")

    def on_change(self, change: str, item: T) -> None:
        self._hand_on(item.metadata.path, None if change == "DELETED" else item)

    def on_live(self, is_live: bool) -> None:
        self.is_live = is_live

    def _hand_on(self, path: str, item: T | None) -> None:
        (self._paths.discard if item is None else self._paths.add)(path)
        with self._lock:
            for follower in self.followers:
                follower(path, item)

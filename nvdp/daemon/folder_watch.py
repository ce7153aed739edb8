"""This module reports the file events of some folders.

Events only hasten what a slow poll would find, so a folder may come and go, or not be watchable.
"""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

log = logging.getLogger(__name__)
OnEvent = Callable[[str, str], None]  # watchdog's event type, and the name in the folder
# Not opens and reads: nvdp's own would wake it.
_EVENTS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.FileClosedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
]


class FolderWatch(events.FileSystemEventHandler):
    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event
        self._observer = Observer()
        self._watches: dict[Path, tuple[int, ObservedWatch | None]] = {}
        self._deleted: set[Path] = set()

    def follow(self, folders: Iterable[Path]) -> None:
        """Watch these from now on. Call it often: a watch dies with its folder."""
        inodes = {}
        for folder in folders:
            with suppress(OSError):
                inodes[folder] = folder.stat().st_ino
        deleted = self._deleted
        self._deleted = set()
        for folder, (inode, watch) in list(self._watches.items()):
            if inodes.get(folder) != inode or folder in deleted:
                del self._watches[folder]
                with suppress(KeyError, OSError):
                    if watch:
                        self._observer.unschedule(watch)
        for folder in inodes.keys() - self._watches.keys():
            self._watches[folder] = inodes[folder], self._schedule(folder)

    def _schedule(self, folder: Path) -> ObservedWatch | None:
        try:
            if not self._observer.is_alive():
                self._observer.start()
            return self._observer.schedule(self, str(folder), event_filter=_EVENTS)
        except (OSError, RuntimeError) as error:
            log.warning("cannot watch %s (%s), so it is only polled", folder, error)
            return None

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = Path(os.fsdecode(event.dest_path or event.src_path))
        if isinstance(event, events.DirDeletedEvent):
            self._deleted.add(path)
        self._on_event(event.event_type, path.name)

    def stop(self) -> None:
        self._observer.stop()

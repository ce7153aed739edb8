"""Decides which config is in force: the one on disk if it is good, else the last one that was."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from nvdp.config import document, reader
from nvdp.config.envelope import Selection
from nvdp.config.fields import Report
from nvdp.config.reader import Overrides
from nvdp.config.settings import Settings
from nvdp.daemon.config_files import Source
from nvdp.daemon.config_watch import OnDisk
from nvdp.daemon.state import StateFile
from nvdp.model import Node
from nvdp.planning.plan import check
from nvdp.reporting.view import ConfigStatus
from nvdp.support.errors import InputError

log = logging.getLogger(__name__)
NO_LABEL = ""
# The node's label; NO_LABEL if it has none; None while the API server has not said.
LabelOf = Callable[[], str | None]


@dataclass(frozen=True)
class SavedConfig:
    source: Source
    key: str | None


class _Loaded(NamedTuple):
    saved: SavedConfig
    settings: Settings
    is_empty: bool


class ConfigStore:
    def __init__(
        self,
        path: Path | None,
        selection: Selection,
        overrides: Overrides,
        state_dir: Path,
        label_of: LabelOf,
    ) -> None:
        self._path, self._selection, self._overrides, self._label_of = path, selection, overrides, label_of
        self._file = StateFile(state_dir / "config.json", SavedConfig)
        self._good: _Loaded | None = None
        self._tried: object = None
        self._needs_label = False
        self.settings: Settings | None = None
        self.status = ConfigStatus(str(path) if path else None)

    def refresh(self, on_disk: OnDisk, node: Node | None) -> None:
        """Until `node` is known a config is only provisional, since it may not fit the hardware.
        Raises InputError if the config is bad and there has never been a good one."""
        if self._tried != (on_disk, self._label_of() if self._needs_label else None, node is None):
            self._try(on_disk, node)
        if self._good and self._path:
            self._file.save(self._good.saved)

    def forget(self) -> None:
        self._tried = None

    def _try(self, on_disk: OnDisk, node: Node | None) -> None:
        label, self._needs_label = None, False
        try:
            if not isinstance(on_disk, Source):
                raise InputError(*on_disk)
            choices = on_disk.choices()
            self._needs_label = choices.depends_on_label(self._selection)
            label = self._label_of() if self._needs_label else None
            if self._needs_label and label is None:
                self._await_label(on_disk, node)
            else:
                self._adopt(
                    self._load(SavedConfig(on_disk, choices.pick(self._selection._replace(label=label)))),
                    node,
                )
        except InputError as error:
            self._reject(error)
        self._tried = on_disk, label, node is None

    def _await_label(self, on_disk: Source, node: Node | None) -> None:
        """An unreachable API server must not pass for a node without a label: stay with the same key."""
        last = self._good or self._last_good()
        if last and last.saved.key != "":
            key = last.saved.key
            if key is not None:
                key = on_disk.choices().pick(self._selection._replace(label=key))
            self._adopt(self._load(SavedConfig(on_disk, key)), node)

    def _load(self, saved: SavedConfig) -> _Loaded:
        choices = saved.source.choices()
        settings = reader.read(choices, saved.key, self._overrides)
        return _Loaded(saved, settings, document.is_null(choices.open(saved.key, Report()).value))

    def _adopt(self, loaded: _Loaded, node: Node | None) -> None:
        good = self._good
        if good and loaded.is_empty and not good.is_empty and loaded.saved.key == good.saved.key:
            raise InputError(f'{self._path}: the config is empty; for the defaults write "version: v1"')
        if node is not None:
            if good is None or loaded.saved != good.saved:
                check(loaded.settings, node)
            if good is None or _hash(loaded.saved) != _hash(good.saved) or self.status.problems:
                key = f", key {loaded.saved.key}" if loaded.saved.key else ""
                log.info("config %s is in force (%s%s)", _hash(loaded.saved), self._path or "defaults", key)
                self.status = self.status._replace(applied=self.status.applied + (good is not None))
            self._good = loaded
        self._serve(loaded, ())

    def _reject(self, error: InputError) -> None:
        self._good = self._good or self._last_good()
        if self._good is None:
            raise error
        if error.problems != self.status.problems:
            log.error("config rejected, keeping the last good one: %s", "; ".join(error.problems))
            self.status = self.status._replace(rejected=self.status.rejected + 1)
        self._serve(self._good, error.problems)

    def _last_good(self) -> _Loaded | None:
        saved = self._file.load()
        try:
            return self._load(saved) if saved and saved.source.path == str(self._path) else None
        except InputError:
            return None

    def _serve(self, loaded: _Loaded, problems: tuple[str, ...]) -> None:
        self.settings = loaded.settings
        self.status = self.status._replace(
            key=loaded.saved.key or None, hash=_hash(loaded.saved), problems=problems
        )


def _hash(saved: SavedConfig) -> str:
    """The start of `sha256sum` of the file in force."""
    files = saved.source.files
    return sha256(files.get(saved.key or "", files.get("", "")).encode("latin-1", "replace")).hexdigest()[:12]

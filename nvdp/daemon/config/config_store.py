"""This module decides which config is in force, so that a bad edit never costs a node its GPUs.

That is the one on disk if it is good, and else the last one in force, even from before a reboot. Running
with no config counts too, or a config that was removed would come back with the next typo.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import NamedTuple

from nvdp.config import document, reader
from nvdp.config.fields import Findings
from nvdp.config.settings import Settings
from nvdp.daemon.config.config_files import OnDisk, Source
from nvdp.daemon.serve_options import Options
from nvdp.hardware import gpu_operator
from nvdp.model import Node
from nvdp.planning.plan import check
from nvdp.reporting.view import ConfigStatus
from nvdp.support.errors import InputError, MachineError, one_line
from nvdp.support.reasons import Reason
from nvdp.support.state_file import StateFile

log = logging.getLogger(__name__)
NO_LABEL = ""
# The node's label; NO_LABEL if it has none; None while the API server has not said.
ReadLabel = Callable[[], str | None]


@dataclass(frozen=True)
class SavedConfig:
    """config.json"""

    source: Source
    key: str | None

    @property
    def hash(self) -> str:
        """The start of `sha256sum` of the file in force."""
        files = self.source.files
        content = files.get(self.key or "", files.get("", ""))
        return sha256(content.encode("latin-1", "replace")).hexdigest()[:12]


class _Config(NamedTuple):
    saved: SavedConfig
    settings: Settings
    is_empty: bool


def _unplannable(error: Exception) -> InputError:
    log.debug("planning failed", exc_info=error)
    return InputError(
        f"nvdp failed while planning this config ({one_line(repr(error))}); that is a bug, so please report "
        "it with the config"
    )


class ConfigStore:
    def __init__(self, options: Options, read: Callable[[], OnDisk], read_label: ReadLabel) -> None:
        self.settings: Settings | None = None  # None while `waiting_for` holds
        self.status = ConfigStatus(str(options.config_path) if options.config_path else None)
        self._options = options
        self._read = read
        self._read_label = read_label
        self._files = (
            StateFile(options.state_dir / "config.json", SavedConfig),
            StateFile(options.kubelet.durable_dir / "config.json", SavedConfig, durable=True),
        )
        self._good = self._load_last_good() if options.config_path else None
        self._planned = self._good  # the last that has also given a plan
        self._has_served = False
        self._is_good_in_force = False
        self._depends_on_label = False
        self._considered: object = None
        self._operator_problem: Reason | None = None

    @property
    def waiting_for(self) -> str:
        if self._operator_problem:
            return "the GPU Operator to name the driver's root"
        return "the API server to give the node's label"

    def refresh(self, node: Node | None) -> None:
        """Until `node` is known a config is only provisional, since it may not fit the hardware.

        Raises InputError if the config is bad and there has never been a good one.
        """
        on_disk = self._read()
        label = self._read_label() if self._depends_on_label else None
        if self._considered != (on_disk, label, node is None) or self._operator_problem:
            label = self._consider(on_disk, node)
            self._considered = on_disk, label, node is None

    def keep(self) -> None:
        """The config in force has given a plan, so it is the one to come back to."""
        self._planned = self._good
        if self._good:
            for file in self._files:
                file.save(self._good.saved)

    def reject_unplannable(self, error: Exception) -> Settings | None:
        """Planning has raised this. Goes back to the config before, if there is one, and gives it."""
        if self._planned is None or (self._good is self._planned and self._is_good_in_force):
            return None
        self._good = self._planned
        self._reject(_unplannable(error), None)
        return self.settings

    def read_again(self) -> None:
        self._considered = None

    def problems(self) -> list[Reason]:
        return list(filter(None, (self._operator_problem, *(file.problem for file in self._files))))

    def _consider(self, on_disk: OnDisk, node: Node | None) -> str | None:
        """Gives the label that it went by."""
        label = None
        self._depends_on_label = False
        try:
            if not isinstance(on_disk, Source):
                raise InputError(*on_disk)
            choices = on_disk.choices()
            self._depends_on_label = choices.depends_on_label(self._options.selection)
            label = self._read_label() if self._depends_on_label else None
            if not self._depends_on_label or label is not None:
                key = choices.pick(self._options.selection._replace(label=label))
                self._adopt(SavedConfig(on_disk, key), node)
            elif self._good and self._good.saved.key != "":
                # An unreachable API server must not pass for a node without a label: stay with the same key.
                key = self._good.saved.key
                key = key and choices.pick(self._options.selection._replace(label=key))
                self._adopt(SavedConfig(on_disk, key), node)
            elif self._good:
                self._serve(self._good, ())
        except InputError as error:
            self._reject(error, node)
        except Exception as error:
            self._reject(_unplannable(error), node)
        return label

    def _adopt(self, saved: SavedConfig, node: Node | None) -> None:
        good = self._good
        config = self._parse(saved, lenient=good is None or saved.hash == good.saved.hash)
        is_same_place = good and (saved.source.path, saved.key) == (good.saved.source.path, good.saved.key)
        if good and is_same_place and config.is_empty and not good.is_empty:
            path = self._options.config_path
            raise InputError(f'{path}: the config is empty; for the defaults write "version: v1"')
        if node is not None:
            if good is None or saved != good.saved:
                check(config.settings, node)
            if not self._has_served or saved.hash != self.status.hash or self.status.problems:
                key = f", key {saved.key}" if saved.key else ""
                log.info(
                    "config %s is in force (%s%s)", saved.hash, self._options.config_path or "defaults", key
                )
                self.status = self.status._replace(applied=self.status.applied + self._has_served)
            self._good = config
            self._has_served = True
        self._serve(config, ())

    def _reject(self, error: InputError, node: Node | None) -> None:
        # While there is no GPU to serve, a provisional config can stand in for a good one.
        if self._good is None and (node or self.settings is None):
            raise error
        if error.problems != self.status.problems:
            log.error("config rejected, keeping the last good one: %s", "; ".join(error.problems))
            self.status = self.status._replace(rejected=self.status.rejected + 1)
        self.status = self.status._replace(problems=error.problems)
        if self._good:
            self._has_served = True
            self._serve(self._good, error.problems)

    def _serve(self, config: _Config, problems: tuple[str, ...]) -> None:
        settings = config.settings
        self._is_good_in_force = config is self._good
        try:
            flags = gpu_operator.apply_driver_ready(settings.flags)
            self.settings = settings if flags is settings.flags else replace(settings, flags=flags)
            self._operator_problem = None
        except MachineError as error:
            self._operator_problem = gpu_operator.NOT_READY(problem=str(error))
        self.status = self.status._replace(
            key=config.saved.key or None, hash=config.saved.hash, problems=problems
        )

    def _parse(self, saved: SavedConfig, *, lenient: bool) -> _Config:
        """A misspelt section is refused only where another config can stay in force instead."""
        choices = saved.source.choices()
        settings = reader.read(choices, saved.key, self._options.overrides, lenient=lenient)
        return _Config(saved, settings, is_empty=document.is_null(choices.open(saved.key, Findings()).value))

    def _load_last_good(self) -> _Config | None:
        # The copies differ if one could not be written.
        for saved in [file.load() for file in sorted(self._files, key=lambda file: -file.written_at)]:
            if saved:
                try:
                    return self._parse(saved, lenient=True)
                except InputError as error:
                    log.warning("the last good config no longer reads: %s", "; ".join(error.problems))
        return None

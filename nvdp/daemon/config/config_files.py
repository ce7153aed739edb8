"""This module reads a config on disk as one value, whether it is a file or a mounted ConfigMap's folder."""

import stat
from dataclasses import dataclass, field
from pathlib import Path

from nvdp.config.document import MAX_BYTES
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Choices
from nvdp.support.errors import InputError


@dataclass(frozen=True)
class Source:
    """Bytes are kept as Latin-1 text, so that a source can be stored as JSON and come back exact."""

    path: str = ""
    files: dict[str, str] = field(default_factory=lambda: {"": ""})  # a plain file has the name ""

    def choices(self) -> Choices:
        files = {name: text.encode("latin-1", "replace") for name, text in self.files.items()}
        return envelope.of_file(self.path, files[""]) if "" in files else envelope.of_folder(self.path, files)


OnDisk = Source | tuple[str, ...]  # the content, or why there is none


def read(path: Path | None, *, pipes: bool = True) -> Source:
    if path is None:
        return Source()
    try:
        if not path.is_dir():
            if not pipes and not stat.S_ISREG(path.stat().st_mode) and path != Path("/dev/null"):
                raise InputError(f"{path}: the daemon reads its config again and again; give it a plain file")
            return Source(str(path), {"": _content(path)})
        # Through ..data all keys are of one version, whenever the kubelet swaps it.
        folder = (path / "..data").resolve() if (path / "..data").is_dir() else path
        keys = sorted(key for key in folder.iterdir() if not key.name.startswith(".") and key.is_file())
        return Source(str(path), {key.name: _content(key) for key in keys})
    except (OSError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "its links form a loop"
        raise InputError(f"{path}: cannot read the config: {reason}; check --config-file") from None


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1).decode("latin-1")

"""This module reads and replaces small files.

A file that nvdp reads may be absent, and one that it writes may be read by others at any moment.
"""

import os
from pathlib import Path


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return None


def replace_file(path: Path, text: str, mode: int = 0o644, *, durable: bool = False) -> bool:
    """Make `text` the file's content in one step. Leaves an equal file alone; says if it wrote."""
    if read_text(path) == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    # Node Feature Discovery skips dot files, and CDI runtimes skip unknown suffixes.
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text)
            if durable:  # else a power cut can leave the new name on an empty file
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return True


def identity(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced or rewritten. An inode number alone is soon reused."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def under(root: str | Path, path: str) -> Path:
    return Path(root, path.lstrip("/"))

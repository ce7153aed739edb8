import shlex
import sys
from pathlib import Path


def install(folder, name, script):
    """Put one of this package's stand-in scripts in `folder` under a program's name."""
    folder.mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name(script))])
    (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / name).chmod(0o755)
    return folder

"""Builds nvdp's image with buildah, on a base made from this machine's Python, with nothing pulled.

It runs before the cluster does, because the wheels come from the network.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests import PROJECT

ARCHIVE = PROJECT / "build/nvdp-image.tar"
IMAGE = "localhost/nvdp:test"


def run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, cwd=PROJECT
    ).stdout


def make_base(root):
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns(
        "site-packages", "test", "__pycache__", "config-*", "idlelib", "_tkinter*"
    )
    shutil.copytree(stdlib, root / stdlib.relative_to("/"), ignore=unneeded)
    linked = run(
        "ldd", python, *stdlib.glob("lib-dynload/*.so"), shutil.which("apt-get")
    )  # apt: for libstdc++
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    libc = next(path for path in libraries if path.name == "libc.so.6")
    libraries |= {libc.with_name(name) for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1")}
    for path in (python, *libraries, *Path("/usr/share/python-wheels").glob("*")):
        (root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    for folder in ("bin", "tmp", "run", "var"):
        (root / folder).mkdir(exist_ok=True)
    (root / "var/run").symlink_to("/run")
    shutil.copy("/bin/busybox", root / "bin")
    for name, target in (("sh", "busybox"), ("sleep", "busybox"), ("python3", python)):
        (root / "bin" / name).symlink_to(target)


def main():
    wheels = PROJECT / "deployments/container/wheels"
    pins = PROJECT / "deployments/container/constraints.txt"
    run(
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        "-d",
        wheels,
        "-r",
        pins,
        "setuptools",
    )
    with tempfile.TemporaryDirectory() as folder:
        buildah = [
            "buildah",
            "--root",
            f"{folder}/root",
            "--runroot",
            f"{folder}/run",
            "--storage-driver",
            "vfs",
        ]
        make_base(Path(folder, "base"))
        container = run(*buildah, "from", "scratch").strip()
        run(*buildah, "copy", container, f"{folder}/base", "/")
        run(*buildah, "config", "--env", "PATH=/bin", container)
        run(*buildah, "commit", "-q", container, "localhost/base")
        flags = "BUILD_FLAGS=--isolation chroot --pull-never --quiet --build-arg PIP_NO_INDEX=1"
        run("make", "image", f"BUILDER={' '.join(buildah)}", "BASE=localhost/base", f"IMAGE={IMAGE}", flags)
        ARCHIVE.parent.mkdir(exist_ok=True)
        ARCHIVE.unlink(missing_ok=True)
        run(*buildah, "push", "-q", IMAGE, f"docker-archive:{ARCHIVE}:{IMAGE}")


if __name__ == "__main__":
    main()

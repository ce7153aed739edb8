"""Builds nvdp's image with buildah, on a base made from this machine's Python, with nothing pulled.

It runs before the cluster does, because the wheels come from the network. The Dockerfile's build takes a
minute, so its result is kept in .tools/images until its recipe changes, and each run only lays the current
source over it.
"""

import compileall
import fcntl
import hashlib
import io
import json
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests import PROJECT

ARCHIVE = PROJECT / "build/nvdp-image.tar"
IMAGE = "localhost/nvdp:test"
CACHE = PROJECT / ".tools/images"
CONTAINER = PROJECT / "deployments/container"
PACKAGE_IN_IMAGE = f"opt/nvdp/lib/python{sysconfig.get_python_version()}/site-packages/nvdp"


def run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, cwd=PROJECT
    ).stdout


def make_base(root):
    python = Path(sys.executable).resolve()
    stdlib = Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns(
        "site-packages", "test", "__pycache__", "config-*", "idlelib", "_tkinter*"
    )
    shutil.copytree(stdlib, root / stdlib.relative_to("/"), ignore=unneeded)
    needs_libstdcxx = shutil.which("apt-get")
    linked = run("ldd", python, *stdlib.glob("lib-dynload/*.so"), needs_libstdcxx)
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


def build_from_dockerfile(archive):
    download = (sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:")
    run(*download, "-d", CONTAINER / "wheels", "-r", CONTAINER / "constraints.txt", "setuptools")
    with tempfile.TemporaryDirectory() as folder:
        buildah = ["buildah", f"--root={folder}/root", f"--runroot={folder}/run", "--storage-driver=vfs"]
        make_base(Path(folder, "base"))
        container = run(*buildah, "from", "scratch").strip()
        run(*buildah, "copy", container, f"{folder}/base", "/")
        run(*buildah, "config", "--env", "PATH=/bin", container)
        run(*buildah, "commit", "-q", container, "localhost/base")
        flags = "BUILD_FLAGS=--isolation chroot --pull-never --quiet --build-arg PIP_NO_INDEX=1"
        run("make", "image", f"BUILDER={' '.join(buildah)}", "BASE=localhost/base", f"IMAGE={IMAGE}", flags)
        run(*buildah, "push", "-q", IMAGE, f"docker-archive:{folder}/image.tar:{IMAGE}")
        Path(shutil.move(f"{folder}/image.tar", archive.with_suffix(".part"))).replace(archive)


def cached_build():
    options = re.findall(r"^\[options.*?(?=^\[)", (PROJECT / "setup.cfg").read_text(), re.M | re.S)
    recipe = [
        sys.version,
        *options,
        *((CONTAINER / n).read_text() for n in ("Dockerfile", "constraints.txt", "config-manager")),
    ]
    archive = CACHE / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.tar"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            build_from_dockerfile(archive)
    return archive


def source_layer(project):
    layer = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=layer, mode="w") as tar:
        package = shutil.copytree(project / "nvdp", Path(folder, "nvdp"), ignore=lambda *_: ["__pycache__"])
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        assert compileall.compile_dir(
            package, ddir=f"/{PACKAGE_IN_IMAGE}", quiet=1, invalidation_mode=unchecked
        )
        (package / ".wh..wh..opq").touch()  # hides what the lower layer has in this folder
        tar.add(package, PACKAGE_IN_IMAGE)
    return layer.getvalue()


def add_layer(archive, layer, name):
    """A later member of a tar file replaces an earlier one of its name."""
    with tarfile.open(archive) as tar:
        (manifest,) = json.load(tar.extractfile("manifest.json"))
        config = json.load(tar.extractfile(manifest["Config"]))
    config["rootfs"]["diff_ids"].append(f"sha256:{hashlib.sha256(layer).hexdigest()}")
    config["history"].append({"comment": "nvdp's source"})
    manifest |= {"Config": "config.json", "Layers": [*manifest["Layers"], "source.tar"], "RepoTags": [name]}
    members = {
        "source.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps([manifest]).encode(),
    }
    with tarfile.open(archive, "a") as tar:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def build(project, archive, name):
    shutil.copyfile(cached_build(), archive)
    add_layer(archive, source_layer(project), name)


def main():
    ARCHIVE.parent.mkdir(exist_ok=True)
    build(PROJECT, ARCHIVE, IMAGE)


if __name__ == "__main__":
    main()

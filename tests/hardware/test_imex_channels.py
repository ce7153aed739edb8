import errno
import os
import stat

import pytest

from nvdp.config.settings import Flags
from nvdp.hardware import device_nodes
from tests.support.gpu_node import IMEX_MAJOR


def problem(channel=3, *, create=True):
    return device_nodes.channel_problem(Flags(), channel, create=create)


@pytest.fixture
def made(gpus, monkeypatch):
    """What mknod was asked for. Only root may really call it."""
    calls = []
    monkeypatch.setattr(os, "mknod", lambda path, *rest: (calls.append((path.name, *rest)), path.touch()))
    return calls


def test_missing_node_is_made_with_the_drivers_major_number_but_not_by_a_plan(made):
    assert (problem(create=False), made) == (None, [])
    assert (problem(), made) == (None, [("channel3", stat.S_IFCHR, os.makedev(IMEX_MAJOR, 3))])


def test_node_that_cannot_be_made_comes_with_the_command(gpus, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "mknod", refuse)
    assert f"mknod -m 666 /dev/nvidia-caps-imex-channels/channel3 c {IMEX_MAJOR} 3" in problem()


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("proc/devices", "236 nvidia-caps", "load a driver with IMEX"),
        ("proc/driver/nvidia/params", "ImexChannelCount: 3", "raise NVreg_ImexChannelCount"),
        ("dev/nvidia-caps-imex-channels/channel3", "", "is not the driver's device"),
    ],
)
def test_channel_that_cannot_work_says_why(gpus, made, path, text, words):
    gpus.write(path, text)
    assert words in problem()
    assert made == []

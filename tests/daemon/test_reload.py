import shutil

import pytest

from nvdp.daemon.daemon import Daemon
from nvdp.support.errors import InputError
from nvdp.support.workers import Workers
from tests.support.configs import named, shared, swap_config_map, text_of
from tests.support.waiting import eventually, steadily


def in_place(path, config):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text_of(config))


def by_rename(path, config):
    in_place(path.with_name("draft"), config)
    path.with_name("draft").rename(path)


def config_map(path, config):
    swap_config_map(path.parent, {path.name: config})


def new_folder(path, config):
    shutil.rmtree(path.parent, ignore_errors=True)
    in_place(path, config)


def link_target(path, config):
    target = path.parent.with_name("elsewhere") / "real.yaml"
    in_place(target, config)
    if not path.is_symlink():
        path.parent.mkdir()
        path.symlink_to(target)


@pytest.mark.parametrize("write", [in_place, by_rename, config_map, new_folder, link_target])
def test_edit_is_followed_without_a_new_registration(served, write):
    write(served.config, {})
    served.start().expect(gpu=2)
    for replicas in (2, 3):
        write(served.config, shared(gpu=replicas))
        served.expect(gpu=2 * replicas)
    assert len(served.kubelet.registrations) == 1


def test_only_changed_lists_are_sent_and_a_retired_name_ends_empty(served):
    served.start(named(ampere="*3090", ada="*4090")).expect(ampere=1, ada=1)
    served.configure(named(ampere="*3090"))
    served.expect(ampere=1, gpu=1)
    lists = served.kubelet.lists
    assert (len(lists["nvidia.com/ampere"]), lists["nvidia.com/ada"][-1]) == (1, [])
    eventually(lambda: len(list(served.kubelet.paths.folder.glob("nvdp-*"))), 2)


@pytest.mark.parametrize("bad", ["sharing: [oops", "", None, text_of(shared(gpu=99_999))], ids=repr)
def test_bad_edit_keeps_the_last_good_config_and_says_why_once(served, caplog, bad):
    served.start(shared(gpu=2)).expect(gpu=4)
    served.config.unlink() if bad is None else served.configure(bad)
    eventually(lambda: served.status()["config"]["inForce"], False)
    served.daemon.reload()
    steadily(served.offered, {"gpu": 4}, 0.3)
    assert caplog.text.count("config rejected") == 1
    served.configure(shared(gpu=3))
    served.expect(gpu=6)
    eventually(lambda: served.status()["config"]["inForce"])


def test_edit_with_too_many_devices_is_never_listed_and_keeps_the_last_good_config(served):
    served.start(shared(gpu=2)).expect(gpu=4)
    served.configure(shared(gpu=28_000) | {"resources": {"aliases": [f"a{n}" for n in range(100)]}})
    eventually(lambda: served.status()["config"]["inForce"], False)
    (problem,) = served.status()["config"]["problems"]
    assert "5656000 devices and alias tokens" in problem
    assert {name: list(map(len, lists)) for name, lists in served.kubelet.lists.items()} == {
        "nvidia.com/gpu": [4]
    }


def test_valid_first_half_of_a_file_is_not_applied(served):
    served.start(shared(gpu=2)).expect(gpu=4)
    with served.config.open("w") as file:
        print("version: v1", file=file, flush=True)
        steadily(served.offered, {"gpu": 4})
        print("sharing: {timeSlicing: {replicas: 3}}", file=file)
    served.expect(gpu=6)
    assert [len(each) for each in served.kubelet.lists["nvidia.com/gpu"]] == [4, 6]


@pytest.mark.parametrize("bad", ["sharing: [oops", text_of(shared(gpu=99_999))], ids=["syntax", "too large"])
def test_restart_on_a_bad_file_serves_the_last_good_config(served, bad):
    served.start(shared(gpu=2)).expect(gpu=4).stop()
    served.start(bad).expect(gpu=4)
    eventually(lambda: len(served.status()["config"]["problems"]), 1)


def test_bad_file_with_no_last_good_config_is_an_input_error(served):
    served.configure("sharing: [oops")
    with pytest.raises(InputError, match="syntax error"):
        Daemon(served.options, Workers()).run()

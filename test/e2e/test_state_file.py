"""--state-file: every answered change outlives the daemon, and a missing device loses nothing."""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.daemon import BINARY, ROOT, DaemonError, RpcError
from harness.nvme_host import NQN, Host, add_namespace, address_of, serve_nvme
from harness.scsi import ScsiDisk, attach_scsi, remove_target, serve_scsi
from harness.serving import DISK_BYTES, create_bdev, image_path, serve_blk
from harness.survival import STATE_FILE, crash, requests_in_flight, saved_calls
from harness.wait import wait_until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(*STATE_FILE)


def saved_names(daemon):
    params = [call.get("params", {}) for call in saved_calls(daemon)]
    return {each.get("ctrlr") or each.get("name") for each in params} - {None}


def bdev_names(daemon):
    return {bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")}


@pytest.mark.parametrize("count", [2, 3])  # parts that are whole MiB, and parts that are not
def test_parts_stay_where_they_are_when_their_base_has_grown(daemon, count):
    base = create_bdev(daemon, "uring")
    parts = daemon.rpc("bdev_split_create", base_bdev=base, split_count=count)
    socket = serve_blk(daemon, parts[1])
    with attach_blk(socket) as disk:
        disk.write(0, b"x" * 512)
    with image_path(daemon).open("ab") as image:
        image.truncate(2 * image.tell())
    daemon.rpc("bdev_uring_rescan", name=base)
    crash(daemon)
    with attach_blk(socket) as disk:
        assert disk.read(0, 512) == b"x" * 512


def test_changes_outlive_a_kill_and_a_stop(daemon):
    socket = serve_blk(daemon, create_bdev(daemon, "uring"))
    serve_scsi(daemon, create_bdev(daemon, "null", "kept"), controller="scsi")
    daemon.rpc("bdev_null_delete", name=create_bdev(daemon, "null", "deleted"))
    daemon.rpc("vhost_controller_set_coalescing", ctrlr="scsi", delay_base_us=9, iops_threshold=100)
    before = daemon.rpc("bdev_get_bdevs"), daemon.rpc("vhost_get_controllers")
    with attach_blk(socket) as disk:
        disk.write(0, b"x" * 512)
    crash(daemon)
    daemon.restart()
    assert (daemon.rpc("bdev_get_bdevs"), daemon.rpc("vhost_get_controllers")) == before
    with attach_blk(socket) as disk:
        assert disk.read(0, 512) == b"x" * 512
    assert (daemon.dir / "state.json").stat().st_mode & 0o777 == 0o600


def test_a_kill_among_many_changes_loses_none_that_was_answered(daemon):
    answered = set()

    def create(prefix):
        with suppress(OSError):
            for number in range(10**6):
                answered.add(create_bdev(daemon, "null", f"{prefix}{number}"))

    for turn in range(3):
        goal = len(answered) + 10
        clients = [threading.Thread(target=create, args=(f"{turn}{c}",)) for c in "abc"]
        for client in clients:
            client.start()
        wait_until(lambda goal=goal: len(answered) >= goal and saved_calls(daemon), "answers")
        daemon.kill()
        for client in clients:
            client.join()
        daemon.start()
        assert bdev_names(daemon) >= answered


@pytest.fixture
def missing(daemon):
    """Restarts with the file of bdev "gone" away, and gives a function that brings it back."""
    for name in ("gone", "here"):
        serve_blk(daemon, create_bdev(daemon, "uring", name), f"blk_{name}")
    serve_scsi(daemon, "here", "gone", controller="scsi")
    daemon.kill()
    away = image_path(daemon, "gone").rename(daemon.dir / "away")
    daemon.start()
    return lambda: away.rename(image_path(daemon, "gone"))


@pytest.mark.parametrize("by_restart", [False, True], ids=["retry", "restart"])
def test_a_missing_device_is_reported_and_kept(daemon, missing, by_restart):
    assert str(image_path(daemon, "gone")) in daemon.log
    with attach_blk(daemon.socket_path("blk_here")) as disk:
        disk.flush()
    create_bdev(daemon, "null", "later")
    crash(daemon)
    failed = daemon.rpc("framework_retry_state")
    assert "No such file" in failed[0]["error"]
    assert [call["method"] for call in failed] == [
        "bdev_uring_create",
        "vhost_create_blk_controller",
        "vhost_scsi_controller_add_target",
        "vhost_start_scsi_controller",
    ]
    for controller in ("blk_gone", "scsi"):
        with pytest.raises((FileNotFoundError, ConnectionRefusedError)):
            attach_blk(daemon.socket_path(controller)).__enter__()

    missing()
    if by_restart:
        crash(daemon)
    assert daemon.rpc("framework_retry_state") == []
    assert bdev_names(daemon) == {"gone", "here", "later"}
    with attach_scsi(daemon.socket_path("scsi")) as disk:
        ScsiDisk(disk.front_end, 1).flush()
    with attach_blk(daemon.socket_path("blk_gone")) as disk:
        disk.flush()


def test_a_missing_device_can_be_deleted(daemon, missing):
    daemon.rpc("vhost_delete_controller", ctrlr="blk_gone")
    daemon.rpc("vhost_delete_controller", ctrlr="scsi")
    daemon.rpc("bdev_uring_delete", name="gone")
    assert saved_names(daemon) == {"here", "blk_here"}
    with pytest.raises(RpcError):
        daemon.rpc("bdev_uring_delete", name="gone")


def test_a_controller_is_served_once_its_missing_target_is_removed(daemon, missing):
    remove_target(daemon, 1, "scsi")
    assert len(daemon.rpc("framework_retry_state")) == 2
    crash(daemon)
    with attach_scsi(daemon.socket_path("scsi")) as disk:
        disk.flush()


def test_a_missing_device_can_be_replaced(daemon, missing):
    create_bdev(daemon, "malloc", "gone")
    assert daemon.rpc("framework_retry_state") == []
    missing()
    crash(daemon)
    assert daemon.rpc("bdev_get_bdevs", name="gone")[0]["product_name"] == "Malloc disk"
    assert daemon.rpc("framework_retry_state") == []


def test_a_missing_bdev_outlasts_a_qos_group_of_its_name(daemon, missing):
    daemon.rpc("bdev_set_qos_group", name="gone", rw_ios_per_sec=1000)
    daemon.rpc("bdev_delete_qos_group", name="gone")
    missing()
    assert daemon.rpc("framework_retry_state") == []
    assert "gone" in bdev_names(daemon)


def attach_virtio(daemon, socket, kind):
    where = {"trtype": "user", "traddr": str(socket), "dev_type": kind}
    return daemon.rpc("bdev_virtio_attach_controller", name="vm", **where)[0]


def test_a_missing_controller_outlasts_a_bdev_of_its_name(daemon, start_daemon):
    back = start_daemon()
    attach_virtio(daemon, serve_scsi(back, create_bdev(back)), "scsi")
    create_bdev(daemon, "null", "vm")
    back.stop()
    crash(daemon)
    daemon.rpc("bdev_null_delete", name="vm")
    (failed,) = daemon.rpc("framework_retry_state")
    assert failed["method"] == "bdev_virtio_attach_controller"


@pytest.mark.parametrize("cure", ["detach", "replace"])
def test_a_missing_virtio_disk_is_a_controller_and_a_bdev(daemon, start_daemon, cure):
    back = start_daemon()
    bdev = attach_virtio(daemon, serve_blk(back, create_bdev(back)), "blk")
    daemon.rpc("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=1000)
    back.stop()
    crash(daemon)
    assert len(daemon.rpc("framework_retry_state")) == 2
    if cure == "detach":
        daemon.rpc("bdev_virtio_detach_controller", name=bdev)
    else:
        create_bdev(daemon, "null", bdev)
    assert daemon.rpc("framework_retry_state") == []


@pytest.mark.parametrize("cure", ["remove", "replace", "unlisten"])
def test_a_missing_namespace_can_be_given_up(daemon, cure):
    socket = serve_nvme(daemon, *(create_bdev(daemon, "uring", name) for name in ("here", "gone")))
    daemon.stop()
    image_path(daemon, "gone").unlink()
    daemon.start()
    daemon.rpc("bdev_uring_delete", name="gone")
    assert len(daemon.rpc("framework_retry_state")) == 2
    if cure == "replace":
        add_namespace(daemon, create_bdev(daemon, "null", "other"), nsid=2)
    else:
        daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=2)
    if cure == "unlisten":
        address = address_of(socket.parent)
        daemon.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=address)
    assert daemon.rpc("framework_retry_state") == []
    assert socket.exists() == (cure != "unlisten")
    if socket.exists():
        with Host(socket) as host:
            host.start().write(0, b"n" * 512)


def test_a_new_namespace_does_not_push_a_missing_one_out(daemon):
    serve_nvme(daemon, create_bdev(daemon, "uring", "gone"))
    daemon.stop()
    image_path(daemon, "gone").unlink()
    daemon.start()
    assert add_namespace(daemon, create_bdev(daemon, "null", "other")) == 2
    assert daemon.rpc("framework_retry_state")[1]["params"]["namespace"]["bdev_name"] == "gone"


def test_a_silent_peer_keeps_no_local_disk_waiting(daemon, start_daemon):
    back = start_daemon()
    serve_blk(daemon, attach_virtio(daemon, serve_blk(back, create_bdev(back)), "blk"), "remote")
    local = serve_blk(daemon, create_bdev(daemon), "local")
    daemon.stop()
    with back.frozen():
        daemon.spawn()
        wait_until(local.exists, "the local disk's socket")
    daemon.rpc("framework_wait_init")
    assert len(daemon.rpc("vhost_get_controllers")) == 2
    assert "is kept" not in daemon.log


def test_a_daemon_that_is_draining_keeps_the_file(daemon, start_daemon):
    """A successor would find the sockets in use, and take their controllers for missing."""
    back = start_daemon()
    bdev = attach_virtio(daemon, serve_blk(back, create_bdev(back)), "blk")
    serve_blk(daemon, create_bdev(daemon, "null", "other"), "idle")
    with attach_blk(serve_blk(daemon, bdev)) as disk:
        with back.frozen():
            disk.submit_write(0, b"x" * 512)
            wait_until(lambda: requests_in_flight(daemon), "the write to be fetched")
            os.kill(daemon.pid, signal.SIGTERM)
            wait_until(lambda: not daemon.socket_path("idle").exists(), "the stop to begin")
            with (daemon.dir / "state.json.lock").open() as lock, pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert daemon.wait() == 0


def test_a_call_that_this_release_lacks_is_kept(daemon):
    call = {"method": "bdev_future_create", "params": {"name": "f"}}
    daemon.stop()
    state = {"subsystems": [{"subsystem": "future", "config": [call]}]}
    (daemon.dir / "state.json").write_text(json.dumps(state))
    daemon.start()
    create_bdev(daemon, "null")
    assert call in saved_calls(daemon)


@pytest.mark.parametrize("text", ["", '{"subsystems": [', '{"subsystems": [{"config": 1}]}'])
def test_a_damaged_file_is_left_alone(new_daemon, text):
    daemon = new_daemon(*STATE_FILE)
    (daemon.dir / "state.json").write_text(text)
    with pytest.raises(DaemonError, match=r"state file state\.json: repair it"):
        daemon.start()
    assert (daemon.dir / "state.json").read_text() == text


def test_a_change_that_cannot_be_saved_says_so(daemon):
    for name in range(30):
        create_bdev(daemon, "null", f"n{name}")
    before = saved_calls(daemon)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
    with pytest.raises(RpcError, match=r"took effect, but a restart would undo it.*state\.json"):
        create_bdev(daemon, "null", "unsaved")
    assert saved_calls(daemon) == before
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, limits)
    create_bdev(daemon, "null", "next")
    assert {"unsaved", "next"} <= saved_names(daemon)


def test_a_configuration_file_only_seeds_the_state(new_daemon):
    daemon = new_daemon(*STATE_FILE, "-c", "seed.json")
    call = {
        "method": "bdev_null_create",
        "params": {"name": "a", "num_blocks": 8, "block_size": 512},
    }
    seed = {"subsystems": [{"subsystem": "bdev", "config": [call]}]}
    (daemon.dir / "seed.json").write_text(json.dumps(seed))
    daemon.start()
    assert saved_names(daemon) == {"a"}
    daemon.rpc("bdev_null_delete", name="a")
    crash(daemon)
    assert bdev_names(daemon) == set()


def test_a_start_that_is_cut_short_loses_nothing(daemon):
    create_bdev(daemon, "null")
    before = saved_calls(daemon)
    daemon.restart(*STATE_FILE, "--wait-for-rpc")
    daemon.rpc("bdev_set_options", bdev_auto_examine=False)
    daemon.restart()
    assert saved_calls(daemon) == before
    daemon.rpc("framework_start_init")
    assert len(bdev_names(daemon)) == 1


@pytest.mark.slow
def test_two_daemons_cannot_share_a_file(daemon, new_daemon):
    with pytest.raises(DaemonError, match="another daemon uses it"):
        new_daemon("--state-file", daemon.dir / "state.json").start()


def test_a_file_of_the_first_release_loads(new_daemon):
    daemon = new_daemon(*STATE_FILE, "-m", "1")
    text = (Path(__file__).parent / "state_e0b85e3.json").read_text()
    (daemon.dir / "state.json").write_text(text.replace("@DIR@", str(daemon.dir)))
    (daemon.dir / "disks").mkdir()
    for name in ("file", "parted", "ns", "target"):
        image_path(daemon, name).write_bytes(name.encode().ljust(DISK_BYTES))
    released = saved_calls(daemon)
    for _ in ("as released", "as saved again"):
        daemon.restart()
        assert daemon.rpc("framework_retry_state") == []
        in_effect = [
            call
            for subsystem in daemon.rpc("framework_get_subsystems")
            for call in daemon.rpc("framework_get_config", name=subsystem["subsystem"])
        ]
        assert sorted(in_effect, key=str) == sorted(released, key=str)
        with attach_blk(daemon.socket_path("blk")) as disk:
            assert (disk.read(0, 512).strip(), disk.serial().rstrip(b"\0")) == (b"file", b"file")


def test_every_saved_call_declares_its_object():
    """Or else it could not be deleted, or replaced, while it is pending."""
    schema = json.loads(subprocess.check_output([BINARY, "--rpc-schema"]))["methods"]
    for method in schema:
        effect, params = method.get("effect", {}), {param["name"] for param in method["params"]}
        named = {
            effect[key].partition(".")[0]
            for key in ("name", "part", "disk", "needs") & effect.keys()
        }
        assert named <= params, method["name"]
        needs_disk = "disk" in effect or ("filename" in params and "remote" in effect)
        assert needs_disk == ("identity" in params), method["name"]
    sources = (path.read_text() for top in ("lib", "module") for path in (ROOT / top).rglob("*.c"))
    saved = {name for text in sources for name in re.findall(r'\bcalls,\s+"(\w+)"', text)}
    declared = {method["name"] for method in schema if "effect" in method}
    assert len(saved) > 20
    assert saved - declared == {"bdev_wait_for_examine"}

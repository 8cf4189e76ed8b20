"""The order of a stop, and its deadline."""

import socket
from contextlib import ExitStack
from uuid import uuid4

import pytest

from harness.blk import attach_blk
from harness.config import malloc, write_config
from harness.daemon import DaemonError
from harness.lvol import store_tool
from harness.memory import MIB
from harness.nvme_host import NQN, add_namespace, serve_nvme
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import create_bdev, image_path, serve_blk
from harness.survival import delay, requests_in_flight
from harness.wait import TIMEOUT_S, wait_until

DATA = b"d" * 4096
LONG_US = 600 * 10**6


def attach_to(daemon, server, kind, bdev, name):
    """A bdev of `daemon` on one that `server` serves."""
    if kind == "nvme":
        folder = serve_nvme(server, nqn=f"{NQN}.{name}").parent
        add_namespace(server, bdev, f"{NQN}.{name}", nguid=uuid4().hex)
        where = {"trtype": "VFIOUSER", "traddr": str(folder)}
        return daemon.rpc("bdev_nvme_attach_controller", name=name, **where)[0]
    path = (serve_blk if kind == "blk" else serve_scsi)(server, bdev, controller=f"for{name}")
    where = {"trtype": "user", "traddr": str(path), "dev_type": kind, "reconnect_timeout_sec": 0}
    return daemon.rpc("bdev_virtio_attach_controller", name=name, **where)[0]


@pytest.mark.parametrize("chain", ["blk", "scsi", "nvme", "blk nvme scsi", "nvme blk"])
def test_a_daemon_that_is_attached_to_itself_stops_its_users_first(daemon, chain):
    bdev = create_bdev(daemon, "uring", size=64 * MIB)
    for number, kind in enumerate(chain.split()):
        bdev = attach_to(daemon, daemon, kind, bdev, f"Link{number}")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="s")
    daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=8, thin_provision=True)
    with attach_blk(serve_blk(daemon, delay(daemon, "s/v", 0, LONG_US))) as disk:
        write = disk.submit_write(0, DATA)
        wait_until(lambda: requests_in_flight(daemon), "the write to be fetched")
        daemon.stop()
        assert write.done
        disk.result(write)
    assert "error" not in daemon.log and "warning" not in daemon.log
    assert DATA in image_path(daemon).read_bytes()
    assert store_tool("check", image_path(daemon)).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["blk", "nvme"])
def test_a_hung_device_is_named_and_everything_else_is_stopped(start_daemon, kind):
    daemon, hung, sound = start_daemon("--stop-timeout", "6"), start_daemon(), start_daemon()
    older = attach_to(daemon, sound, "blk", create_bdev(sound, "uring", "older"), "Older")
    beside = attach_to(daemon, sound, "blk", create_bdev(sound, "uring", "beside"), "Beside")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=older, lvs_name="s", cluster_sz=MIB)
    bdev = attach_to(daemon, hung, kind, create_bdev(hung), "Hung")
    others = [
        serve_blk(daemon, create_bdev(daemon, name="a"), "a"),
        serve_nvme(daemon, create_bdev(daemon, name="b")),
    ]

    def flushes():
        return sound.rpc("bdev_get_iostat", name="beside")["bdevs"][0]["num_flush_ops"]

    with attach_scsi(serve_scsi(daemon, bdev, beside)) as disk:
        disk.read(0, 512)
        before = flushes()
        with hung.frozen():
            write = disk.submit_write(0, DATA)
            wait_until(lambda: requests_in_flight(daemon), "the write to be fetched")
            daemon.process.terminate()
            assert daemon.wait() == 1
        assert not write.done, "it is left for the next daemon"
    assert f"bdev {bdev} has not finished 1 request" in daemon.log
    assert "error: bdev Older" not in daemon.log
    assert not any(path.exists() for path in others)
    assert flushes() > before


@pytest.mark.slow
def test_an_idle_drive_that_does_not_shut_down_is_named(start_daemon):
    daemon, hung = start_daemon("--stop-timeout", "3"), start_daemon()
    attach_to(daemon, hung, "nvme", create_bdev(hung), "Hung")
    with hung.frozen():
        daemon.process.terminate()
        assert daemon.wait() == 1
    assert "the shutdown of NVMe controller Hung" in daemon.log


@pytest.mark.slow
def test_a_call_that_hangs_in_the_start_up_is_left_behind(new_daemon):
    daemon = new_daemon()
    attach = {"name": "Mute", "trtype": "VFIOUSER", "traddr": str(daemon.dir)}
    calls = [
        malloc("m", 1),
        ("vhost_create_blk_controller", {"ctrlr": "c", "dev_name": "m"}),
        ("bdev_nvme_attach_controller", attach),
    ]
    daemon.flags = ("-c", write_config(daemon.dir / "config.json", calls))
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.settimeout(TIMEOUT_S)
        listener.bind(str(daemon.dir / "cntrl"))
        listener.listen()
        daemon.spawn()
        server = cleanup.enter_context(listener.accept()[0])
        # It answers the greeting, and nothing after it.
        greeting = server.recv(1024)
        server.sendall(greeting[:8] + b"\1" + greeting[9:])
        assert server.recv(1024)
        daemon.stop()
    assert "not waiting any longer for bdev_nvme_attach_controller Mute" in daemon.log
    assert not daemon.socket_path("c").exists() and not daemon.rpc_socket.exists()


@pytest.mark.parametrize("seconds", ["0", "1s", "-1", "86401"])
def test_the_timeout_is_a_number_of_seconds(start_daemon, seconds):
    with pytest.raises(DaemonError, match="is not a number of seconds from 1 to 86400"):
        start_daemon("--stop-timeout", seconds)

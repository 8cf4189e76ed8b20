"""The life of an NBD export: its methods, its socket, its saving, and its disk's misfortunes."""

import errno
import stat
from contextlib import ExitStack

import pytest

from harness.daemon import RpcError
from harness.host import restart_from_saved
from harness.lvol import create_store, create_volume, snapshot, store_names
from harness.memory import MIB
from harness.nbd import SOCKET, Client, Command, NbdError, Reply, export, export_info
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, crash
from harness.wait import wait_until


def test_a_socket_is_private_and_lasts_as_long_as_its_exports(start_daemon):
    daemon = start_daemon("--socket-mode", "0666")
    path = daemon.dir / SOCKET
    export(daemon, create_bdev(daemon), "a")
    daemon.rpc("nbd_create_export", name="b", bdev_name=BDEV, socket=str(path), writable=True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    common = {"bdev_name": BDEV, "socket": str(path), "state": "serving", "missing_disks": []}
    with Client(daemon).go("a") as first, Client(daemon).go("b") as second:
        assert daemon.rpc("nbd_get_exports") == [
            {"name": "a", "writable": False, "connections": 1, **common},
            {"name": "b", "writable": True, "connections": 1, **common},
        ]
        daemon.rpc("nbd_delete_export", name="a")
        assert first.is_dropped()
        second.write(0, b"x")
        daemon.rpc("nbd_delete_export", name="b")
    assert not path.exists()
    assert daemon.rpc("nbd_get_exports") == []


def test_bad_calls_say_why_and_leave_nothing(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 1)
    snapshot(daemon, "v", "s")
    serve_blk(daemon, "lvs/v")
    export(daemon, create_bdev(daemon, name="m"), "taken")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=create_bdev(daemon, name="n"), lvs_name="far")
    daemon.rpc("bdev_lvol_create", lvs_name="far", lvol_name="v", size_in_mib=1)
    daemon.rpc("bdev_lvol_set_read_only", name="far/v")
    for params, code, words in [
        ({"name": "taken"}, errno.EEXIST, "'taken' already exists"),
        ({"name": ""}, errno.EINVAL, "1 to 256 bytes"),
        ({"name": "n" * 257}, errno.EINVAL, "1 to 256 bytes"),
        ({"bdev_name": "none"}, errno.ENODEV, "No such device"),
        ({"socket": ""}, errno.EINVAL, "empty"),
        ({"socket": "s" * 200}, errno.ENAMETOOLONG, "too long"),
        ({"socket": "none/s"}, errno.ENOENT, "create its folder"),
        ({"socket": "rpc.sock"}, errno.EADDRINUSE, "is in use"),
        ({"socket": f"{BDEV}.img"}, errno.EEXIST, "is not a socket"),
        ({"writable": True}, errno.EROFS, "lvs/s is read-only"),
        ({"bdev_name": "lvs/v", "writable": True}, errno.EPERM, "by controller vhost.0"),
        ({"changed_since": "lvs/none"}, errno.ENODEV, "lvs/none"),
        ({"changed_since": "lvs/v"}, errno.EINVAL, "both must be snapshots"),
        ({"changed_since": "far/v"}, errno.EINVAL, "in one volume store"),
        ({"changed_since": "m"}, errno.EINVAL, "both must be snapshots"),
        ({"bdev_name": "lvs/v", "changed_since": "lvs/s"}, errno.EINVAL, "both must be snapshots"),
    ]:
        with pytest.raises(RpcError, match=words) as caught:
            usual = {"name": "e", "bdev_name": "lvs/s", "socket": "new.sock"}
            daemon.rpc("nbd_create_export", **usual | params)
        assert caught.value.code == -code
        assert not (daemon.dir / "new.sock").exists()
    assert [each["name"] for each in daemon.rpc("nbd_get_exports")] == ["taken"]
    for method in ("nbd_delete_export", "nbd_get_exports"):
        with pytest.raises(RpcError, match="no NBD export named 'e'"):
            daemon.rpc(method, name="e")


def test_a_saved_configuration_makes_it_again(daemon):
    create_store(daemon)
    export(daemon, create_volume(daemon, "v", 1), "w", writable=True)
    export(daemon, snapshot(daemon, "v", "s"), changed_since="lvs/s")
    daemon.rpc("queue_set_polling", ctrlr="nbd:w", poll_us=7)
    before = daemon.rpc("nbd_get_exports"), daemon.rpc("queue_get_stats")
    restart_from_saved(daemon)
    assert (daemon.rpc("nbd_get_exports"), daemon.rpc("queue_get_stats")) == before


@pytest.mark.slow
def test_it_waits_for_its_own_disk(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    export(daemon, create_bdev(daemon, "uring"), writable=True)
    with Client(daemon).go() as client:
        client.write(0, b"mine")
        daemon.rpc("bdev_uring_delete", name=BDEV)
        assert client.is_dropped()
    create_bdev(daemon, "malloc")
    for _ in range(2):
        assert export_info(daemon)["state"] == "disk_missing"
        with Client(daemon) as client, pytest.raises(NbdError, match="is missing") as caught:
            client.go()
        assert caught.value.code == Reply.UNKNOWN
        crash(daemon)
    daemon.rpc("bdev_malloc_delete", name=BDEV)
    export(daemon, create_bdev(daemon, "uring"), writable=True)  # as a script would
    with Client(daemon).go() as client:
        assert client.read(0, 4) == b"mine"


def test_a_new_connection_sees_a_new_size(daemon):
    create_store(daemon)
    export(daemon, create_volume(daemon, "v", 1))
    with Client(daemon).go() as old:
        daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=2)
        with Client(daemon).go() as new:
            assert (old.size, new.size, old.read(0, 1), new.read(MIB, 1)) == (
                *(MIB, 2 * MIB),
                *(b"\0", b"\0"),
            )


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.slow
def test_a_disk_that_clients_write_is_not_searched_for_a_store(start_daemon, writable):
    maker, daemon = start_daemon(), start_daemon(*STATE_FILE)
    create_store(maker)
    maker.stop()
    export(daemon, create_bdev(daemon, "uring", size=2 * DISK_BYTES), writable=writable)
    daemon.kill()
    with image_path(daemon).open("r+b") as image:
        image.write(image_path(maker).read_bytes())
    daemon.start()
    assert store_names(daemon) == ([] if writable else ["lvs"])


@pytest.mark.slow
def test_every_connection_hears_of_a_lost_cache_once(start_daemon):
    back, daemon = start_daemon(), start_daemon(*TWO_REACTORS)
    where = {"trtype": "user", "traddr": str(serve_blk(back, create_bdev(back))), "dev_type": "blk"}
    [bdev] = daemon.rpc("bdev_virtio_attach_controller", name="V", **where)
    export(daemon, bdev, writable=True)
    export(daemon, bdev, "ro")
    with ExitStack() as stack:
        *writers, reader = (
            stack.enter_context(Client(daemon).go(n)) for n in ("e", "e", "e", "ro")
        )
        for _ in range(2):
            writers[0].write(0, b"x" * 512)
            back.kill()
            back.start()
            serve_blk(back, create_bdev(back))
            assert reader.read(0, 512) == bytes(512)
            reader.flush()
            for writer in reversed(writers):
                with pytest.raises(NbdError, match="has lost writes"):
                    writer.flush()
                if writer is writers[2]:
                    daemon.take_over()
                writer.flush()
            writers.append(stack.enter_context(Client(daemon).go()))
            writers[-1].flush()


def test_a_rate_limit_holds_up_no_deletion(daemon):
    export(daemon, create_bdev(daemon))
    daemon.rpc("bdev_set_qos_limit", name=BDEV, rw_mbytes_per_sec=1)
    with Client(daemon).go() as client:
        client.submit(Command.READ, 0, MIB)
        client.reply()
        for _ in range(20):
            client.submit(Command.READ, 0, DISK_BYTES)
        queues = lambda: daemon.rpc("queue_get_stats", ctrlr="nbd:e")[0]["queues"]  # noqa: E731
        wait_until(lambda: queues()[0]["depth"], "a request to wait")
        daemon.rpc("nbd_delete_export", name="e")
        assert client.is_dropped()


@pytest.mark.slow
def test_a_connection_follows_its_disk_through_a_move(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    export(daemon, create_bdev(daemon, "uring"), writable=True)
    create_bdev(daemon, "uring", "New")
    with Client(daemon).go() as client:
        client.write(0, b"before")
        daemon.rpc("bdev_move", src_name=BDEV, dst_name="New")
        wait_until(lambda: daemon.rpc("bdev_get_jobs")[0]["state"] == "done", "the move")
        client.write(6, b", after")
        client.flush()
    assert image_path(daemon, "New").read_bytes()[:13] == b"before, after"
    crash(daemon)
    with Client(daemon).go() as client:
        assert (export_info(daemon)["bdev_name"], client.read(0, 13)) == ("New", b"before, after")

"""The virtio initiator over vhost-user, against Penstock's controllers and qemu-storage-daemon.

A front end of the tests' own drives `daemon`, whose bdev is on the back end's socket.
"""

import os
import random
import signal

import pytest

from harness.back_ends import StorageDaemon
from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.host import CORES, mask, restart_from_saved
from harness.load import Load
from harness.memory import KIB, MIB
from harness.scsi import add_target, remove_target, serve_scsi
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, iostat, serve_blk
from harness.wait import wait_until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("-m", mask(CORES))


@pytest.fixture
def back(start_daemon):
    return start_daemon("-m", mask(CORES[-1:]))


@pytest.fixture
def qsd(daemon):
    peer = StorageDaemon(daemon.dir, DISK_BYTES)
    yield peer
    peer.kill()


@pytest.fixture(params=["blk", "scsi"])
def kind(request):
    return request.param


def serve(back, kind, bdev=None, **options):
    return (serve_blk if kind == "blk" else serve_scsi)(
        back, bdev or create_bdev(back, "uring", **options)
    )


def attach(daemon, path, kind="blk", name="V", **params):
    where = {"trtype": "user", "traddr": str(path), "dev_type": kind}
    return daemon.rpc("bdev_virtio_attach_controller", name=name, **{**where, **params})


def use(daemon, path, kind="blk", **params):
    """A disk on the first of the new bdevs, with a queue for each reactor."""
    return attach_blk(serve_blk(daemon, attach(daemon, path, kind, **params)[0]), queue_count=2)


def bdevs(daemon):
    return {bdev["name"]: bdev for bdev in daemon.rpc("bdev_get_bdevs")}


def details(daemon):
    return daemon.rpc("bdev_get_bdevs")[0]["driver_specific"]["virtio"]


def wait_for_link(daemon, connected):
    wait_until(lambda: details(daemon)["connected"] == connected, "the link to change")


@pytest.mark.slow
def test_data_across_restarts_of_penstock(daemon, back, kind, packed):
    with use(daemon, serve(back, kind), kind, packed_ring=packed) as disk:
        assert details(daemon)["packed_ring"] == packed
        with Load(disk, max_request_bytes=160 * KIB) as load:
            for end in (back.kill, back.stop):
                load.wait_for_progress()
                end()
                back.start()
                serve(back, kind)
            load.wait_for_progress()
        disk.flush()
    assert image_path(back).read_bytes()[: load.size] == load.model


def test_data_across_a_restart_of_qemu_storage_daemon(daemon, qsd):
    qsd.start()
    with use(daemon, qsd.socket) as disk:
        assert details(daemon)["vq_count"] == 1, "the reactors are meant to share a queue"
        with Load(disk) as load:
            load.wait_for_progress(300)
            qsd.kill()
            qsd.start()
            load.wait_for_progress(300)
        disk.write_zeroes(4 * KIB, 64 * KIB)
        disk.discard(4 * MIB, MIB)
        disk.flush()
    load.model[4 * KIB : 68 * KIB] = bytes(64 * KIB)
    assert qsd.image.read_bytes()[: load.size] == load.model


def test_the_smallest_ring_with_large_blocks(daemon, back, kind, packed):
    path = serve(back, kind, block_bytes=4096)
    with use(daemon, path, kind, vq_size=8, vq_count=1, packed_ring=packed) as disk:
        assert disk.block_bytes == 4096
        Load(disk, depth=32).run(200)


def test_every_op_reaches_the_device(daemon, back, kind):
    data = random.Random(1).randbytes(MIB)
    with use(daemon, serve(back, kind), kind) as disk:
        disk.write(0, data)
        written = iostat(back)["bytes_written"]
        disk.write_zeroes(512, 512 * KIB)
        assert disk.read(0, MIB) == data[:512] + bytes(512 * KIB) + data[512 * KIB + 512 :]
        disk.discard(MIB, 2 * MIB)
        assert (written, iostat(back)["bytes_unmapped"]) == (MIB, 2 * MIB)
    supported = daemon.rpc("bdev_get_bdevs")[0]["supported_io_types"]
    assert supported["flush"] and supported["unmap"] and supported["write_zeroes"]


@pytest.mark.parametrize("op", ["read", "write", "flush"])
def test_the_device_s_errors_are_passed_on(daemon, back, kind, op):
    back.rpc("bdev_error_create", base_name=create_bdev(back, "uring"))
    with use(daemon, serve(back, kind, f"EE_{BDEV}"), kind) as disk:
        arguments = {"read": (0, 512), "write": (0, bytes(512)), "flush": ()}[op]
        back.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", io_type=op, error_type="failure")
        with pytest.raises(DiskError):
            getattr(disk, op)(*arguments)
        getattr(disk, op)(*arguments)


def test_a_read_only_device(daemon, qsd):
    qsd.options = "writable=off"
    qsd.start()
    attach(daemon, qsd.socket)
    assert not bdevs(daemon)["V"]["supported_io_types"]["write"]


def test_a_read_never_shows_an_earlier_request_s_data(daemon, back):
    with use(daemon, serve(back, "blk", create_bdev(back, "null"))) as disk:
        disk.write(0, b"secret.." * 512)
        assert disk.read(MIB, 4096) == bytes(4096)


def test_a_resize_reaches_the_guest(daemon, back, kind):
    with use(daemon, serve(back, kind), kind) as disk:
        os.truncate(image_path(back), 2 * DISK_BYTES)
        back.rpc("bdev_uring_rescan", name=BDEV)
        disk.wait_for_config_change()
        assert disk.size_bytes == 2 * DISK_BYTES
        Load(disk, offset=DISK_BYTES + MIB, size=256 * KIB).run(50)


def test_scsi_targets_come_and_go(daemon, back):
    path = serve_scsi(back, create_bdev(back, name="a"))
    add_target(back, create_bdev(back, name="b"), 255)
    assert attach(daemon, path, "scsi") == ["Vt0", "Vt255"]
    with attach_blk(serve_blk(daemon, "Vt0")) as disk, Load(disk) as load:
        add_target(back, create_bdev(back, name="c"), 3)
        remove_target(back, 255)
        wait_until(lambda: set(bdevs(daemon)) == {"Vt0", "Vt3"}, "the targets to change")
        # More changes than there are buffers for events, and a number that is used again.
        remove_target(back, 3)
        for number in range(3, 33):
            add_target(back, create_bdev(back, "null", f"n{number}", size=MIB), number)
        wait_until(lambda: len(bdevs(daemon)) == 31, "the new targets")
        assert bdevs(daemon)["Vt3"]["num_blocks"] == MIB // 512
        load.wait_for_progress()


@pytest.mark.slow
def test_requests_fail_after_the_timeout_and_work_when_it_is_back(daemon, back, kind):
    with use(daemon, serve(back, kind), kind, reconnect_timeout_sec=1) as disk:
        disk.write(0, b"x" * 512)
        path = back.socket_path("vhost.0")
        back.kill()
        for queue in (0, 1):
            with pytest.raises(DiskError):
                disk.read(0, 512, queue)
        wait_until(lambda: f"requests fail until {path} is back" in daemon.log)
        back.start()
        if kind == "blk":
            serve(back, kind)
        else:
            back.rpc("vhost_create_scsi_controller", ctrlr="vhost.0", delay=True)
            add_target(back, create_bdev(back, "uring"))
            back.rpc("vhost_start_scsi_controller", ctrlr="vhost.0")
        wait_for_link(daemon, True)
        assert disk.read(0, 512) == b"x" * 512


@pytest.mark.parametrize("other", [{"name": "Other"}, {"size": MIB}, {"block_bytes": 4096}])
@pytest.mark.slow
def test_another_disk_on_the_socket_gets_no_request(daemon, back, other):
    with use(daemon, serve(back, "blk"), reconnect_timeout_sec=0) as disk:
        back.kill()
        back.start()
        stranger = create_bdev(back, **other)
        serve(back, "blk", stranger)
        wait_until(lambda: "it is another disk" in daemon.log, "the refusal")
        with pytest.raises(DiskError):
            disk.write(0, bytes(4096))
        assert iostat(back, stranger)["num_write_ops"] == 0


def test_another_disk_on_a_target_is_another_bdev(daemon, back):
    attach(daemon, serve(back, "scsi"), "scsi", reconnect_timeout_sec=0)
    old = bdevs(daemon)["Vt0"]["uuid"]
    back.kill()
    back.start()
    serve(back, "scsi", create_bdev(back, name="Other"))
    wait_until(lambda: any(bdev["uuid"] != old for bdev in bdevs(daemon).values()))
    assert list(bdevs(daemon)) == ["Vt0"]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_detaching_ends_requests_that_cannot_finish(daemon, back, kind, stop_signal):
    timeout = 3600 if stop_signal == signal.SIGKILL else 0
    with use(daemon, serve(back, kind), kind, reconnect_timeout_sec=timeout) as disk:
        disk.read(0, 512)
        os.kill(back.pid, stop_signal)
        os.waitid(os.P_PID, back.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        request = disk.submit_write(0, bytes(512))
        daemon.rpc("bdev_virtio_detach_controller", name="V")
        assert disk.status(request) and not bdevs(daemon)
    back.kill()


def test_reactors_sleep_while_a_request_waits_long(daemon, back):
    back.rpc("bdev_error_create", base_name=create_bdev(back))
    with use(daemon, serve(back, "blk", f"EE_{BDEV}")) as disk:
        back.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", io_type="read", error_type="pending")
        request = disk.submit_read(0, 512)
        looks = []

        def asleep():
            threads = daemon.rpc("thread_get_stats")["threads"]
            looks.append(sum(thread["active_pollers_count"] for thread in threads))
            return looks[-50:] == [0] * 50

        wait_until(asleep, "the reactors to stop polling")
        assert not request.done
        back.rpc("bdev_error_resume_pending", name=f"EE_{BDEV}")
        disk.result(request)


def test_a_saved_configuration_attaches_again(daemon, back):
    path = serve(back, "scsi")
    attach(daemon, path, "scsi", vq_count=1, vq_size=64, packed_ring=True, reconnect_timeout_sec=7)
    listed = daemon.rpc("bdev_virtio_scsi_get_devices")
    virtio = {"vq_count": 3, "vq_size": 64, "type": "user", "socket": str(path)}
    assert listed == [{"name": "V", "virtio": {**virtio, "packed_ring": True, "connected": True}}]
    saved = daemon.rpc("framework_get_config", name="bdev")
    restart_from_saved(daemon)
    assert daemon.rpc("bdev_virtio_scsi_get_devices") == listed
    assert daemon.rpc("framework_get_config", name="bdev") == saved


def test_refusals_leave_nothing_behind(daemon, back):
    blk = serve(back, "blk")
    scsi = serve_scsi(back, create_bdev(back, name="s"), controller="scsi")
    create_bdev(daemon, name="Taken")
    attach(daemon, serve_scsi(back, controller="empty"), "scsi", name="Empty")
    descriptors = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    for path, params, words in [
        (back.dir / "none", {}, "cannot connect: No such file"),
        (back.dir / ("x" * 200), {}, "1 to 107 bytes"),
        (scsi, {}, "is it a SCSI device"),
        (blk, {"name": "Taken"}, "Taken"),
        (blk, {"name": "Empty"}, "the name is taken"),
        (blk, {"name": ""}, "the name is empty"),
        (back.dir / "empty", {}, "controller Empty has it already"),
        (blk, {"vq_size": 100}, "power of two"),
        (blk, {"trtype": "vfio-user"}, "trtype"),
        (blk, {"trtype": "pci"}, "not a PCI address"),
    ]:
        with pytest.raises(RpcError, match=words) as refusal:
            attach(daemon, path, **params)
        assert refusal.value.code == -32602
    with pytest.raises(RpcError, match="No such device"):
        daemon.rpc("bdev_virtio_detach_controller", name="V")
    assert list(bdevs(daemon)) == ["Taken"]
    wait_until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) <= descriptors)
    assert attach(daemon, blk) == ["V"]

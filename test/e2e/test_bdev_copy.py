"""bdev_copy, and the copying of a disk out of another target that doc/virtio.md describes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.daemon import RpcError
from harness.lvol import attached, create_store, create_volume, volumes, write
from harness.memory import KIB, MIB
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.wait import wait_until


def copy(daemon, source="from", target="to"):
    return daemon.rpc("bdev_copy", src_name=source, dst_name=target)


def test_a_disk_is_copied_out_of_another_target(daemon, start_daemon):
    other = start_daemon()
    noise = random.Random(1).randbytes
    data = noise(MIB) + bytes(4 * MIB - 1) + b"x" + bytes(128 * KIB) + noise(512)
    image_path(other).write_bytes(data)
    path = serve_blk(other, create_bdev(other, "uring", size=len(data)), readonly=True)
    where = {"trtype": "user", "traddr": str(path), "dev_type": "blk"}
    daemon.rpc("bdev_virtio_attach_controller", name="from", **where)
    image_path(daemon, "to").write_bytes(b"\xff" * 6 * MIB)
    create_bdev(daemon, "uring", "to", size=6 * MIB)
    copy(daemon)
    assert image_path(daemon, "to").read_bytes() == data.ljust(6 * MIB, b"\xff")
    assert image_path(daemon, "to").stat().st_blocks * 512 < 3 * MIB


def test_holes_are_neither_read_nor_written(daemon):
    create_store(daemon, "malloc")
    for name in ("from", "to"):
        create_volume(daemon, name, 100 << 10)
    write(daemon, "from", 50 << 30, b"x" * 512)
    write(daemon, "to", 70 << 30, b"y" * 512)
    copy(daemon, "lvs/from", "lvs/to")
    assert iostat(daemon, "lvs/from")["bytes_read"] <= 64 * KIB
    assert iostat(daemon, "lvs/to")["bytes_zeroed"] <= 64 * KIB
    assert volumes(daemon)["to"]["num_allocated_clusters"] == 1
    with attached(daemon, "to") as disk:
        assert (disk.read(50 << 30, 512), disk.read(70 << 30, 512)) == (b"x" * 512, bytes(512))


def test_refusals_write_nothing(daemon):
    create_bdev(daemon, name="from", size=MIB + 512)
    create_bdev(daemon, name="small", size=MIB)
    create_bdev(daemon, name="coarse", block_bytes=4096)
    serve_blk(daemon, create_bdev(daemon, name="busy"))
    for source, target, words in [
        ("from", "none", "No such device"),
        ("from", "from", "claimed by a copy"),
        ("from", "small", "must have room"),
        ("from", "coarse", "whole blocks"),
        ("from", "busy", "open for writing"),
        ("busy", "coarse", "open for writing"),
    ]:
        with pytest.raises(RpcError, match=words):
            copy(daemon, source, target)
    assert not any(each["bytes_written"] for each in daemon.rpc("bdev_get_iostat")["bdevs"])


def test_a_failed_read_is_reported(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, name="from"))
    daemon.rpc("bdev_error_inject_error", name="EE_from", io_type="read", error_type="failure")
    with pytest.raises(RpcError, match="incomplete: cannot read bdev EE_from at byte 0"):
        copy(daemon, "EE_from", create_bdev(daemon, name="to"))


@pytest.mark.parametrize("end", ["removal", "stop"])
def test_a_long_copy_can_be_ended(daemon, end):
    for name in ("from", "to"):
        create_bdev(daemon, "null", name, size=1 << 50)
    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(copy, daemon)
        wait_until(lambda: iostat(daemon, "from")["bytes_read"], "the copy to begin")
        if end == "stop":
            daemon.stop()
        else:
            daemon.rpc("bdev_null_delete", name="to")
        with pytest.raises(ConnectionError if end == "stop" else RpcError):
            copying.result()

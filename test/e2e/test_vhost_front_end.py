"""The test front end itself: it drives a back end that is not ours, and its checks can fail."""

import os
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.layout import INDIRECT
from harness.load import Load, VerifyError
from harness.memory import KIB, MIB, GuestMemory, pages_of
from harness.orders import CloudHypervisor, Firecracker, Libblkio, Qemu, Qemu11
from harness.rings import RingError
from harness.wait import wait_until


@pytest.fixture
def peer():
    """The folder in which qemu-storage-daemon serves `image` on `socket`."""
    with tempfile.TemporaryDirectory(prefix="qsd") as name:
        folder = Path(name)
        (folder / "image").write_bytes(bytes(MIB))
        export = "vhost-user-blk,id=e,node-name=f,writable=on,addr.type=unix,addr.path=socket"
        command = ["qemu-storage-daemon", "--pidfile", "pid", "--export", export]
        command[1:1] = ["--blockdev", "file,node-name=f,filename=image"]
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                wait_until((folder / "pid").exists, "qemu-storage-daemon to start")
                yield folder
            finally:
                process.kill()


@pytest.mark.parametrize("order", [Qemu, Qemu11, CloudHypervisor, Firecracker, Libblkio])
def test_each_order_drives_another_back_end(peer, order):
    # Newer QEMUs cannot map a region that begins inside a page, as one of libblkio's does.
    aligned = {"memory": GuestMemory.like_a_pc()} if order is Libblkio else {}
    with attach_blk(peer / "socket", order, first_index=0xFFC0, **aligned) as disk:
        load = Load(disk, odd_layouts=False)
        load.run(200)
    assert (peer / "image").read_bytes() == load.model != bytes(MIB)


def test_the_load_sees_one_wrong_byte(peer):
    with attach_blk(peer / "socket") as disk:
        load = Load(disk, odd_layouts=False)
        load.run(20)
        with (peer / "image").open("r+b") as image:
            os.pwrite(image.fileno(), bytes([load.model[70000] ^ 1]), 70000)
        with pytest.raises(VerifyError, match="byte 70000 "):
            load.verify()


def test_a_doubled_completion_is_seen(peer):
    with pytest.raises(RingError, match="not in flight"), attach_blk(peer / "socket") as disk:
        disk.read(0, 512, layout=INDIRECT)
        queue = disk.queues[0]
        disk.front_end.stop_queue(queue)
        # The used ring again, with its one entry twice.
        disk.front_end.memory.write(queue.ring.areas[2], struct.pack("<HH4I", 0, 2, 0, 1, 0, 1))
        queue.reap()


def test_the_dirty_log_shows_what_was_read(peer):
    with attach_blk(peer / "socket") as disk:
        log = disk.front_end.start_logging()
        data = disk.submit_read(0, 16 * KIB).wait().writable[0]
        disk.front_end.stop()
        assert pages_of(data.address, data.size) <= log.pages()
        log.clear()
        assert not log.pages()

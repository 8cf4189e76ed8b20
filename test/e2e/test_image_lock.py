"""The lock on a served image, against QEMU's. test_bdev_file.py has it between daemons."""

import fcntl
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from harness.blk import attach_blk
from harness.locks import try_lock
from harness.lvol import store_tool
from harness.serving import create_bdev, image_path, serve_blk, serve_new
from harness.wait import TIMEOUT_S, wait_until

DATA = b"x" * 512


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)


@contextmanager
def qemu_io(image, *options):
    """Has the image open, as QEMU or qemu-img would."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["qemu-io", "-f", "raw", *options, image], **pipes) as process:
        assert process.stdout.read(8) == b"qemu-io>"
        yield


@contextmanager
def converting(image):
    """qemu-img without -U, which forbids writers, held up by its own rate limit."""
    copy = image.with_suffix(".copy")
    image.write_bytes(DATA * (image.stat().st_size // len(DATA)))
    with subprocess.Popen(["qemu-img", "convert", "-r", "1k", "-f", "raw", image, copy]) as process:
        try:
            wait_until(copy.exists, "qemu-img to open the image")
            yield
        finally:
            process.kill()


@contextmanager
def first_release(image):
    with image.open("r+b") as file:
        assert try_lock(file)
        yield


def test_only_readers_that_expect_a_writer_get_in(daemon, tmp_path):
    image, copy = image_path(daemon), tmp_path / "copy"
    with attach_blk(serve_new(daemon, "uring")) as disk:
        disk.write(0, DATA)
        assert run("qemu-img", "info", "-U", image).returncode == 0
        assert run("qemu-img", "convert", "-U", "-f", "raw", image, copy).returncode == 0
        assert copy.read_bytes() == image.read_bytes()
        machine = ("qemu-system-x86_64", "-nodefaults", "-display", "none", "-S")
        drive = ("-drive", f"file={image},format=raw,if=none,id=d", "-device")
        for words in (
            ("qemu-img", "convert", "-f", "raw", image, copy),
            ("qemu-img", "convert", "-n", "-f", "raw", copy, image),
            ("qemu-img", "resize", "-f", "raw", image, "+1M"),
            (*machine, *drive, "virtio-blk,drive=d"),
            (*machine, *drive, "virtio-blk,drive=d,share-rw=on"),
        ):
            done = run(*words)
            assert done.returncode and "lock" in done.stderr, words
        assert "is in use" in store_tool("check", image).stderr
        with image.open("r+b") as file:
            assert not try_lock(file)  # as our first release does, and its penstock-store:
            with pytest.raises(BlockingIOError):
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_guest_starts_beside_such_a_reader(daemon):
    socket = serve_new(daemon, "uring")
    with qemu_io(image_path(daemon), "-r", "-U"), attach_blk(socket) as disk:
        disk.write(0, DATA)


@pytest.mark.slow
def test_a_guest_waits_for_any_other(daemon):
    """Side by side, since each refusal takes 5 s."""
    with ExitStack() as guests:
        writes = {}
        with ExitStack() as holders:
            for holder in (qemu_io, converting, first_release):
                name = create_bdev(daemon, "uring", holder.__name__)
                holders.enter_context(holder(image_path(daemon, name)))
                disk = guests.enter_context(attach_blk(serve_blk(daemon, name, name), start=False))
                disk.front_end.start_device(disk.queues)
                writes[name] = disk, disk.submit_write(0, b"y" * 512)
            for name, (_, write) in writes.items():
                wait_until(lambda name=name: f"{name}.img is locked" in daemon.log, "the refusal")
                assert not write.done
        for disk, write in writes.values():
            disk.result(write)


def test_the_store_tool_keeps_off_an_image_that_qemu_writes(tmp_path):
    image = tmp_path / "image"
    image.touch()
    os.truncate(image, 1 << 20)
    with qemu_io(image):
        assert "is in use" in store_tool("check", image).stderr
    with qemu_io(image, "-r", "-U"):
        assert "is in use" not in store_tool("check", image).stderr

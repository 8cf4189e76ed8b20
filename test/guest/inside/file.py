"""The scenarios of test_file.py. The devices are loop devices on files in the guest's memory."""

import atexit
import functools
import os
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from harness.blk import Status, attach_blk
from harness.daemon import Daemon, RpcError
from harness.layout import Layout
from harness.memory import KIB, MIB, GuestMemory
from harness.serving import CONTROLLER, serve_blk
from harness.wait import wait_until

SECTORS = 128 * MIB // 512
MAPPED = "/dev/mapper/m"
EXT4, BTRFS = "mkfs.ext4 -q {} 4M", "mkfs.btrfs -q --mixed {}"


@functools.cache
def daemon(number):
    """They last for all the scenarios, since starting one is slow here."""
    started = Daemon()
    atexit.register(started.close)
    started.start()
    return started


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout.strip()


@contextmanager
def until(begin, end):
    output = sh(begin)
    try:
        yield output
    finally:
        sh(end.replace("{}", output))


def loop_device(options=""):
    make = f"rm -f /run/backing; truncate -s 128M /run/backing; losetup {options} -f /run/backing"
    return until(f"{make} --show", "losetup -d {}")


def mapped(table):
    create = f"dmsetup create --noudevsync m --table '0 {SECTORS} {table}'; dmsetup mknodes"
    return until(create, "dmsetup remove --noudevsync --retry m")


def mounted(device, make=EXT4):
    return until(f"{make.format(device)}; mount {device} /mnt", "umount /mnt")


def remap(table):
    sh(
        f"dmsetup load m --table '0 {SECTORS} {table}'; dmsetup suspend --noudevsync --nolockfs m;"
        "dmsetup resume --noudevsync m"
    )


@contextmanager
def served(path, number=0, **params):
    """A disk on a new bdev, whose rings have not started."""
    server = daemon(number)
    server.rpc("bdev_uring_create", name="f", filename=path, **params)
    try:
        socket = serve_blk(server, "f")
        with attach_blk(socket, memory=GuestMemory.like_a_pc(16 * MIB), start=False) as disk:
            yield disk
    except Exception as failure:
        failure.add_note(server.log)
        raise
    finally:
        wait_until(functools.partial(deleted, server), "the front end to go")
        server.rpc("bdev_uring_delete", name="f")


def deleted(server):
    try:
        return server.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    except RpcError:
        return False


def refusal(path, **params):
    try:
        daemon(0).rpc("bdev_aio_create", name="probe", filename=path, **params)
    except RpcError as error:
        return error.message
    daemon(0).rpc("bdev_aio_delete", name="probe")
    return None


def used_device(use):
    with ExitStack() as stack:
        path = device = stack.enter_context(loop_device("-P"))
        if use == "partition":
            sh(f"echo , | sfdisk -q {device}")
            device += "p1"
        elif use == "image":
            path = "/run/backing"
        if use == "swap":
            using = until(f"mkswap -q {device}; swapon {device}", f"swapoff {device}")
        elif use == "mapper":
            using = mapped(f"linear {device} 0")
        else:
            using = mounted(device)
        with using:
            yield refusal(path)
            yield refusal(path, readonly=True)
        yield refusal(path)


def mounted_after_creation():
    with loop_device() as device, served(device) as disk, mounted(device):
        write = disk.submit_write(0, b"x" * 4 * KIB)
        disk.front_end.start_device(disk.queues)
        wait_until(lambda: write.done or "is in use on this host" in daemon(0).log, "the refusal")
        yield sh(f"head -c 4 {device} | tr -d '\\0'")


def migration():
    with loop_device() as device, served(device) as source:
        sh(f"mkfs.ext4 -q {device} 4M")
        source.front_end.start()
        source.write(8 * MIB, b"m" * MIB)
        with served(device, 1) as destination:
            read = destination.submit_read(8 * MIB, 512)
            destination.front_end.start_device(destination.queues)
            source.front_end.stop()
            assert destination.result(read) == b"m" * 512
            destination.discard(8 * MIB, MIB)
            assert destination.read(8 * MIB, 512) == bytes(512)
            yield sh(f"! mount {device} /mnt 2>&1 || umount /mnt")


def failed_flush_of_a_device():
    with loop_device() as device, mapped(f"linear {device} 0"), served(MAPPED) as first:
        first.front_end.start()
        first.write(0, b"x" * 512)
        remap(f"flakey {device} 0 0 1000")
        yield first.status(first.submit_flush()) == Status.OK
        remap(f"linear {device} 0")
        daemon(0).kill()
        daemon(0).start()
        daemon(0).rpc("bdev_uring_create", name="f", filename=device, readonly=True)
        serve_blk(daemon(0), "f")
        with served(MAPPED, 1) as second:
            second.front_end.start()
            yield second.status(second.submit_flush()) == Status.OK
    marks = [name for name in os.listdir("/dev/shm") if name.startswith("penstock")]
    yield [name for name in marks if "-cleared-" not in name]


def buffered_device():
    with loop_device("--sector-size 4096") as device, served(device, block_size=512) as disk:
        disk.front_end.start()
        disk.write(512, b"x" * 512)
        with open("/run/backing", "rb") as backing:
            yield backing.read(1024) == bytes(512) + b"x" * 512


def write_changing_page(disk, offset):
    address = disk.front_end.memory.allocate(8 * KIB) + 4 * KIB & -4 * KIB
    write = disk.submit_write(offset, bytes(4 * KIB), layout=Layout(data_address=address))
    changes = 0
    while not write.done:
        changes += 1
        disk.front_end.memory.write(address, changes.to_bytes(8, "little"))
        disk.queues[0].reap()
    disk.result(write)


def btrfs(attribute):
    """A delay under the file system keeps a write in flight after its checksum is taken."""
    with loop_device() as device, mapped(f"linear {device} 0"), mounted(MAPPED, BTRFS):
        sh(f"touch /mnt/image; chattr {attribute} /mnt/image; truncate -s 4M /mnt/image")
        remap(f"delay {device} 0 0 {device} 0 50")
        with served("/mnt/image", block_size=4 * KIB) as disk:
            disk.front_end.start()
            for block in range(4):
                write_changing_page(disk, block * 4 * KIB)
            yield disk.status(disk.submit_read(0, 16 * KIB)) == Status.OK
            yield daemon(0).rpc("bdev_get_bdevs", name="f")[0]["driver_specific"]["uring"]
        remap(f"linear {device} 0")


def device_that_needs_stable_pages():
    with loop_device() as device:
        setting = Path(f"/sys/block/{Path(device).name}/queue/stable_writes")
        for value in "10":
            setting.write_text(value)
            with served(device):
                details = daemon(0).rpc("bdev_get_bdevs", name="f")[0]["driver_specific"]["uring"]
            yield details.get("bounced", False)


def twins():
    """For each pair of paths, whether a daemon with --protect refuses a bdev on the second."""
    server = Daemon("--protect")
    with closing(server), loop_device("-P") as disk:
        server.start()
        sh(f"printf ',8M\\n,8M\\n' | sfdisk -q {disk}; cp -a {disk} /dev/alias")
        first, second, file = f"{disk}p1", f"{disk}p2", "/run/backing"
        for pair in [(disk, first), (second, file), (disk, "/dev/alias"), (first, second)]:
            server.rpc("bdev_aio_create", name="a", filename=pair[0])
            try:
                server.rpc("bdev_aio_create", name="b", filename=pair[1])
                server.rpc("bdev_aio_delete", name="b")
                yield False
            except RpcError as error:
                yield "share its data" in error.message
            server.rpc("bdev_aio_delete", name="a")


def store_on_a_device_that_grows():
    with loop_device() as device:
        server = daemon(0)
        server.rpc("bdev_aio_create", name="base", filename=device)
        server.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="lvs")
        for size in ("128M", "192M"):
            sh(f"truncate -s {size} /run/backing; losetup -c {device}")
            server.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs")
            yield server.rpc("bdev_lvol_get_lvstores")[0]["total_data_clusters"]
        server.rpc("bdev_aio_delete", name="base")

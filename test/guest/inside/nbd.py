"""The scenarios of test_nbd.py: the kernel's NBD driver, on a daemon in the same guest."""

import atexit
import functools
import json
import subprocess
import tempfile
from pathlib import Path

from guest.inside.file import sh
from harness.daemon import Daemon, RpcError
from harness.memory import MIB
from harness.nbd import SOCKET, export
from harness.serving import BDEV, create_bdev, image_path, iostat
from harness.survival import STATE_FILE
from harness.take_over import fail_at
from harness.wait import wait_until

DISK = f"EE_{BDEV}"
FLOOD = "dd if=/dev/zero of=/dev/nbd0 bs=4M count=1 oflag=direct"
VERIFY = (
    "fio --name=v --thread --filename=/dev/nbd0 --rw=randwrite --bs=4k --size=1m --direct=1"
    " --ioengine=libaio --iodepth=8 --rate_iops=200 --verify=crc32c --verify_backlog=16"
    " --verify_fatal=1 --verify_state_save=0 --time_based --runtime=1h --output-format=json"
)


@functools.cache
def daemon():
    """It lasts for all the scenarios, since starting one is slow here."""
    tempfile.tempdir = "/run"
    started = Daemon(*STATE_FILE, "--protect")
    atexit.register(started.close)
    started.start()
    create_bdev(started, "uring", size=32 * MIB, block_bytes=4096)
    started.rpc("bdev_error_create", base_name=BDEV)
    return started


def outcome(method, **params):
    try:
        return daemon().rpc(method, **params)
    except RpcError as error:
        return error.code


def start_disk():
    return daemon().rpc("nbd_start_disk", bdev_name=DISK, nbd_device="/dev/nbd0")


def is_attached():
    return Path("/sys/block/nbd0/pid").exists()


def methods():
    create_bdev(daemon(), name="m")
    yield [
        outcome("nbd_start_disk", bdev_name=DISK),
        outcome("nbd_start_disk", bdev_name="m"),
        outcome("nbd_get_disks"),
        outcome("nbd_get_disks", nbd_device="/dev/nbd1"),
        outcome("framework_get_config", name="nbd"),
    ]
    yield sh("blockdev --getsize64 --getss --getro /dev/nbd0; cat /sys/block/nbd0/queue/fua")
    yield [
        outcome("nbd_start_disk", bdev_name="m", nbd_device="/dev/nbd0"),
        outcome("nbd_start_disk", bdev_name="m", force=True),
        outcome("nbd_start_disk", bdev_name="m", force=True, nbd_device="/dev/null"),
        outcome("nbd_start_disk", bdev_name="m", force=True, nbd_device="/dev/nbd2"),
        outcome("nbd_stop_disk", nbd_device="/dev/nbd0"),
        outcome("nbd_start_disk", bdev_name="none"),
        outcome("nbd_stop_disk", nbd_device="/dev/nbd0"),
        outcome("nbd_get_disks", nbd_device="/dev/nbd0"),
    ]
    daemon().rpc("bdev_malloc_delete", name="m", force=True)
    start_disk()
    sh("nbd-client -nonetlink -d /dev/nbd0")
    wait_until(lambda: not is_attached(), "the device to be free")
    yield [outcome("nbd_get_disks"), outcome("framework_get_config", name="nbd")]


def over_a_socket():
    export(daemon(), DISK, writable=True)
    sh(f"nbd-client -unix {daemon().dir / SOCKET} -N e -connections 2 /dev/nbd0")
    yield [str(image_path(daemon())), daemon().rpc("nbd_get_exports")[0]["connections"]]
    sh("nbd-client -d /dev/nbd0")
    daemon().rpc("nbd_delete_export", name="e")
    wait_until(lambda: not is_attached(), "the device to be free")


def cached_writes(ending):
    """They are in the kernel's cache alone, since the device stays open."""
    with open(start_disk(), "r+b", buffering=0) as device:
        device.write(ending.encode())
        if ending == "nbd_stop_disk":
            daemon().rpc("nbd_stop_disk", nbd_device="/dev/nbd0")
        else:
            daemon().stop()
        with image_path(daemon()).open("rb") as image:
            yield image.read(len(ending)).decode()
    if ending != "nbd_stop_disk":
        daemon().start()
        daemon().rpc("nbd_stop_disk", nbd_device="/dev/nbd0")


def wait_for_reads():
    reads = iostat(daemon())["num_read_ops"]
    wait_until(lambda: iostat(daemon())["num_read_ops"] > reads + 64, "fio's reads")


def taken_over():
    """Yields fio's error, and then the device with the name of the process that keeps it."""
    start_disk()
    verify = f"exec {VERIFY} --output=/run/fio.json"
    with subprocess.Popen(["sh", "-c", verify]) as fio:
        try:
            wait_for_reads()
            fail_at(daemon(), "requests")
            daemon().take_over()
            wait_for_reads()
        finally:
            fio.terminate()
    output = Path("/run/fio.json").read_text()
    yield json.loads(output[output.index("{") :])["jobs"][0]["error"]
    yield [outcome("nbd_get_disks"), Path(f"/proc/{keeper()}/comm").read_text()]
    daemon().rpc("nbd_stop_disk", nbd_device="/dev/nbd0")
    wait_until(lambda: not is_attached(), "the device to be free")


def keeper():
    return int(Path("/sys/block/nbd0/pid").read_text())


def hold_writes():
    daemon().rpc(
        "bdev_error_inject_error", name=DISK, io_type="write", error_type="pending", num=999
    )


def is_sending():
    return bool(sh("grep -ls unix_stream_sendmsg /proc/*/stack || :"))


def writes_in_flight():
    return int(Path("/sys/block/nbd0/inflight").read_text().split()[1])


def kill_with_writes_held():
    """The kernel is not sending then; see killed_with_a_full_socket()."""
    hold_writes()
    wait_until(lambda: writes_in_flight() and not is_sending(), "the writer to be held")
    daemon().kill()


def killed_with_a_full_socket():
    """The kernel then has a thread that is stuck in sending, and holds the connection's lock.

    It queues that request again, and now and then never ends it. So nothing waits for the writer,
    and no scenario can follow.
    """
    start_disk()
    hold_writes()
    sh(f"{FLOOD} > /dev/null 2>&1 &")
    wait_until(is_sending, "a full socket")
    daemon().kill()
    daemon().start()
    yield [bdev["name"] for bdev in daemon().rpc("bdev_get_bdevs", name=DISK)]
    outcome("nbd_stop_disk", nbd_device="/dev/nbd0", force=True)


def mounted_and_busy(ending):
    """Yields what a stop of the device says, the synced file, and what a restart attaches."""
    sh(f"mkfs.ext4 -q -F {start_disk()} 16M; mount /dev/nbd0 /mnt")
    sh(f"echo {ending} > /mnt/kept; sync")
    loop = "while dd if=/dev/zero of=/mnt/busy bs=64k count=16 conv=fsync; do : > /run/ran; done"
    Path("/run/ran").unlink(missing_ok=True)
    with subprocess.Popen(["sh", "-c", loop], stderr=subprocess.DEVNULL):
        wait_until(Path("/run/ran").exists, "the writer")
        yield outcome("nbd_stop_disk", nbd_device="/dev/nbd0")
        if ending == "force":
            daemon().rpc("nbd_stop_disk", nbd_device="/dev/nbd0", force=True)
        else:
            kill_with_writes_held() if ending == "kill" else daemon().stop()
            daemon().start()
    yield outcome("nbd_get_disks")
    sh("umount /mnt")
    if ending == "force":
        start_disk()
    wait_until(lambda: outcome("nbd_get_disks"), "the device to be attached again")
    yield sh("mount /dev/nbd0 /mnt; cat /mnt/kept; umount /mnt; e2fsck -fn /dev/nbd0 >&2")
    daemon().rpc("nbd_stop_disk", nbd_device="/dev/nbd0")

"""Linux's and SeaBIOS's virtio-scsi drivers, through QEMU's vhost-user-scsi-pci, on files."""

import os
import shlex
from contextlib import contextmanager

import pytest

from guest.checks import EXT4_MODULES, MIB, fio_verify
from guest.rig import boot_firmware, system_qemu, write_boot_disk
from harness.scsi import add_target, remove_target, serve_scsi
from harness.serving import create_bdev, image_path, iostat
from harness.wait import wait_until

VIRTIO_F_RING_PACKED = 34
SIZE = 32 * MIB
RINGS = ("split", "packed")
BLOCK_SIZES = (512, 4096)


@pytest.fixture(scope="module")
def guest(shared_daemon, shared_boot):
    """A controller for each kind of ring, with a target for each block size."""
    arguments = []
    for ring in RINGS:
        bdevs = [
            create_bdev(shared_daemon, "uring", f"{ring}{size}", size=SIZE, block_bytes=size)
            for size in BLOCK_SIZES
        ]
        socket = serve_scsi(shared_daemon, *bdevs, controller=ring)
        arguments += system_qemu().vhost_user("scsi", socket, num_queues=2, packed=ring == "packed")
    return shared_boot(*arguments, modules=["virtio_scsi", "sd_mod", *EXT4_MODULES])


def sysfs(ring, target):
    return f"/sys/bus/scsi/devices/{RINGS.index(ring)}:0:{target}:0"


def device_of(guest, ring, target):
    guest.wait_until(f"[ -b /dev/$(ls {sysfs(ring, target)}/block 2> /dev/null) ]")
    return "/dev/" + guest.output(f"ls {sysfs(ring, target)}/block")


@contextmanager
def verifying(guest, daemon, ring):
    """Keeps fio writing and verifying target 0. Yields a function that waits for its progress."""
    fio = shlex.join([
        "fio", "--name=neighbour", f"--filename={device_of(guest, ring, 0)}", "--size=2m",
        "--rw=randwrite", "--bs=16k", "--ioengine=libaio", "--direct=1", "--iodepth=16",
        "--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--randrepeat=0",
        "--loops=10",
    ])  # fmt: skip
    job = guest.start(f"rm -f /tmp/enough; until [ -e /tmp/enough ]; do {fio}; done")

    def wait_for_progress():
        goal = iostat(daemon, f"{ring}512")["num_write_ops"] + 32
        wait_until(
            lambda: iostat(daemon, f"{ring}512")["num_write_ops"] > goal or not job.running,
            "fio to make progress",
        )

    try:
        wait_for_progress()
        yield wait_for_progress
        wait_for_progress()
    finally:
        guest.run("touch /tmp/enough")
    job.wait()


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("ring", RINGS)
def test_fio_verifies(guest, shared_daemon, ring, block_size):
    target = BLOCK_SIZES.index(block_size)
    device = device_of(guest, ring, target)
    features = guest.output(f"cat {sysfs(ring, target)}/../../../features")
    assert features[VIRTIO_F_RING_PACKED] == str(int(ring == "packed"))
    assert guest.output(f"blockdev --getss {device}") == str(block_size)
    fio_verify(guest, device, image_path(shared_daemon, f"{ring}{block_size}"), block_size)


def test_linux_understands_the_disk(guest):
    device, folder = device_of(guest, "split", 0), f"{sysfs('split', 0)}/scsi_disk/*"
    assert guest.output(f"cd {folder}; cat cache_type FUA provisioning_mode").split("\n") == [
        "write back",
        "1",
        "unmap",
    ]
    assert guest.output(f"cat {sysfs('split', 0)}/wwid").startswith("t10.PENSTOCK")
    assert guest.output(f"tail -c +5 {sysfs('split', 0)}/vpd_pg80") == "split512"
    assert guest.output(f"sg_vpd --page=di_lu --quiet {device}").startswith("0x3")
    for mode in ("write through", "write back"):
        assert guest.output(f"cd {folder}; echo {mode} > cache_type; cat cache_type") == mode
    assert "Total uncorrected errors = 0" in guest.output(f"sg_logs --all {device}")
    assert "Compare and write" in guest.output(f"sg_opcodes {device}")


def test_fstrim_frees_space(guest, shared_daemon):
    image, device = image_path(shared_daemon, "split4096"), device_of(guest, "split", 1)
    guest.run(f"""
        mkfs.ext4 -q -F {device}
        mount -t ext4 {device} /mnt
        echo kept > /mnt/kept
        dd if=/dev/zero of=/mnt/large bs=1M count=12 conv=fsync
    """)
    allocated = image.stat().st_blocks * 512
    guest.run("rm /mnt/large; sync; fstrim /mnt; umount /mnt")
    assert allocated - image.stat().st_blocks * 512 > 11 * MIB
    assert guest.output(f"mount -t ext4 {device} /mnt; cat /mnt/kept; umount /mnt") == "kept"


@pytest.mark.parametrize("ring", RINGS)
def test_a_target_comes_grows_and_goes_beside_a_busy_one(guest, shared_daemon, ring):
    name = create_bdev(shared_daemon, "uring", f"{ring}-hot", size=SIZE)
    image = image_path(shared_daemon, name)
    with verifying(guest, shared_daemon, ring) as wait_for_progress:
        add_target(shared_daemon, name, 200, ring, serial=f"given-{ring}")
        device = device_of(guest, ring, 200)
        assert guest.output(f"tail -c +5 {sysfs(ring, 200)}/vpd_pg80") == f"given-{ring}"
        reader = guest.start(f"while dd if={device} of=/dev/null bs=4k iflag=direct; do :; done")
        wait_for_progress()

        os.truncate(image, 2 * SIZE)
        shared_daemon.rpc("bdev_uring_rescan", name=name)
        guest.wait_until(f"[ $(blockdev --getsize64 {device}) = {2 * SIZE} ]")
        guest.run(f"printf end | dd of={device} seek={2 * SIZE // 512 - 1} conv=sync,fsync")
        assert image.read_bytes()[-512:].startswith(b"end")
        assert reader.running

        remove_target(shared_daemon, 200, ring)
        guest.wait_until(f"[ ! -e {sysfs(ring, 200)} ]")
        reader.wait()


@pytest.mark.parametrize("ring", RINGS)
def test_resets_under_io(guest, shared_daemon, ring):
    device = device_of(guest, ring, 0)
    with verifying(guest, shared_daemon, ring) as wait_for_progress:
        guest.run("dmesg -c")
        for _ in range(3):
            guest.run(f"sg_reset --device --no-escalate {device}")
            wait_for_progress()
    assert "I/O error" not in guest.output("dmesg")


@pytest.mark.parametrize("ring", RINGS)
def test_seabios_boots(daemon, tmp_path, ring):
    """SeaBIOS sets up the first request queue alone, and tries every target."""
    image, text = tmp_path / "boot", "booted from a SCSI disk"
    write_boot_disk(image, text)
    daemon.rpc("bdev_uring_create", name="boot", filename=str(image), block_size=512)
    socket = serve_scsi(daemon)
    add_target(daemon, "boot", 3)
    device = system_qemu().vhost_user("scsi", socket, num_queues=2, packed=ring == "packed")
    boot_firmware(*device, expect=text)
    assert image.read_bytes()[1024:].startswith(text.encode())

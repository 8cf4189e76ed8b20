"""Linux's and SeaBIOS's virtio-blk drivers, through QEMU's vhost-user-blk-pci, on served files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from guest.checks import EXT4_MODULES, MIB, empty_image, ext4_round_trip, fio_verify
from guest.rig import boot_firmware, newer_qemu, system_qemu, write_boot_disk

VIRTIO_F_RING_PACKED = 34
SIZE_MIB = 32
READ_ONLY_TEXT = "nobody may change this"
RINGS = ("split", "packed")
SERIALS = {"packed": "all-of-twenty-bytes."}


@dataclass
class Disk:
    name: str
    kernel_name: str
    image: Path

    @property
    def device(self):
        return f"/dev/{self.kernel_name}"

    @property
    def sysfs(self):
        return f"/sys/block/{self.kernel_name}"

    def read(self, offset, length):
        with self.image.open("rb") as image:
            return os.pread(image.fileno(), length, offset)

    def allocated_bytes(self):
        return self.image.stat().st_blocks * 512


def serve(daemon, name, image, block_size=512, **params):
    if name == "emulated":
        daemon.rpc("bdev_uring_create", name="base", filename=str(image), block_size=4096)
        daemon.rpc("bdev_512e_create", name=name, base_bdev_name="base")
    else:
        daemon.rpc("bdev_uring_create", name=name, filename=str(image), block_size=block_size)
    daemon.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=name, **params)


@pytest.fixture(scope="module")
def disks(shared_daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    disks = {
        name: Disk(name, f"vd{letter}", empty_image(folder / name, SIZE_MIB))
        for letter, name in zip(
            "abcde", (*RINGS, "large-blocks", "read-only", "emulated"), strict=True
        )
    }
    with disks["read-only"].image.open("r+") as image:
        image.write(READ_ONLY_TEXT)
    for name, disk in disks.items():
        block_size = 4096 if name == "large-blocks" else 512
        params = {"readonly": name == "read-only", "serial": SERIALS.get(name)}
        serve(shared_daemon, name, disk.image, block_size, **params)
    return disks


@pytest.fixture(scope="module")
def guest(shared_daemon, disks, shared_boot):
    arguments = []
    for name in disks:
        arguments += system_qemu().vhost_user(
            "blk", shared_daemon.socket_path(name), num_queues=2, packed=name == "packed"
        )
    return shared_boot(*arguments, modules=["virtio_blk", *EXT4_MODULES])


@pytest.fixture(params=RINGS)
def disk(request, disks):
    return disks[request.param]


def interrupts_by_queue(guest, disk):
    lines = guest.output(f"grep $(basename $(readlink {disk.sysfs}/device))-req /proc/interrupts")
    return [sum(map(int, line.split()[1:3])) for line in lines.splitlines()]


def fill(guest, disk, size_mib):
    guest.run(f"dd if=/dev/urandom of={disk.device} bs=1M count={size_mib} oflag=direct conv=fsync")
    return disk.read(0, size_mib * MIB)


def test_ring_kind_is_negotiated(guest, disk):
    features = guest.output(f"cat {disk.sysfs}/device/features")
    assert features[VIRTIO_F_RING_PACKED] == ("1" if disk.name == "packed" else "0")


def test_fio_verifies_on_both_queues(guest, disk):
    before = interrupts_by_queue(guest, disk)
    fio_verify(guest, disk.device, disk.image)
    after = interrupts_by_queue(guest, disk)
    assert [new > old for old, new in zip(before, after, strict=True)] == [True, True]


def test_ext4_round_trip(guest, disk):
    ext4_round_trip(guest, disk.device, disk.image)


def test_discard_frees_its_range_alone(guest, disk):
    data = fill(guest, disk, 4)
    allocated = disk.allocated_bytes()
    guest.run(f"blkdiscard --force --offset 1M --length 2M {disk.device}")
    # The host's file system may need a block to record the hole.
    assert allocated - disk.allocated_bytes() > 2 * MIB - 65536
    assert disk.read(0, 4 * MIB) == data[:MIB] + bytes(2 * MIB) + data[3 * MIB :]


def test_write_zeroes_clears_its_range_alone(guest, disk):
    # Otherwise Linux would write the zeros itself.
    assert int(guest.output(f"cat {disk.sysfs}/queue/write_zeroes_max_bytes")) > 0
    data = fill(guest, disk, 1)
    guest.run(f"blkdiscard --force --zeroout --offset 512 --length 66048 {disk.device}")
    assert disk.read(0, MIB) == data[:512] + bytes(66048) + data[66560:]


def test_resize_reaches_the_guest(guest, disk, shared_daemon):
    size = disk.image.stat().st_size + 16 * MIB
    os.truncate(disk.image, size)
    shared_daemon.rpc("bdev_uring_rescan", name=disk.name)
    guest.wait_until(f"[ $(< {disk.sysfs}/size) = {size // 512} ]")
    guest.run(f"printf end | dd of={disk.device} seek={size // 512 - 1} conv=sync,fsync")
    assert disk.read(size - 512, 3) == b"end"


def test_guest_is_told_to_flush(guest, disk):
    assert guest.output(f"cat {disk.sysfs}/queue/write_cache") == "write back"


def test_serial_is_as_given_or_the_bdev_name(guest, disks):
    for name, disk in disks.items():
        assert guest.output(f"cat {disk.sysfs}/serial") == SERIALS.get(name, name)


@pytest.mark.parametrize(("name", "block_size"), [("split", 512), ("large-blocks", 4096)])
def test_topology(guest, disks, name, block_size):
    listing = guest.output(f"cd {disks[name].sysfs}/queue; grep . *_size max_segments")
    limits = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", listing)}
    assert limits["logical_block_size"] == block_size
    assert limits["physical_block_size"] % block_size == 0
    assert limits["minimum_io_size"] % block_size == 0
    # With its header and status, the longest request must fit QEMU's default ring of 128.
    assert 1 < limits["max_segments"] <= 126


def test_large_blocks_keep_their_data(guest, disks):
    disk = disks["large-blocks"]
    assert int(guest.output(f"blockdev --getsize64 {disk.device}")) == SIZE_MIB * MIB
    fio_verify(guest, disk.device, disk.image, block_bytes=4096)


def test_small_sectors_on_large_blocks_keep_their_data(guest, disks):
    disk = disks["emulated"]
    assert guest.output(f"blockdev --getss --getpbsz {disk.device}").split() == ["512", "4096"]
    fio_verify(guest, disk.device, disk.image)


def test_read_only_disk(guest, disks):
    disk = disks["read-only"]
    assert guest.output(f"cat {disk.sysfs}/ro") == "1"
    assert guest.output(f"head -c {len(READ_ONLY_TEXT)} {disk.device}") == READ_ONLY_TEXT
    assert guest.run(f"dd if=/dev/zero of={disk.device} count=1 oflag=direct", check=False).status
    assert disk.read(0, len(READ_ONLY_TEXT)) == READ_ONLY_TEXT.encode()


def test_an_ordinary_guest_causes_no_warning(guest, shared_daemon):
    assert not re.findall(r"(?:warning|error): .*", shared_daemon.log)


def test_newer_qemu(daemon, boot, tmp_path):
    """It orders its messages differently, and wants more of them acknowledged."""
    arguments = []
    for ring in RINGS:
        serve(daemon, ring, empty_image(tmp_path / ring, SIZE_MIB))
        arguments += newer_qemu().vhost_user(
            "blk", daemon.socket_path(ring), num_queues=2, packed=ring == "packed"
        )
    guest = boot(*arguments, modules=["virtio_blk"], qemu=newer_qemu())
    for ring, device in zip(RINGS, ("/dev/vda", "/dev/vdb"), strict=True):
        fio_verify(guest, device, tmp_path / ring)


@pytest.mark.parametrize("ring", RINGS)
def test_seabios_boots(daemon, tmp_path, ring):
    """SeaBIOS sets up one of the two queues, as a split ring whatever is offered."""
    image, text = tmp_path / "boot", "booted from a served disk"
    write_boot_disk(image, text)
    serve(daemon, "boot", image)
    device = system_qemu().vhost_user(
        "blk", daemon.socket_path("boot"), num_queues=2, packed=ring == "packed", bootindex=0
    )
    boot_firmware(*device, expect=text)
    assert image.read_bytes()[1024:].startswith(text.encode())


def test_seabios_boots_from_large_blocks_under_512_byte_sectors(daemon, tmp_path):
    image, text = tmp_path / "boot", "booted from a disk with 4096-byte blocks"
    write_boot_disk(image, text)
    before = image.read_bytes()
    serve(daemon, "emulated", image)
    device = system_qemu().vhost_user("blk", daemon.socket_path("emulated"), bootindex=0)
    boot_firmware(*device, expect=text)
    assert image.read_bytes() == before[:1024] + before[512:1024] + before[1536:]

"""Running NVMe drives: setup.sh's checks, a reboot, hot-add, raw commands and qualification.

EMPTY is alone in its IOMMU group. FIRST and SECOND are functions of one device, and so share one.
PLUGGED comes later. The tests share one boot, and each leaves the drives as the next expects them.
"""

import subprocess
import sys

import pytest

from guest.inside import Inside
from guest.inside.nvme_operation import EMPTY, FIRST, PLUGGED, SECOND
from harness.daemon import BINARY, ROOT
from harness.memory import MIB

SETUP = f"SKIP_HUGE=yes {ROOT}/scripts/setup.sh"
QUALIFY = f"{sys.executable} -S {ROOT}/scripts/qualify.py --bin {BINARY.parent} --span-mib 4"
DEVICES = [
    "intel-iommu,intremap=on",
    "nvme,serial=empty,addr=5,drive=empty",
    "nvme,serial=first,addr=6.0,multifunction=on,drive=first",
    "nvme,serial=second,addr=6.1,drive=second",
    "pcie-root-port,id=bay,addr=7,chassis=1",
]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("nvme")


@pytest.fixture(scope="module")
def guest(shared_boot, images):
    arguments = [word for device in DEVICES for word in ("-device", device)]
    for name in ("empty", "first", "second", "plugged"):
        with (images / name).open("wb") as image:
            image.truncate(16 * MIB)
        arguments += ["-drive", f"id={name},file={images / name},format=raw,if=none"]
    subprocess.run(["/sbin/mkfs.ext4", "-q", images / "first"], check=True)
    modules = ["nvme", "vfio-pci", "vfio_iommu_type1"]
    guest = shared_boot(*arguments, modules=modules, kernel_arguments="intel_iommu=on")
    guest.wait_until("[ $(ls /dev/nvme*n1 | wc -l) = 3 ]")
    return guest


def drivers(guest, *addresses):
    links = " ".join(f"/sys/bus/pci/devices/{address}/driver" for address in addresses)
    return [line.rpartition("/")[2] for line in guest.output(f"readlink {links}").split()]


def bind_to_kernel(guest, address):
    """As a reboot does, and unlike `setup.sh reset`, which also forgets the drive."""
    guest.run(f"""
        echo > /sys/bus/pci/devices/{address}/driver_override
        echo {address} > /sys/bus/pci/devices/{address}/driver/unbind
        echo {address} > /sys/bus/pci/drivers_probe
    """)


def test_an_empty_drive_is_qualified_and_one_stray_byte_has_it_refused(guest, images):
    with (images / "empty").open("r+b", buffering=0) as image:
        image.seek(3 * MIB + 777)
        image.write(b"x")
        refused = guest.run(f"{QUALIFY} {EMPTY}", check=False)
        assert refused.status == 2
        assert "holds data, at 3 MiB" in refused.output
        image.seek(3 * MIB + 777)
        assert image.read(1) == b"x"
        image.seek(3 * MIB + 777)
        image.write(b"\0")

    report = guest.output(f"{QUALIFY} --resets 2 --kills 1 --rounds 1 --seconds 0.05 00:05.0")
    assert "drive: passed" in report
    assert "| Model | QEMU NVMe Ctrl |" in report
    assert "resets 2" in report
    assert "| 4 KiB random reads, depth 1 |" in report
    assert drivers(guest, EMPTY) == ["nvme"]
    assert (images / "empty").read_bytes() == bytes(16 * MIB)


def test_a_drive_behind_vmd_is_left_alone(guest):
    """QEMU has no VMD, so this is sysfs as it looks with one."""
    address, vmd = "10000:01:00.0", "/run/sys/pci0000:00/0000:00:0e.0"
    drive = f"{vmd}/pci10000:00/10000:00:02.0/{address}"
    result = guest.run(
        f"""
        mkdir -p {drive}/iommu_group /run/sys/devices
        ln -s ../../bus/pci/drivers/vmd {vmd}/driver
        cp /sys/bus/pci/devices/{EMPTY}/class /sys/bus/pci/devices/{EMPTY}/vendor \\
            /sys/bus/pci/devices/{EMPTY}/device {drive}
        ln -s {drive} /run/sys/devices
        unshare --mount sh -c 'mount --bind /run/sys/devices /sys/bus/pci/devices
            PCI_ALLOWED={address} {SETUP}'
        """,
        check=False,
    )
    assert result.status == 1
    assert f"{address} (NVMe): left alone: it is behind Intel VMD" in result.output
    assert "driver_override" not in guest.output(f"ls {drive}")


def test_a_group_is_taken_whole_or_not_at_all(guest):
    result = guest.run(f"PCI_BLOCKED={EMPTY} {SETUP}", check=False)
    assert result.status == 1
    assert f"{SECOND} (NVMe): left alone: nvme has {FIRST}, which is in its IOMMU" in result.output
    assert "->" not in result.output
    guest.run(f"PCI_ALLOWED={FIRST},{SECOND} {SETUP}")  # which hides their serial numbers
    guest.run(f"PERSIST=yes TARGET_USER=nobody PCI_ALLOWED={FIRST},{SECOND} {SETUP}")
    assert drivers(guest, EMPTY, FIRST, SECOND) == ["nvme", "vfio-pci", "vfio-pci"]


def test_noted_drives_come_back_and_another_in_their_place_does_not(guest):
    records = "/etc/penstock/drives"
    guest.run(f"cp {records}/{FIRST} {records}/{EMPTY}")
    for address in (FIRST, SECOND):
        bind_to_kernel(guest, address)
    result = guest.run(f"{ROOT}/scripts/setup.sh restore", check=False)
    assert result.status == 1
    assert f"{EMPTY}: the drive that {records}/{EMPTY} describes is not there" in result.output
    assert drivers(guest, EMPTY, FIRST, SECOND) == ["nvme", "vfio-pci", "vfio-pci"]
    assert guest.output("stat -c %U /dev/vfio/[0-9]*; cat /proc/sys/vm/nr_hugepages").split() == [
        "nobody",
        "0",
    ]
    guest.run(f"PCI_ALLOWED={EMPTY} {SETUP} reset")
    assert guest.output(f"ls -A {records}").split() == [FIRST, SECOND]


def test_new_drives_are_attached_and_only_unused_ones_are_formatted(guest):
    for step in Inside(guest, "guest.inside.nvme_operation").steps("hotplug_and_format"):
        if step == "plug":
            guest.qmp("device_add", driver="nvme", serial="plugged", bus="bay", drive="plugged")
        if step == "unbind":
            bind_to_kernel(guest, PLUGGED)
        else:
            guest.wait_until(f"grep -qsx live /sys/bus/pci/devices/{PLUGGED}/nvme/*/state")
            guest.run(f"PCI_ALLOWED={PLUGGED} {SETUP}")

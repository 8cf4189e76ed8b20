"""The NVMe driver, with the daemon inside a guest that has an IOMMU and QEMU's controllers.

MAIN has namespaces with blocks of 512 and 4,096 bytes, one with metadata, and a small MDTS.
SMALL has one queue pair, and can be pulled out. MOUNTED stays with the guest's kernel.
The tests share one boot, and the last of them take drives away.
"""

import hashlib
import subprocess

import pytest

from guest.inside import Inside
from guest.inside.nvme import MAIN, MOUNTED, PART_BYTES, SMALL
from harness.daemon import ROOT

SETUP = f"HUGEMEM=128 {ROOT}/scripts/setup.sh"
CONFIG = "/run/nvme.json"
MODULES = [
    "nvme",
    "vfio-pci",
    "vfio_iommu_type1",
    "uio_pci_generic",
    "crc32c_generic",
    "ext4",
    "loop",
]

DEVICES = [
    "intel-iommu,intremap=on,aw-bits=39",
    "nvme,id=main,serial=main,addr=5,mdts=3",
    "nvme-ns,bus=main,drive=main1,nsid=1,uuid=11111111-2222-3333-4444-555555555555",
    "nvme-ns,bus=main,drive=main2,nsid=2,logical_block_size=4096,physical_block_size=4096",
    "nvme-ns,bus=main,drive=main3,nsid=3,ms=8",
    "nvme,serial=mounted,addr=6,drive=mounted",
    "pcie-root-port,id=bay,addr=7,chassis=1",
    "nvme,id=small,serial=small,bus=bay,drive=small,max_ioqpairs=1",
]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("nvme")


@pytest.fixture(scope="module")
def guest(shared_boot, images):
    arguments = [word for device in DEVICES for word in ("-device", device)]
    for name in ("main1", "main2", "main3", "mounted", "small"):
        with (images / name).open("wb") as image:
            image.truncate(4 * PART_BYTES)
        arguments += ["-drive", f"id={name},file={images / name},format=raw,if=none,discard=unmap"]
    subprocess.run(["/sbin/mkfs.ext4", "-q", images / "mounted"], check=True)
    guest = shared_boot(
        *arguments,
        modules=MODULES,
        numa_nodes=2,
        kernel_arguments="intel_iommu=on",
    )
    guest.wait_until("[ $(ls /dev/nvme*n1 | wc -l) = 3 ]")
    disk = guest.output(f"basename /sys/bus/pci/devices/{MOUNTED}/nvme/*") + "n1"
    guest.run(f"ln -s {disk} /dev/mounted; mount -t ext4 /dev/{disk} /mnt; echo kept > /mnt/file")
    guest.setup_output = guest.output(SETUP)
    guest.run(f"echo 0 > /sys/bus/pci/devices/{MAIN}/numa_node")
    guest.run(f"{ROOT}/scripts/gen_nvme.sh --json-with-subsystems > {CONFIG}")
    return guest


@pytest.fixture(scope="module")
def inside(guest):
    return Inside(guest, "guest.inside.nvme")


def driver(guest, address):
    return guest.output(f"basename $(readlink /sys/bus/pci/devices/{address}/driver)")


def throttle(guest, drive, **limits):
    none = dict.fromkeys(("bps", "bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
    guest.qmp("block_set_io_throttle", device=drive, **{**none, **limits})


def test_setup_takes_idle_drives_and_leaves_a_mounted_one(guest):
    assert [driver(guest, each) for each in (MAIN, SMALL, MOUNTED)] == 2 * ["vfio-pci"] + ["nvme"]
    assert "is mounted on /mnt" in guest.setup_output
    assert guest.output("cat /mnt/file /proc/sys/vm/nr_hugepages").split() == ["kept", "64"]
    rows = [line.split() for line in guest.output(f"{SETUP} status").splitlines()]
    assert [row[1::3] for row in rows if row[:1] == ["NVMe"]] == [
        [MAIN, "vfio-pci"],
        [MOUNTED, "nvme"],
        [SMALL, "vfio-pci"],
    ]


def test_setup_leaves_a_drive_that_is_used_in_other_ways(guest):
    named = f"PCI_ALLOWED={MOUNTED} SKIP_HUGE=yes {SETUP}"
    assert "is mounted" in guest.output(named)
    elsewhere = guest.start("exec unshare --mount --propagation unchanged sleep 1000")
    guest.wait_until(f"[ $(cat /proc/{elsewhere.pid}/comm) = sleep ]")
    guest.run("umount /mnt")
    assert "is held" in guest.output(named)
    elsewhere.signal()
    elsewhere.wait(check=False)

    assert "is open in process" in guest.output(f"{named} 3< /dev/mounted")
    assert "loop device" in guest.output(f"losetup /dev/loop0 /dev/mounted; {named}; losetup -D")
    assert "holds data" in guest.output(f"PCI_BLOCKED='{MAIN} {SMALL}' {SETUP}")
    assert guest.output(f"PCI_BLOCKED={MOUNTED} {named}") == ""
    assert driver(guest, MOUNTED) == "nvme"

    assert "nvme -> vfio-pci" in guest.output(named)
    assert "vfio-pci -> nvme" in guest.output(f"{named} reset")
    assert driver(guest, MAIN) == "vfio-pci"


def test_setup_leaves_a_drive_that_another_driver_has(guest):
    """Such a drive has no disks to look at: SPDK may be running on it."""
    device, named = f"/sys/bus/pci/devices/{MOUNTED}", f"PCI_ALLOWED={MOUNTED} {SETUP}"
    guest.run(f"""
        echo uio_pci_generic > {device}/driver_override
        echo {MOUNTED} > {device}/driver/unbind
        echo {MOUNTED} > /sys/bus/pci/drivers_probe
    """)
    assert "it is bound to uio_pci_generic" in guest.output(SETUP)
    assert "uio0 is open in process" in guest.output(f"{named} 3< /dev/uio0")
    assert "uio_pci_generic -> vfio-pci" in guest.output(named)
    assert "vfio-pci -> nvme" in guest.output(f"{named} reset")


@pytest.mark.parametrize("huge_pages", [False, True], ids=["small_pages", "huge_pages"])
def test_data_from_blk_and_scsi_reaches_the_image(inside, images, huge_pages):
    (ranges,) = inside.run("serve_splits", CONFIG, huge_pages)
    assert len(ranges) == 4
    for nsid, offset, size, digest in ranges:
        data = (images / f"main{nsid}").read_bytes()[offset : offset + size]
        assert any(data)
        assert hashlib.sha256(data).hexdigest() == digest


def test_flush_discard_and_write_zeroes_reach_the_drive(guest, inside):
    guest.qmp("trace-event-set-state", name="pci_nvme_flush_ns", enable=True)
    flushes = [guest.vm.log.count("flush_ns nsid 0x2") for _ in inside.steps("flush_and_discard")]
    assert flushes == [0, 1]


def test_memory_is_pinned_once_and_only_for_a_drive_that_needs_it(inside):
    inside.run("pinning")


def test_only_guests_on_huge_pages_are_pinned_unasked(inside):
    inside.run("who_is_pinned")


def test_holes_punched_in_a_guests_memory_under_load_lose_nothing(inside):
    inside.run("punched_holes")


def test_a_drives_memory_is_on_its_node(inside):
    inside.run("memory_by_node")


def test_drives_pass_to_a_successor_without_a_reset(guest, inside):
    guest.qmp("trace-event-set-state", name="pci_nvme_mmio_start_success", enable=True)
    starts = [guest.vm.log.count("mmio_start_success") for _ in inside.steps("take_overs")]
    assert starts == [2, 2]


def test_resets_under_load_lose_nothing(guest, inside):
    for step in inside.steps("resets"):
        # So that commands are sure to be in the drive.
        for drive in ("main1", "small"):
            throttle(guest, drive, iops=200 if step == "slow down" else 0)


def test_a_stalled_command_is_aborted_and_then_retried_after_a_reset(guest, inside):
    for step in inside.steps("stall"):
        throttle(guest, "small", bps=100 if step == "stall" else 0)


def test_methods_events_and_saving(guest, inside):
    for step in inside.steps("methods"):
        if step == "attached":
            result = guest.run(f"{SETUP} reset", check=False)
            assert (result.status, result.output.count("has it attached")) == (1, 2)
        else:
            path = "/machine/peripheral/main"
            guest.qmp("qom-set", path=path, property="smart_critical_warning", value=4)


def test_another_user_is_told_what_it_lacks(guest, inside):
    steps = inside.steps("as_another_user")
    assert "TARGET_USER" in next(steps)
    assert "memlock" in guest.output(f"TARGET_USER=nobody PCI_ALLOWED={MAIN} {SETUP}")
    assert "memlock limit of 512 KiB; raise it" in next(steps)
    assert "will be copied: cannot pin" in next(steps)
    assert list(steps) == []


def test_a_drive_that_is_pulled_out_fails_alone(guest, inside):
    for _ in inside.steps("removal"):
        guest.qmp("device_del", id="small")
    assert guest.run(f"[ -e /sys/bus/pci/devices/{SMALL} ]", check=False).status == 1

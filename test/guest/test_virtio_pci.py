"""The virtio initiator over PCI, with the daemon inside a guest that has an IOMMU.

The devices are QEMU's own. The virtio-blk one can be pulled out, and has blocks of 4,096 bytes.
BYPASS ignores the IOMMU. The tests share one boot, and the last of them take things away.
"""

import hashlib

import pytest

from guest.checks import MIB, empty_image
from guest.inside import Inside
from guest.inside.virtio import CHECKED_BYTES
from harness.daemon import SANITIZER_REPORT

ADDRESSES = {"blk": "0000:01:00.0", "scsi": "0000:00:05.0"}
BYPASS = "0000:00:06.0"

MODERN = "disable-legacy=on,iommu_platform=on,packed=on"
BLOCKS = "logical_block_size=4096,physical_block_size=4096"
DEVICES = f"""
    intel-iommu,intremap=on,aw-bits=39
    virtio-scsi-pci,id=hba,addr=5,num_queues=2,{MODERN}
    scsi-hd,bus=hba.0,scsi-id=0,drive=scsi
    virtio-blk-pci,addr=6,drive=bypass
    pcie-root-port,id=bay,addr=7,chassis=1
    virtio-blk-pci,id=disk,bus=bay,drive=blk,num-queues=2,{BLOCKS},{MODERN}
""".split()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("virtio")


@pytest.fixture(scope="module")
def guest(shared_boot, images):
    arguments = [word for device in DEVICES for word in ("-device", device)]
    for name in ("blk", "scsi", "bypass", "later"):
        image = empty_image(images / name, 4)
        arguments += ["-drive", f"id={name},file={image},format=raw,if=none,discard=unmap"]
    guest = shared_boot(
        *arguments, modules=["vfio-pci", "vfio_iommu_type1"], kernel_arguments="intel_iommu=on"
    )
    guest.run(f"""
        for address in {" ".join(ADDRESSES.values())} {BYPASS}; do
            cd /sys/bus/pci/devices/$address
            echo vfio-pci > driver_override
            echo $address > driver/unbind
            echo $address > /sys/bus/pci/drivers_probe
        done
    """)
    return guest


@pytest.fixture(scope="module")
def inside(guest):
    return Inside(guest, "guest.inside.virtio")


def counters(guest, drive):
    return next(each for each in guest.qmp("query-blockstats") if each["device"] == drive)["stats"]


@pytest.mark.parametrize("kind", ADDRESSES)
def test_data_reaches_the_image(guest, inside, images, kind, packed):
    with (images / kind).open("r+b") as image:
        image.write(b"\xff" * 2 * MIB)
    flushes = counters(guest, kind)["flush_operations"]
    ((details, digest),) = inside.run("verify_data", ADDRESSES[kind], kind, packed)
    assert details["packed_ring"] == packed
    assert details["vq_count"] == {"blk": 2, "scsi": 4}[kind]
    data = (images / kind).read_bytes()
    assert hashlib.sha256(data[:CHECKED_BYTES]).hexdigest() == digest
    assert data[CHECKED_BYTES : 2 * MIB] == b"\xff" * (MIB - CHECKED_BYTES) + bytes(MIB)
    assert counters(guest, kind)["flush_operations"] > flushes


def test_a_successor_takes_the_device_anew(inside, images):
    (digest,) = inside.run("take_over", ADDRESSES["blk"], "blk")
    assert hashlib.sha256((images / "blk").read_bytes()[:CHECKED_BYTES]).hexdigest() == digest


@pytest.mark.parametrize("kind", ADDRESSES)
def test_a_resize_is_noticed(guest, inside, images, kind):
    for _ in inside.steps("resize", ADDRESSES[kind], kind, 8 * MIB):
        guest.qmp("block_resize", device=kind, size=8 * MIB)
    assert (images / kind).read_bytes()[8 * MIB - 8 :] == b"the end."


def test_a_target_comes_and_goes(guest, inside):
    steps = inside.steps("hot_plug_target", ADDRESSES["scsi"])
    next(steps)
    where = {"bus": "hba.0", "scsi-id": 5}
    guest.qmp("device_add", driver="scsi-hd", id="later", drive="later", **where)
    next(steps)
    guest.qmp("device_del", id="later")
    assert list(steps) == []


def test_unfit_devices_are_refused(inside):
    assert "bypasses the IOMMU" in inside.run("refusal", BYPASS, "blk")[0]
    assert "check dev_type" in inside.run("refusal", ADDRESSES["scsi"], "blk")[0]


def test_an_unplugged_device_is_given_back(guest, inside):
    for _ in inside.steps("unplug", ADDRESSES["blk"]):
        guest.qmp("device_del", id="disk")
    guest.vm.wait_event("DEVICE_DELETED", device="disk")


def test_the_daemon_stops_cleanly_and_the_iommu_saw_no_fault(guest, inside):
    (log,) = inside.run("stop")
    assert not SANITIZER_REPORT.search(log)
    assert "DMAR: [DMA" not in guest.output("dmesg")

"""The NVMe driver, with the daemon inside a guest that has two NUMA nodes and no IOMMU."""

import hashlib

import pytest

from guest.inside import Inside
from guest.inside.nvme import CHECKED_BYTES, PART_BYTES
from guest.inside.nvme_no_iommu import DRIVES
from guest.rig.kernel import Kernel
from guest.test_nvme import SETUP, throttle


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("nvme")


@pytest.fixture(scope="module")
def guest(shared_boot, images):
    arguments = []
    for way, (address, _) in DRIVES.items():
        with (images / way).open("wb") as image:
            image.truncate(PART_BYTES)
        arguments += ["-drive", f"id={way},file={images / way},format=raw,if=none"]
        arguments += ["-device", f"nvme,serial={way},drive={way},addr={address[-4:]}"]
    vfio = Kernel().vfio_with_no_iommu_mode()
    guest = shared_boot(*arguments, modules=["uio_pci_generic"], numa_nodes=2)
    guest.run(f"insmod {vfio} enable_unsafe_noiommu_mode=1")
    for way, (address, node) in DRIVES.items():
        # The second gets vfio-pci unasked.
        driver = "uio_pci_generic" if way == "uio" else ""
        said = guest.output(f"PCI_ALLOWED={address} DRIVER_OVERRIDE={driver} {SETUP} 2>&1")
        assert "no IOMMU" in said and f"-> {driver or 'vfio-pci'}" in said
        guest.run(f"echo {node} > /sys/bus/pci/devices/{address}/numa_node")
    return guest


@pytest.fixture(scope="module")
def inside(guest):
    return Inside(guest, "guest.inside.nvme_no_iommu")


def test_a_daemon_with_no_huge_pages_is_told_so(inside):
    refusals = inside.run("refusals")
    assert len(refusals) == 2
    for each in refusals:
        assert "more of huge pages" in each and "--no-huge" in each


@pytest.mark.parametrize("way", DRIVES)
def test_data_is_verified_through_a_take_over_a_reset_and_a_kill(guest, inside, images, way):
    for step in inside.steps("life", way):
        throttle(guest, way, bps=100 if step == "stall" else 0)
    data = (images / way).read_bytes()[:CHECKED_BYTES]
    assert any(data)
    assert hashlib.sha256(data).hexdigest() == step


def test_a_drive_that_is_taken_from_uio_fails_alone(inside):
    inside.run("removal")

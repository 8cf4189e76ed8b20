"""The scenarios of test_nvme_no_iommu.py."""

import ctypes
import hashlib
from pathlib import Path

from guest.inside import count_interrupts
from guest.inside.nvme import (
    OnHugePages,
    attach,
    blk,
    counters,
    dma_pages,
    free_huge_pages,
    load,
    memory,
    refusal,
    running,
)
from harness.memory import KIB
from harness.wait import wait_until

# Each with its NUMA node.
DRIVES = {"uio": ("0000:00:05.0", 1), "vfio": ("0000:00:06.0", 0)}
MIGRATE_PAGES = 256


def files():
    return list(Path("/dev/hugepages").iterdir())


def reaches_memory(address):
    """The Bus Master bit."""
    with Path(f"/sys/bus/pci/devices/{address}/config").open("rb", buffering=0) as config:
        return bool(config.read(5)[4] & 4)


def move_to_other_node(daemon, node):
    """As the kernel does when a process's cpuset changes."""
    old, new = (ctypes.byref(ctypes.c_ulong(1 << each)) for each in (node, 1 - node))
    assert ctypes.CDLL(None).syscall(MIGRATE_PAGES, daemon.pid, ctypes.c_ulong(64), old, new) >= 0


def life(way):
    """Yields what the host is to do, and at last the digest of what the image must begin with."""
    address, node = DRIVES[way]
    free_at_first = free_huge_pages()
    with running(kind=OnHugePages) as daemon:
        attach(daemon, "Nvme0", address)
        inodes = [each.stat().st_ino for each in files()]
        assert len(inodes) == len(set(inodes)), "each buffer, and so each raw command, adds a name"
        pages = dma_pages(daemon)
        assert set(pages) == {(node, 2048)}
        guest_memory = memory(huge_pages=True)
        with blk(daemon, "Nvme0n1", memory=guest_memory) as disk:
            with load(disk, depth=4) as verified:
                verified.wait_for_progress(15)
                with running(kind=OnHugePages) as second:
                    assert "in use by another process" in refusal(attach, second, "Nvme0", address)
                daemon.take_over()
                move_to_other_node(daemon, node)
                assert dma_pages(daemon) == pages
                verified.wait_for_progress(15)
                seen = counters(daemon, "Nvme0")
                assert seen["bounced"] == seen["prp_transfers"] and not seen["sgl_transfers"]
                daemon.rpc("bdev_nvme_reset_controller", name="Nvme0")
                verified.wait_for_progress(15)
            assert bool(count_interrupts(address)) == (way == "vfio")

            yield "stall"
            sent = counters(daemon, "Nvme0")["prp_transfers"]
            for _ in range(4):
                disk.submit_read(0, 32 * KIB)
            wait_until(lambda: counters(daemon, "Nvme0")["prp_transfers"] == sent + 4, "the reads")
            free = free_huge_pages()
            daemon.kill()
            assert free_huge_pages() == free, "the drive's memory has been given back"
            assert not reaches_memory(address)
            yield "recover"

        left = {each.stat().st_ino for each in files()}
        daemon.start()
        attach(daemon, "Nvme0", address)
        assert files() and not left & {each.stat().st_ino for each in files()}
        with blk(daemon, "Nvme0n1") as disk:
            assert disk.read(0, len(verified.model)) == verified.model
        daemon.stop()
    assert files() == []
    held_by_us = sum(region.offset + region.size for region in guest_memory.regions) >> 21
    assert free_huge_pages() >= free_at_first - held_by_us
    yield hashlib.sha256(verified.model).hexdigest()


def refusals():
    with running() as daemon:
        for address, _ in DRIVES.values():
            yield refusal(attach, daemon, "Nvme0", address)
        assert files() == []


def removal():
    """With UIO, the kernel waits for nobody."""
    address, _ = DRIVES["uio"]
    with running(kind=OnHugePages) as daemon:
        attach(daemon, "Nvme0", address)
        with blk(daemon, "Nvme0n1") as disk:
            doomed = load(disk, depth=4)
            doomed.start()
            doomed.wait_for_progress(10)
            Path(f"/sys/bus/pci/devices/{address}/remove").write_text("1")
            refusal(doomed.wait_for_progress, 1 << 60)
            wait_until(lambda: not files(), "the drive's memory to be freed")
        assert daemon.rpc("bdev_get_bdevs") == []
        daemon.stop()

"""The scenarios of test_nvme.py, which describes the drives."""

import gc
import hashlib
import json
import mmap
import os
import random
import re
import resource
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from guest.inside import count_interrupts
from harness.blk import RANGE_MAY_UNMAP, attach_blk
from harness.daemon import Daemon, RpcError
from harness.disk import DiskError
from harness.layout import Layout, cut_at, pieces_of
from harness.load import Load
from harness.memory import GIB, KIB, MIB, GuestMemory, Region
from harness.scsi import ScsiDisk, attach_scsi, serve_scsi
from harness.serving import serve_blk
from harness.take_over import fail_at
from harness.wait import wait_until

MAIN, MOUNTED, SMALL = "0000:00:05.0", "0000:00:06.0", "0000:01:00.0"
MDTS_BYTES = 32 * KIB
PART_BYTES = 4 * MIB
CHECKED_BYTES = 512 * KIB
PIN_STEP_BYTES = 64 * MIB


class OnHugePages(Daemon):
    @property
    def command(self):
        return [word for word in super().command if word != "--no-huge"]


@contextmanager
def running(*flags, kind=Daemon):
    with closing(kind("-m", "0x3", *flags)) as daemon:
        try:
            daemon.start()
            yield daemon
        except Exception as failure:
            failure.add_note(daemon.log)
            raise


def attach(daemon, name, address, **params):
    where = {"trtype": "pcie", "traddr": address}
    return daemon.rpc("bdev_nvme_attach_controller", name=name, **where, **params)


def controller(daemon, name):
    return daemon.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]


def counters(daemon, name):
    return controller(daemon, name)["counters"]


def bdev_names(daemon):
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


def refusal(call, *arguments, **params):
    try:
        call(*arguments, **params)
    except (RpcError, DiskError) as error:
        return str(error)
    raise AssertionError("it was not refused")


def pinned_kib(daemon):
    return int(Path(f"/proc/{daemon.pid}/status").read_text().split("VmLck:")[1].split()[0])


def memory(huge_pages=False):
    return GuestMemory.like_a_pc(16 * MIB, huge_pages)


def dma_pages(daemon):
    """How many of the daemon's pages for devices there are, by their node and their size in KiB."""
    pages = Counter()
    for line in Path(f"/proc/{daemon.pid}/numa_maps").read_text().splitlines():
        if re.search("penstock-data|/hugepages/", line):
            for node, count in re.findall(r" N(\d+)=(\d+)", line):
                pages[int(node), int(line.rpartition("=")[2])] += int(count)
    return pages


def put_on_node(address, node):
    Path(f"/sys/bus/pci/devices/{address}/numa_node").write_text(str(node))


def blk(daemon, bdev, pin_memory=True, **options):
    path = serve_blk(daemon, bdev, f"blk.{bdev}", pin_memory=pin_memory)
    return attach_blk(path, **{"memory": memory(), "queue_count": 2, **options})


def load(disk, **options):
    return Load(disk, size=CHECKED_BYTES, max_request_bytes=3 * MDTS_BYTES, **options)


def wait_for_pinning(daemon, name, disk):
    def direct():
        before = counters(daemon, name)["bounced"]
        for region in disk.front_end.memory.regions:
            disk.read(0, 8 * KIB, layout=Layout(data_address=region.end - 16 * KIB))
        return counters(daemon, name)["bounced"] == before

    wait_until(direct, "the guest's memory to be pinned")


def check_layouts(daemon, disk):
    """Each way of describing a buffer is seen to be taken, and to carry the right bytes."""
    rng = random.Random(1)
    wait_for_pinning(daemon, "Nvme0", disk)
    for size, layout, expected in [
        (4 * KIB, Layout(), {"prp_transfers": 1}),
        (MDTS_BYTES, Layout(skew_bytes=512), {"prp_transfers": 1}),
        (4 * MDTS_BYTES + 4 * KIB, Layout(), {"prp_transfers": 5}),
        (8 * KIB, Layout(pieces_of(1001)), {"sgl_transfers": 1}),
        (4 * KIB, Layout(skew_bytes=1), {"sgl_transfers": 1}),
        (8 * KIB, Layout(pieces_of(30), indirect=True), {"bounced": 1, "prp_transfers": 1}),
    ]:
        data = rng.randbytes(size)
        before = counters(daemon, "Nvme0")
        disk.write(8 * KIB, data, layout=layout)
        after = counters(daemon, "Nvme0")
        grown = {key: after[key] - before[key] for key in after if after[key] != before[key]}
        grown.pop("doorbells", None)
        assert grown == expected, f"{size} bytes as {layout}: {grown}"
        assert disk.read(8 * KIB, size, layout=layout) == data
        assert disk.read(8 * KIB, size, layout=Layout(cut_at(777))) == data


def serve_splits(config, huge_pages):
    """Yields where each range of verified data must now be in the images."""
    with running("-c", config) as daemon:
        assert bdev_names(daemon) == ["Nvme0n1", "Nvme0n2", "Nvme1n1"]
        found = []
        for nsid, block_bytes in [(1, 512), (2, 4096)]:
            parts = daemon.rpc("bdev_split_create", base_bdev=f"Nvme0n{nsid}", split_count=4)
            for protocol, part in enumerate((2 * huge_pages, 2 * huge_pages + 1)):
                serve, connect = [(serve_blk, attach_blk), (serve_scsi, attach_scsi)][protocol]
                path = serve(daemon, parts[part], controller=parts[part], pin_memory=not huge_pages)
                with connect(path, memory=memory(huge_pages), queue_count=2) as disk:
                    assert (disk.block_bytes, disk.size_bytes) == (block_bytes, PART_BYTES)
                    check_layouts(daemon, disk)
                    verified = load(disk, seed=10 * nsid + part)
                    verified.run(100)
                    disk.flush()
                digest = hashlib.sha256(verified.model).hexdigest()
                found.append([nsid, part * PART_BYTES, CHECKED_BYTES, digest])
        assert controller(daemon, "Nvme0")["shadow_doorbells"]
        assert counters(daemon, "Nvme0")["retries"] == 0
    yield found


def flush_and_discard():
    with running() as daemon:
        attach(daemon, "Nvme0", MAIN)
        with blk(daemon, "Nvme0n2") as disk:
            disk.write(0, b"\x55" * 256 * KIB)
            yield "written"
            disk.flush()
            yield "flushed"
            disk.write_zeroes(4 * KIB, 100 * KIB)
            disk.write_zeroes(108 * KIB, 4 * KIB, RANGE_MAY_UNMAP)
            disk.discard(128 * KIB, 128 * KIB)
            runs = [(0x55, 4), (0, 100), (0x55, 4), (0, 4), (0x55, 16), (0, 128)]
            expected = b"".join(bytes([byte]) * size * KIB for byte, size in runs)
            assert disk.read(0, 256 * KIB) == expected


def pinning():
    with running() as daemon:
        attach(daemon, "Copy", SMALL, bounce_only=True)
        with attach_scsi(serve_scsi(daemon, "Copyn1", pin_memory=True), memory=memory()) as disk:
            idle_kib = pinned_kib(daemon)
            load(disk).run(50)
            assert pinned_kib(daemon) == idle_kib
            assert counters(daemon, "Copy")["sgl_transfers"] == 0

            # A drive that comes after the guest.
            attach(daemon, "Nvme0", MAIN)
            where = {"ctrlr": "vhost.0", "scsi_target_num": 1}
            daemon.rpc("vhost_scsi_controller_add_target", bdev_name="Nvme0n1", **where)
            idle_kib = pinned_kib(daemon)
            late = ScsiDisk(disk.front_end, 1)
            wait_for_pinning(daemon, "Nvme0", late)
            assert pinned_kib(daemon) == idle_kib + 16 * KIB

            # And one that comes after the pinning needs no more of it.
            daemon.rpc("bdev_nvme_detach_controller", name="Copy")
            attach(daemon, "Nvme1", SMALL)
            where["scsi_target_num"] = 2
            daemon.rpc("vhost_scsi_controller_add_target", bdev_name="Nvme1n1", **where)
            busy_kib, bounced = pinned_kib(daemon), counters(daemon, "Nvme1")["bounced"]
            load(ScsiDisk(disk.front_end, 2), odd_layouts=False).run(50)
            assert counters(daemon, "Nvme1")["bounced"] == bounced
            assert pinned_kib(daemon) == busy_kib
        wait_until(lambda: pinned_kib(daemon) == busy_kib - 16 * KIB, "the memory to be let go")


def who_is_pinned():
    with running() as daemon, ExitStack() as stack:
        attach(daemon, "Nvme0", MAIN)
        parts = daemon.rpc("bdev_split_create", base_bdev="Nvme0n1", split_count=4)
        idle_kib = pinned_kib(daemon)

        # Two disks of one guest, and a second guest.
        first = memory(huge_pages=True)
        for part, each in zip(parts, (first, first, memory(huge_pages=True)), strict=False):
            disk = stack.enter_context(blk(daemon, part, pin_memory=False, memory=each))
            wait_for_pinning(daemon, "Nvme0", disk)
        assert pinned_kib(daemon) == idle_kib + 2 * 16 * KIB
        assert daemon.log.count("balloon") == 1

        # A guest far larger than the machine, with a request that spans two steps.
        idle_kib = pinned_kib(daemon)
        disk = stack.enter_context(
            blk(daemon, parts[3], memory=GuestMemory([Region(0, 256 * GIB)]))
        )
        across = Layout(data_address=100 * GIB - 4 * KIB)
        data = random.randbytes(8 * KIB)

        def is_direct():
            before = counters(daemon, "Nvme0")["bounced"]
            disk.write(0, data, layout=across)
            return counters(daemon, "Nvme0")["bounced"] == before

        wait_until(is_direct, "both steps to be pinned")
        assert pinned_kib(daemon) == idle_kib + 2 * PIN_STEP_BYTES // KIB
        assert disk.read(0, len(data)) == data


def punched_holes():
    """As a balloon does: pages that have been used for I/O are given up, and then used again."""
    with running() as daemon:
        attach(daemon, "Nvme0", MAIN)
        idle_kib, rng = pinned_kib(daemon), random.Random(1)
        with blk(daemon, "Nvme0n1", pin_memory=False) as disk, load(disk) as verified:
            region = disk.front_end.memory.regions[0]
            spare = Layout(data_address=region.end - MIB)
            for _ in range(8):
                data = rng.randbytes(MDTS_BYTES)
                disk.write(CHECKED_BYTES, data, layout=spare)
                assert disk.read(CHECKED_BYTES, len(data)) == data
                verified.wait_for_progress(10)
                region.view.obj.madvise(mmap.MADV_REMOVE, region.size - MIB, MIB)
                assert not any(disk.front_end.memory.read(spare.data_address, len(data)))
                assert disk.read(CHECKED_BYTES, len(data), layout=spare) == data
            assert pinned_kib(daemon) == idle_kib


def memory_by_node():
    with running(kind=OnHugePages) as daemon:
        assert not dma_pages(daemon)
        put_on_node(SMALL, 1)
        attach(daemon, "Nvme1", SMALL)
        assert set(dma_pages(daemon)) == {(1, 2048)}
        attach(daemon, "Nvme0", MAIN)
        assert set(dma_pages(daemon)) == {(0, 2048), (1, 2048)}
        daemon.rpc("bdev_nvme_detach_controller", name="Nvme1")
        assert set(dma_pages(daemon)) == {(0, 2048)}


def free_huge_pages():
    return int(Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").read_text())


def take_overs():
    """Yields before and after the time in which no controller may be reset."""
    gc.collect()  # earlier guests' pages
    free = free_huge_pages()
    with running(kind=OnHugePages) as daemon:
        attach(daemon, "Nvme0", MAIN)
        attach(daemon, "Nvme1", SMALL)
        guest_memory = memory(huge_pages=True)
        with (
            blk(daemon, "Nvme0n1", pin_memory=False, memory=guest_memory) as pinned,
            blk(daemon, "Nvme1n1", pin_memory=False) as copied,
        ):
            wait_for_pinning(daemon, "Nvme0", pinned)
            before = daemon.rpc("bdev_get_bdevs"), dma_pages(daemon)
            yield "begin"
            with load(pinned, depth=4) as one, load(copied, depth=4) as other:
                for step in (
                    daemon.take_over,
                    lambda: fail_at(daemon, "requests"),
                    daemon.take_over,
                ):
                    step()
                    one.wait_for_progress(10)
                    other.wait_for_progress(10)
            yield "end"
            assert (daemon.rpc("bdev_get_bdevs"), dma_pages(daemon)) == before
            wait_for_pinning(daemon, "Nvme0", pinned)
            interrupts = count_interrupts(MAIN)
            wait_until(lambda: pinned.read(0, KIB) and count_interrupts(MAIN) > interrupts, "one")
            daemon.rpc("bdev_nvme_reset_controller", name="Nvme0")
            assert pinned.read(0, 8 * KIB) == one.model[: 8 * KIB]

        def is_freed():
            # Each time, since the daemon touches the rings once more as it lets go of them.
            for region in guest_memory.regions:
                region.view.obj.madvise(mmap.MADV_REMOVE)
            return free_huge_pages() + sum(dma_pages(daemon).values()) >= free

        # Nothing stays pinned that any of the daemons has pinned, though a drive is still attached.
        wait_until(is_freed, "the guest's pages to be freed")
        daemon.stop()


def resets():
    with running() as daemon, ExitStack() as stack:
        attach(daemon, "Nvme0", MAIN)
        attach(daemon, "Nvme1", SMALL)
        assert controller(daemon, "Nvme0")["num_io_queues"] == 2
        assert controller(daemon, "Nvme1")["num_io_queues"] == 1
        disks = [stack.enter_context(blk(daemon, bdev)) for bdev in ("Nvme0n1", "Nvme1n1")]
        yield "slow down"
        loads = [stack.enter_context(load(disk)) for disk in disks]
        for _ in range(4):
            for name, each in zip(("Nvme0", "Nvme1"), loads, strict=True):
                each.wait_for_progress(20)
                daemon.rpc("bdev_nvme_reset_controller", name=name)
        yield "speed up"
        assert count_interrupts(MAIN) and count_interrupts(SMALL)
        assert counters(daemon, "Nvme0")["resets"] == 4


def stall():
    with running() as daemon:
        daemon.rpc("bdev_nvme_set_options", timeout_us=500_000, timeout_admin_us=200_000_000)
        attach(daemon, "Nvme1", SMALL)
        with blk(daemon, "Nvme1n1") as disk:
            yield "stall"
            data = random.randbytes(16 * KIB)
            requests = [disk.submit_write(i * len(data), data) for i in range(2)]
            wait_until(lambda: counters(daemon, "Nvme1")["resets"], "a reset")
            yield "recover"
            assert counters(daemon, "Nvme1")["aborts"]
            if controller(daemon, "Nvme1")["state"] == "failed":
                # The host was slow to end the stall.
                daemon.rpc("bdev_nvme_reset_controller", name="Nvme1")
                requests = [disk.submit_write(i * len(data), data) for i in range(2)]
            for request in requests:
                disk.result(request)
            assert disk.read(0, 2 * len(data)) == 2 * data


def methods():
    with running() as daemon:
        assert attach(daemon, "Nvme0", "00:05.0") == ["Nvme0n1", "Nvme0n2"]
        assert "namespace 3 has 8 bytes of metadata" in daemon.log
        attach(daemon, "Nvme1", SMALL, num_io_queues=1, bounce_only=True)
        assert "named Nvme0 already" in refusal(attach, daemon, "Nvme0", SMALL)
        assert "attached already" in refusal(attach, daemon, "Other", MAIN)
        with running() as second:
            assert "in use by another process" in refusal(attach, second, "Nvme0", MAIN)
        yield "attached"

        health = daemon.rpc("bdev_nvme_get_controller_health_info", name="Nvme0")
        assert (health["serial_number"], health["temperature_celsius"]) == ("main", 50)
        yield "warn"
        wait_until(lambda: "reliability is degraded" in daemon.log, "the drive's warning")

        bdevs = daemon.rpc("bdev_get_bdevs")
        assert bdevs[0]["driver_specific"]["nvme"][0]["pci_address"] == MAIN
        assert bdevs[0]["uuid"] == "11111111-2222-3333-4444-555555555555"
        assert bdevs[0]["numa_id"] == controller(daemon, "Nvme0")["numa_id"] == 0
        calls = daemon.rpc("framework_get_config", name="bdev")
        saved = daemon.dir / "saved.json"
        saved.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
        daemon.restart("-c", saved)
        assert daemon.rpc("bdev_get_bdevs") == bdevs
        assert daemon.rpc("framework_get_config", name="bdev") == calls

        detach = "bdev_nvme_detach_controller"
        assert "not where" in refusal(daemon.rpc, detach, name="Nvme0", traddr=SMALL)
        daemon.rpc(detach, name="Nvme0", trtype="PCIE", traddr=MAIN)
        daemon.rpc(detach, name="Nvme1")
        assert bdev_names(daemon) == daemon.rpc("bdev_nvme_get_controllers") == []
        assert pinned_kib(daemon) == 0

        daemon.rpc("bdev_null_create", name="Nvme0n2", num_blocks=8, block_size=512)
        assert "Nvme0n2" in refusal(attach, daemon, "Nvme0", MAIN)
        assert bdev_names(daemon) == ["Nvme0n2"]
        assert "bound to nvme, not to vfio-pci" in refusal(attach, daemon, "Busy", MOUNTED)


class Unprivileged(Daemon):
    @property
    def command(self):
        os.chmod(self.dir, 0o777)
        return ["setpriv", "--reuid=nobody", "--clear-groups", "--regid=65534", *super().command]


def as_another_user():
    """Yields each refusal, so that the host can remove its cause."""

    def limit(kib):
        resource.prlimit(daemon.pid, resource.RLIMIT_MEMLOCK, (kib * KIB, kib * KIB))

    with closing(Unprivileged()) as daemon:
        daemon.start()
        yield refusal(attach, daemon, "Nvme0", MAIN)
        limit(512)
        yield refusal(attach, daemon, "Nvme0", MAIN)

        # Enough for the queues and the bounce buffers, but not for the guest.
        limit(20 * KIB)
        attach(daemon, "Nvme0", MAIN)
        with blk(daemon, "Nvme0n1") as disk, load(disk) as verified:
            wait_until(lambda: "will be copied" in daemon.log, "the warning")
            verified.wait_for_progress(30)
        yield daemon.log


def removal():
    with running() as daemon:
        attach(daemon, "Nvme0", MAIN)
        attach(daemon, "Nvme1", SMALL)
        with blk(daemon, "Nvme0n1") as staying, blk(daemon, "Nvme1n1") as going:
            with load(staying) as survivor:
                doomed = load(going)
                doomed.start()
                doomed.wait_for_progress(20)
                yield "pull"
                refusal(doomed.wait_for_progress, 1 << 60)
                wait_until(lambda: not Path(f"/sys/bus/pci/devices/{SMALL}").exists(), "removal")
                assert bdev_names(daemon) == ["Nvme0n1", "Nvme0n2"]
                assert [each["name"] for each in daemon.rpc("bdev_nvme_get_controllers")] == [
                    "Nvme0"
                ]
                survivor.wait_for_progress(50)
            refusal(going.read, 0, 4 * KIB)

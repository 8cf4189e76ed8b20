"""Volume and NVMe I/O that crosses between reactors. The tsan stage runs these too.

Each reactor has a guest of its own, with its own part of the disk. ThreadSanitizer cannot see the
order that a guest gives to two reactors' use of one buffer, and would call that a race.
"""

from contextlib import ExitStack, contextmanager

import pytest

from harness.blk import attach_blk
from harness.host import CORES, mask
from harness.load import Load
from harness.lvol import attached, clone, create_store, create_volume, snapshot
from harness.memory import KIB, MIB
from harness.nvme_host import MODES, controllers, serve_nvme
from harness.serving import create_bdev, serve_blk
from harness.survival import TWO_REACTORS

pytestmark = pytest.mark.slow

PART_BYTES = 512 * KIB


@contextmanager
def guests(daemon, bdev):
    """Yields a function that waits for each reactor's guest to make progress."""
    with ExitStack() as stack:
        loads = []
        for number, core in enumerate(CORES):
            socket = serve_blk(daemon, bdev, f"guest{number}", cpumask=mask([core]))
            disk = stack.enter_context(attach_blk(socket))
            load = Load(disk, seed=number, offset=number * PART_BYTES, size=PART_BYTES, depth=8)
            loads.append(stack.enter_context(load))
        yield lambda: [load.wait_for_progress(30) for load in loads]


def look(daemon, *methods):
    for method in ("bdev_get_bdevs", "bdev_get_iostat", *methods):
        daemon.rpc(method)


@pytest.mark.parametrize("thin", [True, False], ids=["thin", "thick"])
def test_a_volume_is_written_from_both_while_its_store_changes(start_daemon, thin):
    daemon = start_daemon(*TWO_REACTORS)
    create_store(daemon, cluster_sz=64 * KIB)
    create_volume(daemon, "v", 2, thin)
    with guests(daemon, "lvs/v") as progress:
        for number in range(3):
            snapshot(daemon, "v", f"s{number}")
            clone(daemon, f"s{number}", "c")
            create_volume(daemon, "other", 1, thin=False)
            look(daemon, "bdev_lvol_get_lvstores", "bdev_lvol_get_lvols")
            with attached(daemon, "c") as disk:
                disk.write(4 * KIB, b"c" * 4 * KIB)
                disk.discard(0, MIB)
                disk.flush()
            progress()
            daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=3 + number)
            for name in ["c", "other"] + [f"s{number - 1}"] * bool(number):
                daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
                look(daemon, "bdev_lvol_get_lvstores")
            progress()
        daemon.rpc("bdev_lvol_inflate", name="lvs/v")
        progress()


@pytest.mark.parametrize(("mode", "queue_count"), [*((mode, 2) for mode in MODES), ("mapped", 1)])
def test_our_nvme_driver_and_target_each_use_both(start_daemon, mode, queue_count):
    """With one queue, the requests of the driver's second reactor hop to its first."""
    target, daemon = start_daemon(*TWO_REACTORS), start_daemon(*TWO_REACTORS)
    path = serve_nvme(target, create_bdev(target), mode=mode)
    for queue, core in enumerate(CORES, 1):
        target.rpc("queue_pin", ctrlr=str(path), queue=queue, lcore=core)
    where = {"trtype": "VFIOUSER", "traddr": str(path.parent), "num_io_queues": queue_count}
    [bdev] = daemon.rpc("bdev_nvme_attach_controller", name="N", **where)
    with guests(daemon, bdev) as progress:
        for _ in range(2):
            progress()
            look(daemon, "bdev_nvme_get_controllers")
            look(target, "nvmf_get_subsystems", "framework_get_reactors")
            used = {queue["lcore"] for queue in controllers(target)[0]["queues"]}
            assert used == set(CORES[:queue_count])
            daemon.rpc("bdev_nvme_reset_controller", name="N")
        progress()

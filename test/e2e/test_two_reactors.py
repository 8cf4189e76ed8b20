"""Volume and NVMe I/O, and moves, that cross between reactors. The tsan stage runs these too.

Each reactor has a guest of its own, with its own part of the disk. ThreadSanitizer cannot see the
order that a guest gives to two reactors' use of one buffer, and would call that a race.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from harness.blk import attach_blk
from harness.crypto import encrypt, format_luks, open_luks
from harness.host import CORES, mask
from harness.load import Load
from harness.lvol import attached, clone, create_store, create_volume, snapshot
from harness.memory import KIB, MIB
from harness.move import begin, create_faulty, create_file, make_ready, move, outcome
from harness.nbd import ALLOCATION, Client, Command, export
from harness.nvme_host import MODES, controllers, serve_nvme
from harness.raid import ARRAY, await_health, create_array, inject, open_leg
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


def test_a_disk_is_written_from_both_while_it_moves(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    create_store(daemon, cluster_sz=64 * KIB)
    create_volume(daemon, "v", 6)
    file, faulty = create_file(daemon, "file", fill=b"f"), create_faulty(daemon, "faulty")
    with guests(daemon, file) as progress:
        job = make_ready(daemon, file, "lvs/v")
        progress()
        daemon.rpc("bdev_job_complete", id=job)
        hang = {"io_type": "write", "error_type": "pending", "num": 1000}
        daemon.rpc("bdev_error_inject_error", name=faulty, **hang)
        job = begin(daemon, "lvs/v", faulty, stall_timeout_ms=100)
        assert outcome(daemon, job)["state"] == "failed"
        progress()
        daemon.rpc("bdev_error_resume_pending", name=faulty)
        move(daemon, "lvs/v", file)
        look(daemon)
        progress()


def test_a_disk_is_written_from_both_while_it_is_encrypted(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    create_store(daemon, cluster_sz=64 * KIB)
    format_luks(daemon, create_volume(daemon, "v", 6), version=1)
    plain, first = create_file(daemon, "plain"), encrypt(daemon, create_file(daemon, "first"))
    with guests(daemon, plain) as progress:
        for source, destination in ((plain, first), (first, open_luks(daemon, "lvs/v"))):
            move(daemon, source, destination)
            progress()
        daemon.rpc("bdev_crypto_delete", name=first)
        daemon.rpc("accel_crypto_key_destroy", key_name=first)
        snapshot(daemon, "v", "s")
        daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=8)
        look(daemon)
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


def write_and_check(client, number, rounds=100):
    """Its 100 bytes share a block with its neighbours', and the rest is its own."""
    chance, own = random.Random(number), (1 + number) * PART_BYTES
    for _ in range(rounds):
        writes = {100 * number: chance.randbytes(100), own: chance.randbytes(64 * KIB)}
        client.call(Command.TRIM, own, PART_BYTES)
        for offset, data in writes.items():
            client.submit(Command.WRITE, offset, len(data), data)
        client.submit(Command.BLOCK_STATUS, 0, MIB)
        client.submit(Command.FLUSH)
        assert len({client.reply()[0] for _ in range(4)}) == 4
        assert {offset: client.read(offset, len(data)) for offset, data in writes.items()} == writes


def test_nbd_connections_share_a_block_and_move_while_the_store_changes(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    create_store(daemon, cluster_sz=64 * KIB)
    export(daemon, create_volume(daemon, "v", 2), writable=True)
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(daemon).go("e", ALLOCATION)) for _ in range(3)]
        pool = stack.enter_context(ThreadPoolExecutor())
        for client in clients:
            client.flush()
        writers = [pool.submit(write_and_check, client, n) for n, client in enumerate(clients)]
        turn = 0
        while turn < 2 or not all(writer.done() for writer in writers):
            for queue in range(len(clients)):
                core = CORES[(queue + turn) % len(CORES)]
                daemon.rpc("queue_move", ctrlr="nbd:e", queue=queue, lcore=core)
            snapshot(daemon, "v", "s")
            look(daemon, "nbd_get_exports", "queue_get_stats")
            daemon.rpc("bdev_lvol_delete", name="lvs/s")
            turn += 1
        for writer in writers:
            writer.result()
        for client in clients:
            client.submit(Command.READ, 0, 2 * MIB)
        daemon.rpc("nbd_delete_export", name="e")


@pytest.mark.parametrize("superblock", [False, True])
def test_a_mirror_is_written_from_both_while_its_legs_change(start_daemon, superblock):
    daemon = start_daemon(*TWO_REACTORS)
    legs = [open_leg(daemon, name, faulty=True) for name in "ab"]
    create_array(daemon, legs, superblock=superblock)
    await_health(daemon, "ok")
    with guests(daemon, ARRAY) as progress:
        for leg in legs:
            inject(daemon, leg, "read", 3)
            progress()
            inject(daemon, leg, "write", 1)
            await_health(daemon, "degraded")
            inject(daemon, leg, "clear")
            look(daemon)
            daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev=leg)
            await_health(daemon, "ok")
            daemon.rpc("bdev_raid_remove_base_bdev", name=leg)
            progress()
            daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev=leg)
            await_health(daemon, "ok")

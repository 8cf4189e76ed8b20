"""What a volume's requests cost its base, and what they do not wait for."""

import random

import pytest

from harness.lvol import (
    attached,
    create_faulty_store,
    create_store,
    create_volume,
    open_base,
    snapshot,
    store_info,
    used_clusters,
    wait_for_clearing,
    write,
)
from harness.memory import KIB, MIB
from harness.serving import iostat
from harness.wait import wait_until

GRANULE = 16 * KIB
DATA = b"d" * 4 * KIB
TRIES = 9


def trips(daemon, action):
    """The writes and flushes of the base during an action."""

    def count():
        stats = iostat(daemon)
        return stats["num_write_ops"] + stats["num_flush_ops"]

    before = count()
    action()
    return count() - before


def usual(counts):
    """The store commits by itself once a second, which adds to one count or takes from it."""
    return sorted(counts)[len(counts) // 2]


def hold(daemon, base, io_type):
    params = {"io_type": io_type, "error_type": "pending", "num": 1}
    daemon.rpc("bdev_error_inject_error", name=base, **params)


def test_a_read_takes_one_request_for_each_run(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 2)
    data = bytearray(random.randbytes(2 * MIB))
    write(daemon, "v", 0, bytes(data))
    snapshot(daemon, "v", "s")
    with attached(daemon, "v") as disk:
        disk.write(512 * KIB, DATA)
        data[512 * KIB : 516 * KIB] = DATA
        for offset, reads in ((0, 3), (256 * KIB + 512, 4), (MIB, 1)):
            before = iostat(daemon)["num_read_ops"]
            assert disk.read(offset, MIB) == data[offset : offset + MIB]
            assert iostat(daemon)["num_read_ops"] - before == reads


@pytest.mark.parametrize(("over", "expected"), [("zeros", 3), ("snapshot", 4), ("restart", 3)])
def test_a_first_write_and_its_flush(daemon, over, expected):
    create_store(daemon)
    create_volume(daemon, "v", 1)
    write(daemon, "v", 0, b"x" * (MIB if over == "snapshot" else 512))
    if over == "snapshot":
        snapshot(daemon, "v", "s")
    if over == "restart":
        daemon.restart()
        open_base(daemon)
    with attached(daemon, "v") as disk:

        def commit(granule):
            return trips(daemon, lambda: (disk.write(granule * GRANULE, DATA), disk.flush()))

        assert usual([commit(1 + granule) for granule in range(TRIES)]) == expected


def test_an_overwrites_flush_leaves_a_neighbours_records_alone(daemon):
    create_store(daemon)
    for name in ("v", "neighbour"):
        create_volume(daemon, name, 1)
        write(daemon, name, 0, b"x" * MIB)
    snapshot(daemon, "neighbour", "s")
    with attached(daemon, "v") as disk, attached(daemon, "neighbour") as neighbour:
        counts = []
        for granule in range(TRIES):
            neighbour.write(granule * GRANULE, DATA)
            disk.write(0, DATA)
            counts.append(trips(daemon, disk.flush))
        assert usual(counts) == 1


def test_nobody_waits_for_the_bases_unmaps(daemon):
    base = create_faulty_store(daemon)
    for name in ("a", "b", "v"):
        create_volume(daemon, name, 4)
        write(daemon, name, 0, b"x" * 2 * MIB)
    hold(daemon, base, "unmap")
    with attached(daemon, "v") as disk:
        daemon.rpc("bdev_lvol_delete", name="lvs/a")
        assert used_clusters(daemon) == 4
        disk.write(2 * MIB, DATA)
        disk.flush()
        snapshot(daemon, "v", "s")
        disk.write(0, DATA)
        daemon.rpc("bdev_lvol_delete", name="lvs/s")  # which merges two clusters
        daemon.rpc("bdev_lvol_delete", name="lvs/b")
        assert (used_clusters(daemon), store_info(daemon)["clusters_to_clear"]) == (3, 5)
    daemon.rpc("bdev_error_resume_pending", name=base)
    wait_for_clearing(daemon)


@pytest.mark.slow
def test_a_release_waits_for_old_requests_and_holds_up_no_new_one(daemon):
    base = create_faulty_store(daemon)
    for name in ("v", "neighbour"):
        create_volume(daemon, name, 4)
        write(daemon, name, 0, b"x" * MIB)
    snapshot(daemon, "neighbour", "s")
    with attached(daemon, "v") as disk, attached(daemon, "neighbour") as neighbour:
        hold(daemon, base, "read")
        slow = disk.submit_read(0, 512)
        disk.discard(0, MIB)
        flushes = iostat(daemon)["num_flush_ops"]
        wait_until(lambda: iostat(daemon)["num_flush_ops"] >= flushes + 2, "the store's commit")
        for cluster in range(1, 4):
            assert neighbour.read(0, 512) == b"x" * 512
            neighbour.write(cluster * MIB, DATA)
        assert used_clusters(daemon) == 5
        daemon.rpc("bdev_error_resume_pending", name=base)
        assert disk.result(slow) == b"x" * 512
    wait_until(lambda: used_clusters(daemon) == 4, "the release")

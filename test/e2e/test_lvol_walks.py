"""Methods that walk large maps: they let other calls in, and pass over unwritten space."""

import random
from pathlib import Path

import pytest

from harness.lvol import attached, clone, create_volume, open_base, snapshot, volumes, write
from harness.memory import KIB, MIB
from harness.serving import BDEV, create_bdev

CLUSTER = 4 * KIB


def create_store(daemon, cluster_bytes=CLUSTER):
    open_base(daemon, "malloc", 128 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", cluster_sz=cluster_bytes)


def overtaken(daemon, first, second):
    """The reply to `first`, which reaches the daemon just before `second`."""
    reply, other = daemon.rpcs_at_once(first, second)
    assert "result" in other
    return reply


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bdev_get_bdevs", "bdev_lvol_get_lvols"])
def test_a_deletion_overtakes_a_long_listing(daemon, method):
    create_store(daemon)
    create_volume(daemon, "v", 96)
    write(daemon, "v", 0, b"x" * 96 * MIB)
    for number in range(100):
        snapshot(daemon, "v", f"s{number}")
    last = create_volume(daemon, "last", 1)
    listed = overtaken(daemon, (method, {}), ("bdev_lvol_delete", {"name": last}))["result"]
    assert len(listed) >= 101
    assert last not in [each["uuid"] for each in listed]


@pytest.mark.slow
def test_a_deletion_ends_a_long_search_for_changes(daemon):
    create_store(daemon, 32 * KIB)
    create_volume(daemon, "v", 8 * 1024)
    with attached(daemon, "v") as disk:  # once in each leaf
        for offset in range(0, 6 * 1024 * MIB, 2 * MIB):
            disk.write(offset, b"x" * 512)
    snapshot(daemon, "v", "s")
    search = ("bdev_lvol_get_changed_ranges", {"name": "lvs/s", "max_ranges": 65536})
    reply = overtaken(daemon, search, ("bdev_lvol_delete", {"name": "lvs/s"}))
    assert "result" not in reply
    assert "No such device" in reply["error"]["message"]


def cpu_ns_of(daemon, work):
    """On the control thread."""
    schedstat = Path(f"/proc/{daemon.pid}/schedstat")
    before = int(schedstat.read_text().split()[0])
    work()
    daemon.rpc("rpc_get_methods")
    return int(schedstat.read_text().split()[0]) - before


@pytest.mark.slow
def test_unwritten_space_costs_a_search_no_more_than_it_costs_a_snapshot(daemon):
    """A snapshot looks at one slot for every 64 clusters."""
    create_store(daemon)
    size = CLUSTER << 27
    create_volume(daemon, "v", size // MIB)
    write(daemon, "v", size - CLUSTER, b"x" * CLUSTER)

    def search():
        reply = daemon.rpc("bdev_lvol_get_changed_ranges", name="lvs/s")
        assert reply["ranges"] == [{"offset": size - CLUSTER, "length": CLUSTER}]

    snapshot_ns = cpu_ns_of(daemon, lambda: snapshot(daemon, "v", "s"))
    assert cpu_ns_of(daemon, search) < 12 * snapshot_ns


def test_changes_and_usage_follow_a_model(daemon):
    """Sparse writes to relatives whose image, and whose ends, lie in the middle of a leaf."""
    rng, image_clusters, sizes = random.Random(1), 300, (2, 3, 3, 5)
    create_store(daemon)
    create_bdev(daemon, name="image", size=image_clusters * CLUSTER)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="v")
    maps = {None: {}}
    current = dict.fromkeys(range(image_clusters), "image")
    for number, size_mib in enumerate(sizes):
        daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=size_mib)
        with attached(daemon, "v") as disk:
            for cluster in rng.sample(range(size_mib * MIB // CLUSTER), 5):
                disk.write(cluster * CLUSTER, b"x" * CLUSTER)
                current[cluster] = number
        maps[snapshot(daemon, "v", f"s{number}")] = dict(current)
    clone(daemon, "s0", "c")

    for number, (name, new) in enumerate(list(maps.items())[1:]):
        for since, old in maps.items():
            params = {"since": since} if since else {}
            ranges = daemon.rpc("bdev_lvol_get_changed_ranges", name=name, **params)["ranges"]
            listed = [
                at // CLUSTER
                for each in ranges
                for at in range(each["offset"], each["offset"] + each["length"], CLUSTER)
            ]
            clusters = range(sizes[number] * MIB // CLUSTER)
            assert listed == [at for at in clusters if old.get(at) != new.get(at)]
        usage = volumes(daemon)[f"s{number}"]
        assert usage["num_allocated_clusters"] == 5
        stored = sum(source != "image" for source in new.values())
        assert usage["num_own_clusters"] + usage["num_shared_clusters"] == stored

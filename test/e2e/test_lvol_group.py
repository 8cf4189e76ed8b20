"""Snapshots of several volumes at one instant. test/tools/lvsim cuts the power under them."""

import errno
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.daemon import RpcError
from harness.jobs import in_background, running
from harness.lvol import (
    attached,
    contents,
    create_store,
    create_volume,
    open_base,
    snapshot,
    volumes,
    write,
)
from harness.memory import MIB
from harness.rpc_clients import OURS, run_client
from harness.serving import create_bdev
from harness.wait import wait_until

INVALID_PARAMS = -32602


def wishes(pairs):
    return [{"lvol_name": volume, "snapshot_name": name} for volume, name in pairs]


def snapshot_group(daemon, names, suffix):
    pairs = [(f"lvs/{name}", name + suffix) for name in names]
    return daemon.rpc("bdev_lvol_snapshot_group", snapshots=wishes(pairs))


@pytest.mark.slow
def test_no_snapshot_has_a_write_without_those_that_it_followed(daemon):
    """Each number goes to a, then b, then c. The idle volumes would give it time to get ahead."""
    latencies = {"avg_read_latency": 0, "p99_read_latency": 0}
    latencies |= {"avg_write_latency": 500, "p99_write_latency": 500}
    daemon.rpc("bdev_delay_create", base_bdev_name=open_base(daemon), name="slow", **latencies)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="slow", lvs_name="lvs", cluster_sz=65536)
    rounds, stop, written = 3, threading.Event(), []

    def count_up(disks):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            for disk in disks:
                disk.write(0, number.to_bytes(512, "little"))
            written.append(number)

    names = ["a", *(f"idle{number}-" for number in range(16)), "b", "c"]
    for name in names:
        create_volume(daemon, name, 1)
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        guest = pool.submit(count_up, [stack.enter_context(attached(daemon, n)) for n in "abc"])
        try:
            for round_ in range(rounds):
                written.clear()
                wait_until(lambda: written, "a round of writes")
                snapshot_group(daemon, names, str(round_))
        finally:
            stop.set()
        guest.result()
    for round_ in range(rounds):
        a, b, c = (int.from_bytes(contents(daemon, f"{n}{round_}", 512), "little") for n in "abc")
        assert a >= b >= c >= a - 1
        assert c


@pytest.mark.slow
def test_the_largest_group_survives_a_kill(daemon):
    create_store(daemon)
    names = [f"{number:062}" for number in range(41)]
    for name in names:
        create_volume(daemon, name, 1, thin=name != names[0])
    write(daemon, names[39], 0, b"a" * 512)
    with pytest.raises(RpcError, match="1 to 40"):
        snapshot_group(daemon, names, "s")
    uuids = snapshot_group(daemon, names[:40], "s")
    write(daemon, names[39], 0, b"b" * 512)
    daemon.kill()
    daemon.start()
    open_base(daemon)
    listed = volumes(daemon)
    assert [listed[name + "s"]["uuid"] for name in names[:40]] == uuids
    assert all(
        listed[name]["is_clone"] and listed[name]["is_thin_provisioned"] for name in names[:40]
    )
    assert contents(daemon, names[39] + "s", 512) == b"a" * 512


def test_one_bad_wish_takes_no_snapshot(daemon):
    create_store(daemon)
    other = create_bdev(daemon, name="other", size=32 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=other, lvs_name="other")
    daemon.rpc("bdev_lvol_create", lvs_name="other", lvol_name="far", size_in_mib=1)
    for name in "ab":
        create_volume(daemon, name, 1)
    snapshot(daemon, "b", "taken")
    before = volumes(daemon)
    for second, code, words in [
        (wishes([("lvs/none", "t")]), -errno.ENODEV, "no volume 'lvs/none'"),
        (wishes([("lvs/b", "taken")]), -errno.EEXIST, "lvs/taken"),
        (wishes([("lvs/b", "s")]), -errno.EINVAL, "two of the snapshots are named s"),
        (wishes([("lvs/b", "")]), -errno.EINVAL, "1 to 63 bytes"),
        (wishes([(before["a"]["uuid"], "t")]), -errno.EINVAL, "lvs/a is named twice"),
        (wishes([("lvs/taken", "t")]), -errno.EINVAL, "is a snapshot already"),
        (wishes([("other/far", "t")]), -errno.EINVAL, "different stores"),
        ([{"lvol_name": "lvs/b"}], INVALID_PARAMS, "snapshot_name"),
        (["lvs/b"], INVALID_PARAMS, "an object"),
    ]:
        with pytest.raises(RpcError, match=words) as refusal:
            daemon.rpc("bdev_lvol_snapshot_group", snapshots=wishes([("lvs/a", "s")]) + second)
        assert refusal.value.code == code
    for bad in ([], "lvs/a"):
        with pytest.raises(RpcError, match="must be a list"):
            daemon.rpc("bdev_lvol_snapshot_group", snapshots=bad)
    assert volumes(daemon) == before


def test_a_group_waits_for_a_job_on_any_of_its_volumes(daemon):
    create_store(daemon)
    for name in "ab":
        create_volume(daemon, name, 16)
    write(daemon, "b", 0, b"b" * 12 * MIB)
    snapshot(daemon, "b", "old")
    daemon.rpc("bdev_lvol_resize", name="lvs/b", size_in_mib=12)
    group = wishes([("lvs/a", "a1"), ("lvs/b", "b1")])
    with running(daemon, "bdev_lvol_inflate", name="lvs/b", mbytes_per_sec=1) as job:
        job.await_progress()
        with in_background(daemon, "bdev_lvol_snapshot_group", snapshots=group) as later:
            snapshot(daemon, "a", "a0")
            assert not later.done()
            job.finish()
            assert len(later.result()) == 2


def test_the_clients_words(daemon):
    create_store(daemon)
    for name in "ab":
        create_volume(daemon, name, 1)
    run = run_client(OURS, daemon.rpc_socket, "bdev_lvol_snapshot_group", "lvs/a=a1", "lvs/b=b=1")
    assert run.stdout.split() == [volumes(daemon)[name]["uuid"] for name in ("a1", "b=1")]
    run = run_client(OURS, daemon.rpc_socket, "bdev_lvol_snapshot_group", "lvs/a", status=2)
    assert "must be VOLUME=SNAPSHOT" in run.stderr

"""Latency histograms."""

import base64
import struct

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import CORES, mask, restart_from_saved
from harness.serving import BDEV, create_bdev, serve_blk

READ_US, WRITE_US = 2000, 20000


def buckets(daemon, name):
    """(where it ends in microseconds, count) for each bucket, as doc/qos.md describes them."""
    reply = daemon.rpc("bdev_get_histogram", name=name)
    raw = base64.b64decode(reply["histogram"], validate=True)
    per_range = 1 << reply["granularity"]
    assert len(raw) == 8 * per_range * (reply["max_range"] - reply["min_range"] + 1)
    end_ticks, found = 0, []
    for index, (count,) in enumerate(struct.iter_unpack("<Q", raw)):
        end_ticks += 1 << reply["min_range"] + max(index // per_range - 1, 0)
        found.append((end_ticks * 1e6 / reply["tsc_rate"], count))
    return found


def latencies_us(daemon, name):
    return [end for end, count in buckets(daemon, name) for _ in range(count)]


def create_slow(daemon):
    delays = {
        f"{rank}_{op}_latency": us
        for rank in ("avg", "p99")
        for op, us in (("read", READ_US), ("write", WRITE_US))
    }
    return daemon.rpc("bdev_delay_create", base_bdev_name=create_bdev(daemon), name="S", **delays)


def test_buckets_agree_with_the_counters_of_every_reactor(start_daemon):
    daemon = start_daemon("-m", mask(CORES))
    slow = create_slow(daemon)
    daemon.rpc("bdev_enable_histogram", name=slow, enable=True)
    for core in CORES:
        with attach_blk(serve_blk(daemon, slow, f"c{core}", cpumask=mask([core]))) as disk:
            disk.write(0, disk.read(0, 512))
    found = latencies_us(daemon, slow)
    assert len(found) == 2 * len(CORES)
    assert found[0] >= READ_US
    assert found[-len(CORES)] >= WRITE_US

    stats = daemon.rpc("bdev_get_iostat", name=slow)
    total_ticks = sum(stats["bdevs"][0][f"{op}_latency_ticks"] for op in ("read", "write"))
    assert sum(found) == pytest.approx(total_ticks * 1e6 / stats["tick_rate"], rel=0.5)

    borders = [0, READ_US // 2, WRITE_US // 2, 10**9]
    counts = daemon.rpc("bdev_get_histogram_borders", name=slow, borders=borders)["borders_count"]
    assert counts == [sum(us <= border for us in found) for border in borders] + [len(found)]


@pytest.mark.parametrize("granularity", [0, 1, 2, 12])
def test_options_choose_what_is_counted(daemon, granularity):
    with attach_blk(serve_blk(daemon, create_slow(daemon))) as disk:
        options = {"name": BDEV, "opc": "write", "granularity": granularity, "max_nsec": 10**6}
        daemon.rpc("bdev_enable_histogram", enable=True, **options)
        disk.write(0, disk.read(0, 512))
        daemon.rpc("bdev_enable_histogram", enable=True, **options)
        *quicker, (_, too_slow) = buckets(daemon, BDEV)
        assert too_slow == 1
        assert not any(count for _, count in quicker)

        daemon.rpc("bdev_enable_histogram", name=BDEV, enable=False)
        disk.write(0, bytes(512))
        with pytest.raises(RpcError, match="has no histogram"):
            daemon.rpc("bdev_get_histogram", name=BDEV)
        daemon.rpc("bdev_enable_histogram", enable=True, **options)
        assert latencies_us(daemon, BDEV) == []


@pytest.mark.parametrize(
    ("method", "params", "text"),
    [
        ("bdev_enable_histogram", {"enable": True, "opc": "copy"}, "opc is copy"),
        ("bdev_enable_histogram", {"enable": True, "min_nsec": 9, "max_nsec": 9}, "less than"),
        ("bdev_enable_histogram", {"enable": True, "granularity": 64}, "granularity"),
        ("bdev_get_histogram_borders", {"borders": [2, 1]}, "ascending"),
        ("bdev_get_histogram_borders", {"borders": ["1"]}, "microseconds"),
        ("bdev_get_histogram_borders", {"borders": 1}, "array"),
    ],
)
def test_bad_parameters_are_named(daemon, method, params, text):
    daemon.rpc("bdev_enable_histogram", name=create_bdev(daemon), enable=True)
    with pytest.raises(RpcError, match=text):
        daemon.rpc(method, name=BDEV, **params)


def test_options_are_saved_and_loaded(daemon):
    params = {"name": create_bdev(daemon), "enable": True, "opc": "read", "granularity": 3}
    daemon.rpc("bdev_enable_histogram", **params)
    restart_from_saved(daemon)
    saved = daemon.rpc("framework_get_config", name="bdev")
    assert {"method": "bdev_enable_histogram", "params": params} in saved

"""Rate limits, counters and the daemon's own settings pass to a successor."""

import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from harness.blk import attach_blk
from harness.load import Load
from harness.memory import KIB
from harness.serving import BDEV, create_bdev, iostat, serve_blk, serve_new
from harness.take_over import put_through_take_overs, take_over_through_relay
from harness.wait import TIMEOUT_S, wait_until


def limit(daemon, how, **limits):
    if how == "group":
        daemon.rpc("bdev_set_qos_group", name="g", **limits)
        limits = {"group": "g"}
    daemon.rpc("bdev_set_qos_limit", name=BDEV, **limits)


def wait_for_arrival(daemon, count):
    fields = ("num_in_flight", "num_read_ops")
    wait_until(lambda: sum(map(iostat(daemon).get, fields)) == count, "the requests")


@pytest.mark.parametrize("how", ["own", "group"])
def test_a_take_over_refills_no_allowance(daemon, how):
    """The debt is for 40 s, so the guest gets only what the drains lend it."""
    with attach_blk(serve_new(daemon, "null")) as disk:
        limit(daemon, how, rw_ios_per_sec=1)
        before = daemon.rpc("framework_get_config", name="bdev")
        borrowed = [disk.submit_read(0, 512) for _ in range(40)]
        wait_for_arrival(daemon, 40)
        started = time.monotonic()
        daemon.take_over()
        for request in borrowed:
            disk.result(request)

        for _ in range(40):
            disk.submit_read(0, 512)
        wait_for_arrival(daemon, 80)
        assert iostat(daemon)["num_read_ops"] == 40 or time.monotonic() - started > 30

        # It has now borrowed twice, so nothing more is taken from its ring until it has paid.
        daemon.take_over()
        barred = disk.submit_read(0, 512)
        daemon.take_over()
        daemon.take_over()
        assert not barred.done or time.monotonic() - started > 30
        assert daemon.rpc("framework_get_config", name="bdev") == before
        limit(daemon, how, rw_ios_per_sec=0)
        disk.result(barred)


def counters(text):
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    ends = ("_total", "_bucket", "_sum", "_count")
    return {name: float(value) for name, value in lines if name.partition("{")[0].endswith(ends)}


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_S) as reply:
        return counters(reply.read().decode())


@pytest.mark.slow
def test_no_scrape_fails_and_no_counter_goes_back(daemon):
    port, done = daemon.rpc("metrics_start", port=0)["port"], Event()

    def keep_scraping():
        last = scrape(port)
        while not done.wait(0.002):
            now = scrape(port)
            assert [name for name in last if now[name] < last[name]] == []
            last = now
        return last

    with attach_blk(serve_new(daemon)) as disk, ThreadPoolExecutor() as threads:
        limit(daemon, "group", rw_ios_per_sec=2000)
        daemon.rpc("bdev_enable_histogram", name=BDEV, enable=True)
        with Load(disk, size=256 * KIB) as load, ExitStack() as stack:
            load.wait_for_progress()
            scraper = threads.submit(keep_scraping)
            stack.callback(done.set)
            put_through_take_overs(daemon, load)
        assert any("_bucket" in name and count for name, count in scraper.result().items())


def test_a_histogram_keeps_its_counts(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        daemon.rpc("bdev_enable_histogram", name=BDEV, enable=True)
        for _ in range(2):
            Load(disk, size=64 * KIB).run(50)
            before = daemon.rpc("bdev_get_histogram", name=BDEV)
            daemon.take_over()
            assert daemon.rpc("bdev_get_histogram", name=BDEV) == before


def test_a_successor_counts_seconds_as_its_predecessor_did(daemon):
    rate = daemon.rpc("thread_get_stats")["tick_rate"] + 1

    def skew(message, _):
        for parts in message.json.get("parts", {}).values():
            if "tick_rate" in parts.get("", {}):
                parts[""]["tick_rate"] += 1

    assert take_over_through_relay(daemon, skew) is None
    assert daemon.rpc("thread_get_stats")["tick_rate"] == rate


def test_half_a_request_for_metrics_is_answered_by_the_successor(daemon):
    port = daemon.rpc("metrics_start", port=0)["port"]
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_S) as client:
        client.sendall(b"GET /met")
        scrape(port)
        daemon.take_over()
        client.sendall(b"rics HTTP/1.1\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 200"


def test_the_log_and_the_notifications_are_as_they_were(daemon):
    daemon.rpc("log_set_level", level="INFO")
    daemon.rpc("log_set_flag", flag="all")
    daemon.rpc("log_clear_flag", flag="bdev_512e")
    daemon.rpc("bdev_null_delete", name=create_bdev(daemon, "null", "Gone"))
    serve_blk(daemon, create_bdev(daemon, "null"))
    methods = ("log_get_level", "log_get_flags", "notify_get_notifications")
    before = [daemon.rpc(method) for method in methods]
    for _ in range(2):
        daemon.take_over()
        assert [daemon.rpc(method) for method in methods] == before
    create_bdev(daemon, "null", "New")
    assert daemon.rpc("notify_get_notifications", id=3) == [
        {"type": "bdev_register", "ctx": "New", "id": 3}
    ]

#!/usr/bin/env python3
"""What a scrape costs with many disks, each with a connected guest. usage: bench.py [DISKS]"""

import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from harness.crowd import Crowd, serve_many
from harness.daemon import Daemon
from harness.host import cpu_seconds

SCRAPES = 20


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1000


def measure(daemon, scrape):
    def busy_ms():
        reply = daemon.rpc("framework_get_reactors")
        return sum(reactor["busy"] for reactor in reply["reactors"]) / reply["tick_rate"] * 1000

    cpu_before, busy_before = cpu_seconds(daemon), busy_ms()
    times = [milliseconds(scrape) for _ in range(SCRAPES)]
    cpu, busy = (cpu_seconds(daemon) - cpu_before) * 1000, busy_ms() - busy_before
    calls = []
    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(lambda: [len(scrape()) for _ in range(SCRAPES)])
        while not scraping.done():
            calls.append(milliseconds(daemon.rpc, "spdk_get_version"))
    return (
        f"{scraping.result()[0] / 1e6:.1f} MB in {statistics.median(times):.0f} ms, with "
        f"{cpu / SCRAPES:.0f} ms of CPU, {busy / SCRAPES:.1f} ms of it a reactor's work; "
        f"the slowest call beside it took {max(calls):.0f} ms"
    )


def main(disks):
    with closing(Daemon()) as daemon:
        daemon.start()
        url = f"http://127.0.0.1:{daemon.rpc('metrics_start', port=0)['port']}/metrics"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            with direct.open(url) as reply:
                return reply.read()

        with Crowd(daemon, serve_many(daemon, disks), "-q", 1) as crowd:
            crowd.wait_for_requests()
            crowd.rest()
            print(f"{disks} disks:", measure(daemon, scrape))
            for number in range(disks):
                daemon.rpc("bdev_enable_histogram", name=f"d{number}", enable=True)
            print("each with a histogram:", measure(daemon, scrape))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)

#!/usr/bin/env python3
"""Measures rate limits, fairness and the cost of idle guests. It needs two quiet cores.

make BUILD=build tests && test/bench/qos.py [limits] [crowd] [fairness] [idle]
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.crowd import Crowd, Tally, serve_many
from harness.daemon import Daemon
from harness.host import CORES, cpu_seconds, mask, own_memory_bytes
from harness.memory import KIB, MIB

WARM_UP_S = 0.2
IOPS = 25000
MIB_PER_S = 200


@contextmanager
def running(reactors: int) -> Iterator[Daemon]:
    with closing(Daemon("-m", mask(CORES[:reactors]))) as daemon:
        daemon.start()
        yield daemon


def measure(daemon: Daemon, seconds: float, *words: str | Path) -> tuple[list[Tally], float]:
    """Each guest's tally, and the share of a core that the daemon used."""
    with Crowd(*words, core=CORES[-1]) as crowd:
        crowd.sample()
        time.sleep(WARM_UP_S)
        crowd.sample()
        cpu_s = cpu_seconds(daemon)
        time.sleep(seconds)
        return crowd.sample(), (cpu_seconds(daemon) - cpu_s) / seconds


def one_limit(seconds: float, scope: str, reactors: int, bandwidth: bool, depth: int) -> None:
    """A bdev has a queue on each reactor. A group has four bdevs, dealt out among them."""
    limit = {"rw_mbytes_per_sec": MIB_PER_S} if bandwidth else {"rw_ios_per_sec": IOPS}
    size = 64 * KIB if bandwidth else 4 * KIB
    guests, queues = (4, 1) if scope == "group" else (1, reactors)
    with running(reactors) as daemon:
        paths = serve_many(daemon, guests)
        daemon.rpc("bdev_set_qos_group", name="g", **limit)
        for guest, queue in product(range(guests), range(queues)):
            own = {"group": "g"} if scope == "group" else limit
            daemon.rpc("bdev_set_qos_limit", name=f"d{guest}", **own)
            core = CORES[(guest + queue) % reactors]
            daemon.rpc("queue_pin", ctrlr=f"c{guest}", queue=queue, lcore=core)
        words = (f"queues={queues}", f"depth={depth}", f"bytes={size}")
        tallies, cpu = measure(daemon, seconds, *words, *paths)
    iops = sum(tally.iops for tally in tallies)
    got, wanted, unit = (
        (iops * size / MIB, MIB_PER_S, "MiB/s") if bandwidth else (iops, IOPS, "IOPS")
    )
    print(
        f"{scope:5} on {reactors}, depth {depth:3}: {got:8.1f} of {wanted:5} {unit:5} "
        f"{got / wanted - 1:+7.2%}   daemon {cpu:4.0%} of a core"
    )


def limits(seconds: float) -> None:
    for case in product(("bdev", "group"), (1, 2), (False, True), (1, 128)):
        one_limit(seconds, *case)


def crowd(seconds: float) -> None:
    with running(1) as daemon:
        paths = serve_many(daemon, 64)
        for limit in (0, IOPS):
            for guest in range(len(paths)):
                daemon.rpc("bdev_set_qos_limit", name=f"d{guest}", rw_ios_per_sec=limit)
            tallies, cpu = measure(daemon, seconds, "depth=32", *paths)
            least, most = min(t.iops for t in tallies), max(t.iops for t in tallies)
            error = f" ({least / limit - 1:+.2%} to {most / limit - 1:+.2%})" if limit else ""
            print(
                f"64 guests on one core, limit {limit or 'none'}: "
                f"{least:.0f} to {most:.0f} IOPS each{error}, daemon {cpu:.0%} of a core"
            )


def fairness(seconds: float) -> None:
    with running(1) as daemon:
        deep, shallow, silent = serve_many(daemon, 3, "malloc")
        words = ("depth=128", deep, "depth=1", shallow, "think_us=5000", silent)
        tallies, _ = measure(daemon, seconds, *words)
    for name, tally in zip(("depth 128", "depth 1", "silent for 5 ms"), tallies, strict=True):
        print(
            f"{name:15}: {tally.iops:9.0f} IOPS, "
            f"{tally.mean_us:6.1f} us on average, {tally.max_us:6.0f} us at worst"
        )


def idle(seconds: float) -> None:
    for guests, depth, segments in ((106, 128, 1), (106, 128, 126), (1000, 4, 1)):
        with running(2) as daemon:
            before = own_memory_bytes(daemon)
            words = (f"depth={depth}", f"segments={segments}", f"bytes={segments * 4096}")
            paths = serve_many(daemon, guests)
            for guest in range(guests):  # so that the requests pile up, as on a real disk
                daemon.rpc("bdev_set_qos_limit", name=f"d{guest}", rw_ios_per_sec=1000)
            with Crowd(*words, *paths) as load:
                load.sample()
                time.sleep(WARM_UP_S)
                load.rest()
                time.sleep(2)
                cpu_s = cpu_seconds(daemon)
                time.sleep(seconds)
                cpu = (cpu_seconds(daemon) - cpu_s) / seconds
                each_kib = (own_memory_bytes(daemon) - before) / guests / KIB
        print(
            f"{guests:4} silent guests, after depth {depth:3} with {segments:3} segments: "
            f"{cpu:.3%} of a core, {each_kib:.0f} KiB each"
        )


def main() -> None:
    parts = {part.__name__: part for part in (limits, crowd, fairness, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    for name in args.parts or parts:
        parts[name](args.seconds)


if __name__ == "__main__":
    main()

"""The studies of how guests share a target. Their load is always penstock-perf."""

from __future__ import annotations

import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from penstock_rpc.client import Client

from .loads import SocketLoad
from .model import MIB, Bench, Layout, Load, cores_text
from .process import PATIENCE_S, cpu_seconds, own_memory_bytes, server
from .race import Entry, Field, Stand
from .report import ABSENT, Section, table
from .targets import Call, RpcTarget, Served, StorageDaemon, Target

LIMIT_IOPS = 10_000
LIMIT_MIB_PER_S = 100
GROUP_SIZE = 4
# These studies take one round, which is longer than the others' by this much.
ROUND_FACTOR = 3


def _client(served: Served) -> Client:
    return Client(str(served.sockets[0].with_name("rpc")), timeout_s=PATIENCE_S)


@dataclass(frozen=True)
class _Limited:
    """Penstock with one limit over all its disks, and their queues dealt out among its cores."""

    penstock: Target
    limit: dict[str, int]
    name: str = "Penstock"

    def takes(self, bench: Bench, layout: Layout) -> bool:
        return True

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        with self.penstock.serve(bench, layout, folder) as served, _client(served) as client:
            calls: list[Call] = [("bdev_set_qos_group", {"name": "g", **self.limit})]
            own = {"group": "g"} if layout.disks > 1 else self.limit
            calls += [("bdev_set_qos_limit", {"name": bdev, **own}) for bdev in served.bdevs]
            for queue in range(layout.queues if layout.queues > 1 else 0):
                place = {"queue": queue, "lcore": bench.cores[queue]}
                calls.append(("queue_pin", {"ctrlr": served.sockets[0].name, **place}))
            for call in calls:
                client.call(*call)
            yield served


def limits(field: Field, section: Section) -> None:
    setting = field.bench.setting
    setting = replace(setting, rounds=1, seconds=ROUND_FACTOR * setting.seconds)
    bench, grid = replace(field.bench, setting=setting, guests=None), section.grid(setting)
    most = min(2, len(bench.cores))
    scopes = {f"A bdev on {cores_text(n)}": Layout(cores=n, queues=n) for n in (1, most)}
    scopes[f"A group on {cores_text(most)}"] = Layout(guests=GROUP_SIZE, cores=most)
    kinds = {
        f"{LIMIT_IOPS:,} IOPS": ({"rw_ios_per_sec": LIMIT_IOPS}, 4096, LIMIT_IOPS),
        f"{LIMIT_MIB_PER_S} MiB/s": (
            {"rw_mbytes_per_sec": LIMIT_MIB_PER_S}, MIB // 16, 16 * LIMIT_MIB_PER_S,
        ),
    }  # fmt: skip
    loads = {f"Depth {depth}": Load(depth, interrupts=True) for depth in (1, 128)}
    rows = []
    for (scope, layout), (kind, (limit, size, iops)) in product(scopes.items(), kinds.items()):
        row, stand = f"{scope}, {kind}", Stand(bench, _Limited(field.targets[0], limit), layout)
        grid.race([Entry(row, c, stand, replace(load, size=size)) for c, load in loads.items()], 1)
        rates = [grid.median(row, column, "iops") for column in loads]
        rows.append([row, *(f"{rate / iops - 1:+.2%}" if rate else ABSENT for rate in rates)])
    section.blocks.append(table(["Limit", *loads], rows))


def neighbours(field: Field, section: Section) -> None:
    on_sockets: list[Target] = [
        target for target in field.targets if isinstance(target, (RpcTarget, StorageDaemon))
    ]
    field = replace(field, bench=replace(field.bench, guests=None), targets=on_sockets)
    grid, layout = section.grid(field.bench.setting), Layout(store="split", guests=2)
    loads = {
        "Depth 1": Load(1, neighbour_depth=128),
        "1,000 a second": Load(1, rate=1000, neighbour_depth=128),
    }
    field.race(grid, {row: (layout, load) for row, load in loads.items()})
    caption = "The light guest's latency in µs, as median / 99th percentile:"
    section.details(grid, "Its load", caption, ["p50_us", "p99_us"])


def idle(field: Field, section: Section) -> None:
    bench, layout = field.bench, Layout(guests=field.bench.setting.silent_guests)
    seconds = ROUND_FACTOR * bench.setting.seconds
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        folder = Path(name)
        (folder / "load").mkdir()
        with field.targets[0].serve(bench, layout, folder) as served, _client(served) as client:
            assert served.process

            def all_are_served() -> bool:
                """The guests begin together, so one is asked about until the last has connected."""
                return all(
                    bdev["num_read_ops"]
                    for which in ({"name": served.bdevs[-1]}, {})
                    for bdev in client.call("bdev_get_iostat", which)["bdevs"]
                )

            load = SocketLoad(bench, layout, served)
            with server(
                load.endless(Load(4, interrupts=True)), load.cores, folder / "load", all_are_served
            ) as perf:
                perf.send_signal(signal.SIGSTOP)
                time.sleep(seconds)
                before = cpu_seconds(served.process.pid)
                time.sleep(seconds)
                share = (cpu_seconds(served.process.pid) - before) / seconds
                each_kib = own_memory_bytes(served.process.pid) / layout.guests / 1024
    head = ["Silent guests", "Share of a core", "The daemon's memory for each"]
    section.blocks.append(
        table(head, [[f"{layout.guests:,}", f"{share:.2%}", f"{each_kib:.0f} KiB"]])
    )

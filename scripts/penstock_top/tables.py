"""Two readings of the daemon's counters, turned into tables of rates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from penstock_rpc.client import Client, Params

NAME_WIDTH = 36  # a UUID
BAR_WIDTH = 20


@dataclass
class Reading:
    tick_rate: int
    ticks: int
    reactors: dict[int, Params]
    disks: dict[str, Params]
    queues: dict[str, dict[int, Params]]


def read(client: Client) -> Reading:
    iostat, reactors, controllers = client.call_batch(
        [("bdev_get_iostat", {}), ("framework_get_reactors", {}), ("queue_get_stats", {})]
    )
    for disk in iostat["bdevs"]:
        disk["errors"] = sum(disk["io_error"].values())
    return Reading(
        iostat["tick_rate"],
        iostat["ticks"],
        {reactor["lcore"]: reactor for reactor in reactors["reactors"]},
        {disk["name"]: disk for disk in iostat["bdevs"]},
        {each["ctrlr"]: {q["index"]: q for q in each["queues"]} for each in controllers},
    )


def growth(new: Params, old: Params | None, counter: str) -> int:
    """A counter that has gone back was reset, or belongs to a new object of the same name."""
    before = old[counter] if old else 0
    return int(new[counter] - before if new[counter] >= before else new[counter])


def short(number: float) -> str:
    """At most five characters, for any rate that can occur."""
    for suffix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.1f}{suffix}" if suffix and number < 99.95 else f"{number:.0f}{suffix}"
        number /= 1000
    return f"{number:.0f}T"


def duration(seconds: float) -> str:
    if seconds < 1e-6:
        return "<1us"
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.1f}s"


def printable(name: str) -> str:
    """A name can hold a terminal's control sequences."""
    text = "".join(c if c.isprintable() else "?" for c in name)
    return text if len(text) <= NAME_WIDTH else text[: NAME_WIDTH - 1] + "~"


@dataclass
class Table:
    headings: Sequence[str]
    rows: list[tuple[float, list[str]]]  # each with how busy it is

    def lines(self, by_name: bool) -> list[str]:
        """The headings, then the rows."""
        ordered = sorted(self.rows, key=lambda row: row[1][0] if by_name else -row[0])
        cells = [list(self.headings), *(row for _, row in ordered)]
        widths = [max(6, *(len(cell) for cell in column)) for column in zip(*cells)]
        return [
            " ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in cells
        ]


class Interval:
    """What happened between two readings."""

    def __init__(self, old: Reading, new: Reading) -> None:
        self._old, self._new = old, new
        self._seconds = max(new.ticks - old.ticks, 1) / new.tick_rate

    def tables(self) -> list[Table]:
        reactors = [self._reactor(core) for core in self._new.reactors]
        disks = [self._disk(name) for name in self._new.disks]
        guests = [self._guest(name) for name in self._new.queues]
        return [
            Table(("REACTOR", "BUSY", "", "QUEUES"), reactors),
            Table(
                ("DISK", "READ/s", "WRITE/s", "R B/s", "W B/s", "R LAT", "W LAT", "ERRORS"), disks
            ),
            Table(("GUEST", "QUEUES", "CORES", "REQ/s", "DEPTH", "KICK/s", "IRQ/s"), guests),
        ]

    def _reactor(self, core: int) -> tuple[float, list[str]]:
        new, old = self._new.reactors[core], self._old.reactors.get(core)
        busy, idle = growth(new, old, "busy"), growth(new, old, "idle")
        share = busy / max(busy + idle, 1)
        queues = [q for each in self._new.queues.values() for q in each.values()]
        bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
        here = sum(queue.get("lcore") == core for queue in queues)
        return -core, [f"core {core:>2}", f"{share:.0%}", bar, str(here)]

    def _disk(self, name: str) -> tuple[float, list[str]]:
        new, old = self._new.disks[name], self._old.disks.get(name)

        def latency(op: str) -> str:
            count, ticks = (
                growth(new, old, f"num_{op}_ops"),
                growth(new, old, f"{op}_latency_ticks"),
            )
            return duration(ticks / count / self._new.tick_rate) if count else "-"

        counters = ("num_read_ops", "num_write_ops", "bytes_read", "bytes_written")
        rates = [growth(new, old, counter) / self._seconds for counter in counters]
        cells = [*map(short, rates), latency("read"), latency("write"), short(new["errors"])]
        return rates[0] + rates[1], [printable(name), *cells]

    def _guest(self, name: str) -> tuple[float, list[str]]:
        new, old = self._new.queues[name], self._old.queues.get(name, {})

        def rate(counter: str) -> float:
            return sum(growth(new[i], old.get(i), counter) for i in new) / self._seconds

        cores = {queue["lcore"] for queue in new.values() if "lcore" in queue}
        depth = sum(queue["depth"] for queue in new.values())
        numbers = [rate("requests"), depth, rate("kicks"), rate("interrupts")]
        where = ",".join(map(str, sorted(cores))) or "-"
        return numbers[0], [printable(name), str(len(new)), where, *map(short, numbers)]

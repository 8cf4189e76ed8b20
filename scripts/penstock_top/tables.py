"""Two readings of the daemon's counters, turned into tables of rates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from penstock_rpc.client import Params
from penstock_rpc.listing import store_state

from .readings import Activity, Reading, growth
from .states import UNTROUBLED, disk_state, guest_state

NAME_WIDTH = 36  # a UUID
BAR_WIDTH = 20
TEXT_COLUMNS = ("STATE", "DISK", "COPIES", "FROM", "TO")  # which stand to the left, like the first


def short(number: float) -> str:
    """At most five characters, for any rate that can occur."""
    for suffix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.1f}{suffix}" if suffix and number < 99.95 else f"{number:.0f}{suffix}"
        number /= 1000
    return f"{number:.0f}T"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f}{unit}"
        count /= 1024
    return f"{count:.1f}TiB"


def duration(seconds: float) -> str:
    if seconds < 1e-6:
        return "<1us"
    for unit, length in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.1f}s"


def mean(seconds: float, count: int) -> str:
    return duration(seconds / count) if count else "-"


def bar(share: float) -> list[str]:
    return [f"{share:.0%}", ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")]


def printable(name: str) -> str:
    """A name can hold a terminal's control sequences."""
    text = "".join(c if c.isprintable() else "?" for c in name)
    return text if len(text) <= NAME_WIDTH else text[: NAME_WIDTH - 1] + "~"


@dataclass
class Row:
    cells: list[str]
    load: float
    is_troubled: bool = False


@dataclass
class Table:
    headings: Sequence[str]
    rows: list[Row]

    def lines(self, by_name: bool) -> list[str]:
        """The headings, then the rows: those in trouble first, and then the busiest."""
        ordered = sorted(
            self.rows, key=lambda row: row.cells[0] if by_name else (not row.is_troubled, -row.load)
        )
        cells = [self.headings, *(row.cells for row in ordered)]
        widths = [max(6, *(len(cell) for cell in column)) for column in zip(*cells)]
        pads = [
            str.ljust if heading in (self.headings[0], *TEXT_COLUMNS) else str.rjust
            for heading in self.headings
        ]
        return [
            " ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths)).rstrip()
            for row in cells
        ]


class Interval:
    """What happened between two readings."""

    def __init__(self, old: Reading, new: Reading) -> None:
        self._old, self._new = old, new
        self._seconds = max(new.ticks - old.ticks, 1) / new.tick_rate
        self._activities = {
            name: Activity.between(old.disks.get(name), disk, self._seconds, new.tick_rate)
            for name, disk in new.disks.items()
        }

    def tables(self) -> list[Table]:
        new = self._new
        rates = ("READ/s", "WRITE/s", "R B/s", "W B/s", "R LAT", "W LAT", "ERRORS")
        queues = ("QUEUES", "CORES", "REQ/s", "DEPTH", "LAT", "KICK/s", "IRQ/s")
        others = [
            Table(("STORE", "STATE", "USED", "", "FREE", "SIZE"), [*map(_store, new.stores)]),
            Table(("MIRROR", "STATE", "COPIES"), [*map(_mirror, new.mirrors)]),
            Table(("JOB", "STATE", "DONE", "", "FROM", "TO"), [*map(self._job, new.jobs)]),
        ]
        return [
            Table(("REACTOR", "BUSY", "", "QUEUES"), [*map(self._reactor, new.reactors)]),
            *(table for table in others if table.rows),
            Table(("DISK", "STATE", *rates), [*map(self._disk, new.disks)]),
            Table(("GUEST", "STATE", "DISK", *queues), [*map(self._guest, new.queues)]),
        ]

    def _name(self, bdev: str) -> str:
        return printable(self._new.disks.get(bdev, {}).get("alias", bdev))

    def _reactor(self, core: int) -> Row:
        new, old = self._new.reactors[core], self._old.reactors.get(core)
        busy, idle = growth(new, old, "busy"), growth(new, old, "idle")
        queues = [q for each in self._new.queues.values() for q in each.values()]
        here = sum(queue.get("lcore") == core for queue in queues)
        return Row([f"core {core:>2}", *bar(busy / max(busy + idle, 1)), str(here)], -core)

    def _job(self, job: Params) -> Row:
        share = job["bytes_done"] / max(job["bytes_total"], 1)
        ends = [self._name(job.get(end, "-")) for end in ("src_name", "dst_name")]
        return Row([f"{job['id']} {job['kind']}", job["state"], *bar(share), *ends], -job["id"])

    def _disk(self, name: str) -> Row:
        new, old = self._new.disks[name], self._old.disks.get(name)

        def latency(op: str) -> str:
            seconds = growth(new, old, f"{op}_latency_ticks") / self._new.tick_rate
            return mean(seconds, growth(new, old, f"num_{op}_ops"))

        counters = ("num_read_ops", "num_write_ops", "bytes_read", "bytes_written")
        rates = [growth(new, old, counter) / self._seconds for counter in counters]
        cells = [*map(short, rates), latency("read"), latency("write"), short(new["errors"])]
        state = disk_state(self._activities[name])
        return Row([self._name(name), state, *cells], rates[0] + rates[1], state not in UNTROUBLED)

    def _guest(self, name: str) -> Row:
        new, old = self._new.queues[name], self._old.queues.get(name, {})

        def rate(counter: str) -> float:
            return sum(growth(new[i], old.get(i), counter) for i in new) / self._seconds

        controller = self._new.controllers.get(name, {"state": "-", "disks": []})
        disks = sorted(controller["disks"], key=lambda disk: not disk["missing"])
        served = [disk["bdev_name"] for disk in disks if not disk["missing"]]
        activities = [self._activities[bdev] for bdev in served if bdev in self._activities]
        volumes = [volume for disk in disks for volume in disk.get("volumes", ())]
        below = [self._activities[volume] for volume in volumes if volume in self._activities]
        # Any other trouble of a volume shows on the disk that stands on it, if it is that disk's.
        limited = [activity for activity in below if disk_state(activity) == "throttled"]
        state = guest_state(controller["state"], activities + limited)
        first = self._name(disks[0]["bdev_name"]) if disks else "-"
        cores = {queue["lcore"] for queue in new.values() if "lcore" in queue}
        cells = [
            printable(name),
            state,
            f"{first} +{len(disks) - 1}" if len(disks) > 1 else first,
            str(len(new)),
            ",".join(map(str, sorted(cores))) or "-",
            short(rate("requests")),
            short(sum(queue["depth"] for queue in new.values())),
            mean(sum(a.latency_s for a in activities), sum(a.requests for a in activities)),
            short(rate("kicks")),
            short(rate("interrupts")),
        ]
        return Row(cells, rate("requests"), state not in UNTROUBLED)


def _store(store: Params) -> Row:
    total, free = store["total_data_clusters"], store["free_clusters"]
    used = 1 - free / max(total, 1)
    state = store_state(store)
    sizes = [size(clusters * store["cluster_size"]) for clusters in (free, total)]
    return Row([printable(store["name"]), state, *bar(used), *sizes], used, state not in UNTROUBLED)


def _leg(leg: Params) -> str:
    name = leg["name"] or leg.get("missing_name") or "-"
    return f"{printable(name)} {leg['state'].replace('_', ' ')}"


def _mirror(mirror: Params) -> Row:
    legs = ", ".join(map(_leg, mirror["base_bdevs_list"]))
    state = mirror["health"]
    return Row([printable(mirror["name"]), state, legs], 0, state not in UNTROUBLED)

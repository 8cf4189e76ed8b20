"""A guest's longest wait across a take-over, beside that with none and that of a restart."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from penstock_rpc.client import Client

from .model import MIB, Bench, BenchError, core_list
from .process import PATIENCE_S, POLL_S, confined, output_of, server
from .race import Field
from .report import Section, spread, table
from .targets import answers

DISK_MIB = 8
DEPTH = 4
STORE_GUESTS = 8
STORE_GUEST_IOPS = 2000
READ_PERCENT = 70
WINDOW_S = 1.0  # it is doubled until a take-over fits into it
WARMUP_S = 0.2


class _Host:
    """A daemon with one reactor and a state file, through any number of processes."""

    def __init__(self, bench: Bench, stack: ExitStack, place: Path) -> None:
        self.bench, self._stack = bench, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
        self.sockets: list[Path] = []
        self.load_flags: list[object] = []
        self.window_s = WINDOW_S
        self._process = self._start()

    def call(self, method: str, **params: object) -> object:
        with Client(str(self.folder / "rpc"), timeout_s=PATIENCE_S) as client:
            return client.call(method, params)

    def _answers(self) -> bool:
        with Client(str(self.folder / "rpc"), timeout_s=PATIENCE_S) as client:
            return answers(client)

    def _start(
        self, *flags: str, is_ready: Callable[[], bool] | None = None
    ) -> subprocess.Popen[bytes]:
        command = [
            self.bench.build / "bin/penstock", "-u", "-S", self.folder, "-r", self.folder / "rpc",
            "-m", f"[{core_list(self.bench.cores[:1])}]", "--state-file", self.folder / "state",
        ]  # fmt: skip
        started = server(
            [*command, *flags], self.bench.cores, self.folder, is_ready or self._answers
        )
        return self._stack.enter_context(started)

    def add_file(self, name: str, size: int) -> str:
        with (self.folder / f"{name}.img").open("wb") as image:
            image.truncate(size)
        return str(self.call("bdev_uring_create", name=name, filename=image.name))

    def serve(self, bdev: str) -> None:
        self.sockets.append(self.folder / f"guest{len(self.sockets)}")
        self.call("vhost_create_blk_controller", ctrlr=self.sockets[-1].name, dev_name=bdev)

    def take_over(self) -> None:
        old = self._process
        self._process = self._start("--take-over", is_ready=lambda: old.poll() is not None)

    def last_pause_ms(self) -> float:
        """From the first queue's stop to the last one's start."""
        log = (self.folder / "log").read_text(errors="replace")
        return float(re.findall(r"after a pause of ([\d.]+) ms", log)[-1])

    def restart_ms(self) -> float:
        """Until it listens again. A front end adds the time until it next tries."""
        with self._guests(PATIENCE_S, stderr=subprocess.DEVNULL) as guests:
            began = time.monotonic()
            self._process.terminate()
            self._process.wait()
            guests.kill()
            self._process = self._start()
            return (time.monotonic() - began) * 1000

    def _load(self, seconds: float, *flags: object) -> list[object]:
        return [
            self.bench.perf, "--silence-noticelog", "-m", f"[{self.bench.cores[-1]}]", "-S", 0,
            "-t", seconds, "--interrupts", "--output-json", "-", *flags,
            *(f"--vhost-blk={socket}" for socket in self.sockets),
        ]  # fmt: skip

    def fill(self) -> None:
        """Writes to a hole wait for the file system, which is not what is measured here."""
        seconds = 0.1
        while True:
            load = self._load(seconds, "-q", 1, "-o", MIB, "-w", "write")
            jobs = json.loads(output_of(load, self.bench.cores))["jobs"]
            if min(job["requests"] for job in jobs) >= DISK_MIB:
                return
            seconds *= 2

    def _is_served(self, socket: Path) -> bool:
        controllers = self.call("vhost_get_controllers", name=socket.name)
        assert isinstance(controllers, list)
        return any(session["started"] for session in controllers[0]["sessions"])

    @contextmanager
    def _guests(
        self, seconds: float, stderr: int | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        flags = ("-q", DEPTH, "-o", 4096, "-w", "randrw", "-M", READ_PERCENT, "--warmup", WARMUP_S)
        command = confined(self._load(seconds, *flags, *self.load_flags), self.bench.cores)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as guests:
            while guests.poll() is None and not self._is_served(self.sockets[-1]):
                time.sleep(POLL_S)
            time.sleep(1.5 * WARMUP_S)
            yield guests

    def longest_wait_ms(self, meanwhile: Callable[[], None]) -> float:
        while True:
            with self._guests(self.window_s) as guests:
                began = time.monotonic()
                meanwhile()
                has_fitted = time.monotonic() - began < self.window_s - WARMUP_S
                output = guests.communicate()[0]
            if guests.returncode:
                raise BenchError(f"penstock-perf ended with status {guests.returncode}")
            if has_fitted:
                return float(json.loads(output)["total"]["latency_us"]["max"]) / 1000
            self.window_s *= 2


def _files_and_volumes(host: _Host) -> None:
    count = host.bench.setting.busy_guests
    for number in range(count // 2):
        host.serve(host.add_file(f"file{number}", DISK_MIB * MIB))
    base = host.add_file("base", (count * DISK_MIB + 256) * MIB)
    host.call("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="pool", clear_method="none")
    for number in range(count - count // 2):
        volume = {"lvs_name": "pool", "lvol_name": f"v{number}", "thin_provision": True}
        host.serve(str(host.call("bdev_lvol_create", size_in_mib=DISK_MIB, **volume)))
    host.fill()


def _full_store(host: _Host) -> None:
    """Only its maps take space. Half of the volumes have a snapshot, and so make first writes.

    It belongs on tmpfs: ext4 stalls for seconds, with no take-over, over so many holes that fill.
    """
    image, gib = host.folder / "store.img", host.bench.setting.full_store_gib
    maker = host.bench.build / "test/lvfill"
    if not maker.exists():
        raise BenchError(f"{maker} is missing; make it first")
    output_of([maker, image, gib, STORE_GUESTS], host.bench.cores)
    host.call("bdev_uring_create", name="base", filename=str(image), block_size=4096)
    host.call("bdev_wait_for_examine")
    # So that first writes fit into the hundredth that is free, and all writes into memory.
    host.load_flags = [
        "--span",
        gib * 1024 // STORE_GUESTS // 200 * MIB,
        "--rate",
        STORE_GUEST_IOPS,
    ]
    for number in range(STORE_GUESTS):
        if number % 2:
            host.call("bdev_lvol_snapshot", lvol_name=f"lvs/v{number}", snapshot_name=f"s{number}")
        host.serve(f"lvs/v{number}")


def _measure(host: _Host) -> list[str]:
    times = defaultdict(list)
    for _ in range(host.bench.setting.rounds):
        times["alone"].append(host.longest_wait_ms(lambda: None))
        times["take-over"].append(host.longest_wait_ms(host.take_over))
        times["pause"].append(host.last_pause_ms())
        times["restart"].append(host.restart_ms())
    return [spread(values) for values in times.values()]


def take_over(field: Field, section: Section) -> None:
    bench, rows = field.bench, []
    guests = f"{bench.setting.busy_guests} guests on files and volumes"
    cases = [
        (f"{guests}, on a drive", bench.scratch, _files_and_volumes),
        (f"{guests}, on tmpfs", Path("/dev/shm"), _files_and_volumes),
        (
            f"{STORE_GUESTS} guests on a full store of {bench.setting.full_store_gib:,} GiB",
            Path("/dev/shm"),
            _full_store,
        ),
    ]
    for label, place, set_up in cases:
        with ExitStack() as stack:
            host = _Host(bench, stack, place)
            set_up(host)
            rows.append([label, *_measure(host)])
    head = [
        "The longest wait, in ms",
        "With neither",
        "Across a take-over",
        "Its pause",
        "A restart",
    ]
    section.blocks.append(table(head, rows))
    rounds = bench.setting.rounds
    section.blocks.append(f"The median and range of {rounds} round{'s' * (rounds > 1)}.")

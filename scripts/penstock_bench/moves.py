"""Moving a disk: its rate beside the drive's and QEMU's, a capped rate, and the switch."""

from __future__ import annotations

import json
import mmap
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from penstock_rpc.client import Client

from .model import MIB, Bench, BenchError, core_list
from .process import PATIENCE_S, confined, output_of, server
from .race import Field
from .report import Section, spread, table
from .targets import StorageDaemon, answers, qemu_drive

DISKS_PER_IMAGE = 8  # an image is so many times --disk-mib
PAGE_BYTES = 4096
POLL_S = 0.002
CAPPED_MEASUREMENTS = 10  # how long the capped move takes, in the setting's seconds
SWITCHES_PER_ROUND = 3
WINDOW_S = 0.1  # in which a guest's slowest request is looked for

# Each row has a move, and what it is held against.
COMPARISONS = [
    ("memory to a file", "fio writing a new file"),
    ("a file to a null bdev", "fio reading the file"),
    ("a file to a file", "QEMU's mirror"),
    ("a file of 4 KiB data and holes in turn, to a file", "a file to a file"),
    ("that file to a null bdev", "fio reading that file"),
    ("such a file on tmpfs, to a file", "a full one on tmpfs"),
]


def _make_image(path: Path, size: int, stride: int) -> Path:
    data = os.urandom(MIB if stride == MIB else PAGE_BYTES)
    with path.open("wb", buffering=0) as image:
        image.truncate(size)
        for offset in range(0, size, stride):
            os.pwrite(image.fileno(), data, offset)
        os.fsync(image.fileno())
        os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


@contextmanager
def _empty_image(folder: Path, size: int) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(dir=folder) as image:
        image.truncate(size)
        yield Path(image.name)
    # Freeing its blocks must not fall into the next measurement.
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _fio_seconds(bench: Bench, image: Path, direction: str) -> float:
    command = [
        "fio", "--name=drive", f"--filename={image}", f"--rw={direction}", "--bs=1m", "--direct=1",
        "--ioengine=libaio", "--iodepth=8", "--end_fsync=1", "--fallocate=none",
        "--output-format=json",
    ]  # fmt: skip
    output = output_of(command, bench.cores)
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    return max(int(job["job_runtime"]), 1) / 1000


def _qemu_seconds(bench: Bench, program: str, source: Path, destination: Path) -> float:
    """From the call until the switch, with mirroring that converges as a move's does."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch)))
        command = [
            program, "--pidfile", folder / "pid",
            "--chardev", f"socket,id=qmp,path={folder / 'qmp'},server=on,wait=off",
            "--monitor", "chardev=qmp",
            "--blockdev", f"{qemu_drive(str(source))},node-name=from",
            "--blockdev", f"{qemu_drive(str(destination))},node-name=to,discard=unmap",
        ]  # fmt: skip
        stack.enter_context(server(command, bench.cores, folder, (folder / "pid").exists))
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(PATIENCE_S)
        connection.connect(str(folder / "qmp"))
        lines = stack.enter_context(connection.makefile())

        def call(name: str, event: str, **arguments: str) -> None:
            connection.sendall(json.dumps({"execute": name, "arguments": arguments}).encode())
            for message in map(json.loads, lines):
                if "error" in message or "error" in message.get("data", {}):
                    raise BenchError(f"{name} failed: {message}")
                if message.get("event") == event or (not event and "return" in message):
                    return
            raise BenchError("qemu-storage-daemon has ended")

        call("qmp_capabilities", "")
        began = time.monotonic()
        mirror = {"job-id": "j", "device": "from", "target": "to", "copy-mode": "write-blocking"}
        call("blockdev-mirror", "BLOCK_JOB_READY", sync="full", **mirror)
        call("job-complete", "BLOCK_JOB_COMPLETED", id="j")
        return time.monotonic() - began


class _Daemon:
    """With one reactor and a state file."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        self.bench = bench
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch)))
        self.client = stack.enter_context(Client(str(self.folder / "rpc"), timeout_s=PATIENCE_S))
        command = [
            bench.build / "bin/penstock", "--disable-cpumask-locks", "-u", "-S", self.folder,
            "-r", self.folder / "rpc", "-m", f"[{core_list(bench.cores[:1])}]",
            "--state-file", self.folder / "state",
        ]  # fmt: skip
        stack.enter_context(server(command, bench.cores, self.folder, lambda: answers(self.client)))

    @contextmanager
    def opened(self, **images: Path) -> Iterator[None]:
        for name, image in images.items():
            self.client.call("bdev_aio_create", {"name": name, "filename": str(image)})
        yield
        for name in images:
            self.client.call("bdev_aio_delete", {"name": name})

    def move(self, source: str, destination: str, **params: object) -> int:
        """Returns the job's id once it is ready or done."""
        names = {"src_name": source, "dst_name": destination}
        job_id: int = self.client.call("bdev_move", {**names, **params})
        while (job := self.client.call("bdev_get_jobs", {"id": job_id})[0])["state"] == "running":
            time.sleep(POLL_S)
        if job["error"]:
            raise BenchError(f"a move failed: {job['error']}")
        return job_id

    def move_seconds(self, source: Path | str, destination: Path | str, **params: object) -> float:
        """Each side is a file, or the name of a bdev."""
        sides = {"a": source, "b": destination}
        with self.opened(**{name: side for name, side in sides.items() if isinstance(side, Path)}):
            names = [side if isinstance(side, str) else name for name, side in sides.items()]
            began = time.monotonic()
            self.move(names[0], names[1], **params)
            return time.monotonic() - began

    def write(self, bdev: str, image: Path) -> None:
        with self.opened(a=image):
            self.client.call("bdev_copy", {"src_name": "a", "dst_name": bdev})

    def slowest_write_ms(self, disk: str, meanwhile: Callable[[], object]) -> float:
        """Of a guest that sends one at a time."""

        def writes() -> Any:
            return self.client.call("bdev_get_iostat", {"name": disk})["bdevs"][0]["num_write_ops"]

        command = [
            self.bench.perf, "--silence-noticelog", "-m", f"[{self.bench.cores[-1]}]", "-S", 0,
            "-t", WINDOW_S, "-q", 1, "-o", PAGE_BYTES, "-w", "randwrite", "--interrupts",
            "--vhost-blk", self.folder / "guest", "--output-json", "-",
        ]  # fmt: skip
        before = writes()
        with subprocess.Popen(confined(command, self.bench.cores), stdout=subprocess.PIPE) as guest:
            while writes() == before and guest.poll() is None:
                time.sleep(POLL_S)
            meanwhile()
            output = guest.communicate()[0]
        if guest.returncode:
            raise BenchError(f"penstock-perf ended with status {guest.returncode}")
        return float(json.loads(output)["total"]["latency_us"]["max"]) / 1000


def _flush_ms(image: Path) -> float:
    descriptor = os.open(image, os.O_WRONLY | os.O_DIRECT)
    os.pwrite(descriptor, mmap.mmap(-1, PAGE_BYTES), 0)
    began = time.monotonic()
    os.fdatasync(descriptor)
    seconds = time.monotonic() - began
    os.close(descriptor)
    return seconds * 1000


def _rates(field: Field, daemon: _Daemon, tmpfs: Path, section: Section) -> None:
    bench, size = field.bench, field.bench.disk_mib * DISKS_PER_IMAGE * MIB
    full = _make_image(daemon.folder / "full", size, MIB)
    sparse = _make_image(daemon.folder / "sparse", size, 2 * PAGE_BYTES)
    full_in_memory = _make_image(tmpfs / "full", size, MIB)
    sparse_in_memory = _make_image(tmpfs / "sparse", size, 2 * PAGE_BYTES)
    geometry = {"num_blocks": size // 512, "block_size": 512}
    daemon.client.call("bdev_null_create", {"name": "null", **geometry})
    daemon.client.call("bdev_malloc_create", {"name": "memory", **geometry})
    daemon.write("memory", full)
    runs: dict[str, Callable[[Path], float]] = {
        "fio writing a new file": lambda image: _fio_seconds(bench, image, "write"),
        "memory to a file": partial(daemon.move_seconds, "memory"),
        "fio reading the file": lambda _: _fio_seconds(bench, full, "read"),
        "a file to a null bdev": lambda _: daemon.move_seconds(full, "null"),
        "fio reading that file": lambda _: _fio_seconds(bench, sparse, "read"),
        "that file to a null bdev": lambda _: daemon.move_seconds(sparse, "null"),
        "a file of 4 KiB data and holes in turn, to a file": partial(daemon.move_seconds, sparse),
        "a file to a file": partial(daemon.move_seconds, full),
        "such a file on tmpfs, to a file": partial(daemon.move_seconds, sparse_in_memory),
        "a full one on tmpfs": partial(daemon.move_seconds, full_in_memory),
    }
    qemu = next((each.program for each in field.targets if isinstance(each, StorageDaemon)), None)
    if qemu:
        runs["QEMU's mirror"] = partial(_qemu_seconds, bench, qemu, full)
    rates = defaultdict(list)
    for number in range(bench.setting.rounds):
        for name, run in list(runs.items())[:: -1 if number % 2 else 1]:
            with _empty_image(daemon.folder, size) as image:
                rates[name].append(size / MIB / run(image))
    rows = []
    for move, other in (pair for pair in COMPARISONS if pair[1] in runs):
        medians = [f"{statistics.median(rates[name]):,.0f}" for name in (move, other)]
        ratios = [ours / theirs for ours, theirs in zip(rates[move], rates[other])]
        rows.append([f"From {move}", medians[0], other, medians[1], spread(ratios)])
    head = [f"Moving {size // MIB} MiB", "MiB/s", "Against", "MiB/s", "Ratio"]
    section.blocks.append(table(head, rows))

    cap = round(size / MIB / (CAPPED_MEASUREMENTS * bench.setting.seconds))
    with _empty_image(daemon.folder, size) as image:
        rate = size / MIB / daemon.move_seconds(full, image, mbytes_per_sec=cap)
    section.blocks.append(
        f"Capped at {cap} MiB/s, a move ran at {rate:.1f}: {rate / cap - 1:+.1%}."
    )


def _switches(bench: Bench, daemon: _Daemon, section: Section) -> None:
    images = {name: _make_image(daemon.folder / name, 4 * MIB, MIB) for name in "ab"}
    sides, times = list(images), defaultdict(list)
    with daemon.opened(**images):
        daemon.client.call("vhost_create_blk_controller", {"ctrlr": "guest", "dev_name": "a"})
        for _ in range(bench.setting.rounds * SWITCHES_PER_ROUND):
            job = {"id": daemon.move(sides[0], sides[1], auto_complete=False)}
            times["The slowest write while a move is ready"].append(
                daemon.slowest_write_ms(sides[0], lambda: None)
            )
            times["The slowest write across the switch"].append(
                daemon.slowest_write_ms(
                    sides[0], partial(daemon.client.call, "bdev_job_complete", job)
                )
            )
            times["One flush"].append(_flush_ms(images[sides[0]]))
            sides.reverse()
    rows = [[name, spread(values)] for name, values in times.items()]
    section.blocks.append(table([f"In {WINDOW_S:g} s of 4 KiB writes", "ms"], rows))


def moves(field: Field, section: Section) -> None:
    with ExitStack() as stack:
        daemon = _Daemon(field.bench, stack)
        tmpfs = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        _rates(field, daemon, tmpfs, section)
        _switches(field.bench, daemon, section)
    rounds = field.bench.setting.rounds
    section.blocks.append(f"The median and range of {rounds} round{'s' * (rounds > 1)}.")

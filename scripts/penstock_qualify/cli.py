"""The steps of a qualification, and its report."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from penstock_rpc.client import ClientError
from penstock_rpc.program import exit_status

from .drive import MIB, SCRIPTS, Disk, Drive, QualifyError
from .integrity import Trial
from .programs import Call, Programs, attach_call, bdev_name

LOADS = {
    "4 KiB random reads, depth 1": "-w randread -o 4K -q 1",
    "4 KiB random reads, depth 128": "-w randread -o 4K -q 128",
    "4 KiB random writes, depth 128": "-w randwrite -o 4K -q 128",
    "128 KiB reads in order, depth 8": "-w read -o 128K -q 8",
}
HEALTH = ("critical_warning", "temperature_celsius", "percentage_used", "media_errors")
LOG_LINES = 40
AFTER_A_KILL = "the back end closed the connection"  # says the guest's load
FAILED, REFUSED = 1, 2


def table(*rows: Iterable[object]) -> str:
    lines = [[str(cell).replace("|", "\\|") for cell in row] for row in rows]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Qualification:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.programs = Programs(options.bin, scratch)
        self.drive = Drive(options.address)
        version = subprocess.run(
            [options.bin / "penstock", "--version"], capture_output=True, text=True, check=True
        )
        say(f"Checking that {self.drive.address} is empty")
        self.span = self.drive.check_is_empty(options.span_mib * MIB)
        self.facts = {
            **self.drive.describe(),
            "Penstock": version.stdout.strip(),
            "Kernel": f"{platform.release()} on {platform.machine()}",
            "IOMMU": "yes" if self.drive.has_iommu else "no",
            "Span": f"{self.span // MIB} MiB",
        }
        self.sections: list[str] = []
        self.has_written = False

    def check_integrity(self) -> None:
        resets, kills = self.options.resets, self.options.kills
        trial = Trial(self.programs, self.drive, self.span)
        with self.drive.taken():
            self.has_written = True
            self.facts["Bound to"] = self.drive.driver
            say("Writing through resets")
            trial.reset(resets)
            counters = trial.controller["counters"]
            self.facts["Counters"] = ", ".join(f"{key} {n}" for key, n in counters.items())
            self.facts["Health"] = ", ".join(f"{key} {trial.health[key]}" for key in HEALTH)
            if counters["resets"] != resets or counters["aborts"]:
                raise QualifyError("the drive needed aborts or resets that nobody had asked for")
            say("Writing through kills")
            trial.kill(kills)
        with contextlib.closing(Disk(self.drive.node)) as disk:
            trial.ledger.check(disk.read, "as the kernel's driver reads it after the last kill")
        self.sections.append(
            f"## Integrity\n\nNo answered write was lost, flushed or not. Resets: {resets}. "
            f"Kills: {kills}. {trial.ledger.checked_bytes / MIB:.0f} MiB were compared, the last "
            "time through the kernel's driver, beside a guest's verified load."
        )

    def _measure(self, call: Call, bdev: str, found: dict[str, list[float]]) -> None:
        for name, load in LOADS.items():
            limits = ["--span", self.span, "-t", self.options.seconds]
            total = self.programs.measure(call, bdev, *load.split(), *limits)
            found.setdefault(name, []).append(total["iops"])

    def compare_speed(self) -> None:
        kernel: dict[str, list[float]] = {}
        ours: dict[str, list[float]] = {}
        with contextlib.closing(Disk(self.drive.node, os.O_RDWR)) as disk:
            disk.fill(self.span, os.urandom(MIB))  # a drive reads unwritten blocks from nowhere
        for number in range(self.options.rounds):
            say(f"Measuring, round {number + 1} of {self.options.rounds}")
            file = {"name": "Kernel", "filename": str(self.drive.node)}
            self._measure(("bdev_uring_create", file), "Kernel", kernel)
            with self.drive.taken():
                self._measure(attach_call(self.drive), bdev_name(self.drive), ours)
        rows = []
        for name in LOADS:
            theirs, mine = statistics.median(kernel[name]), statistics.median(ours[name])
            ratio = f"{mine / theirs:.2f}" if theirs else "-"
            rows.append([name, f"{theirs:,.0f}", f"{mine:,.0f}", ratio])
        self.sections.append(
            "## Speed\n\nRequests a second from penstock-perf on one core, as medians. "
            f"Alternating rounds: {self.options.rounds}, "
            f"of {self.options.seconds:g} s for each load.\n\n"
            + table(["Load", "Kernel, by io_uring", "Penstock", "Ratio"], *rows)
        )

    def erase(self) -> None:
        """So that it is found empty the next time."""
        if self.has_written:
            with contextlib.closing(Disk(self.drive.node, os.O_RDWR)) as disk:
                disk.fill(self.span, bytes(MIB))

    def report(self, failures: list[str]) -> str:
        parts = [f"# Qualification of an NVMe drive: {'FAILED' if failures else 'passed'}"]
        parts += [f"**Failure:** {failure}" for failure in failures]
        parts += [table(["Fact", "Value"], *self.facts.items()), *self.sections]
        log = self.programs.log
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        if lines := [line for line in lines if AFTER_A_KILL not in line]:
            shown = re.sub(r"[^\n -_a-~]", "?", "\n".join(lines[-LOG_LINES:]))
            parts.append(f"## Log\n\n```\n{shown}\n```")
        return "\n\n".join(parts)


def explain(error: Exception) -> str:
    return error.one_line() if isinstance(error, ClientError) else str(error)


def qualify(options: argparse.Namespace, scratch: Path) -> int:
    troubles = (QualifyError, ClientError, OSError, subprocess.CalledProcessError)
    failures = []
    try:
        if os.geteuid():
            raise QualifyError("it needs root; use sudo")
        run = Qualification(options, scratch)
    except troubles as error:
        say(f"penstock-qualify: {explain(error)}")
        return REFUSED
    try:
        run.check_integrity()
        run.compare_speed()
    except troubles as error:
        if not run.has_written:
            say(f"penstock-qualify: {explain(error)}")
            return REFUSED
        failures.append(explain(error))
    finally:
        try:
            run.erase()
        except troubles as error:
            failures.append(f"the test's data is still on the drive: {explain(error)}")
    print(run.report(failures))
    return FAILED if failures else 0


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    built = SCRIPTS.parent / os.environ.get("PENSTOCK_BUILD", "build") / "bin"
    parser = argparse.ArgumentParser(
        prog="penstock-qualify",
        description="Tries an empty NVMe drive: integrity through resets and kills, and speed "
        "beside the kernel's driver. Prints a report for a bug tracker. The status is 0 if the "
        "drive passes, 1 if it fails, and 2 if it is refused, as one that holds data is.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("address", help="its PCI address, as `setup.sh status` lists it")
    parser.add_argument("--span-mib", type=count, default=4096, help="how much of it to write")
    parser.add_argument("--resets", type=count, default=10, help="of the controller, under load")
    parser.add_argument("--kills", type=count, default=10, help="of the daemon, under load")
    parser.add_argument("--rounds", type=count, default=3, help="of measuring both drivers")
    parser.add_argument("--seconds", type=seconds, default=5, help="for each measurement")
    parser.add_argument(
        "--bin",
        type=Path,
        default=built if (SCRIPTS / "setup.sh").exists() else SCRIPTS.parents[1] / "bin",
        help="the folder of Penstock's programs",
    )
    options = parser.parse_args(arguments)
    if options.span_mib < 2:
        parser.error("--span-mib: it must be at least 2")
    return options


def main(arguments: Sequence[str]) -> int:
    def run() -> int:
        options = parse(arguments)
        for each in (signal.SIGTERM, signal.SIGHUP):  # the drive is given back then too
            signal.signal(each, signal.default_int_handler)
        with tempfile.TemporaryDirectory(prefix="penstock-qualify-") as scratch:
            return qualify(options, Path(scratch))

    return exit_status(run)

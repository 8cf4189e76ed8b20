"""The benchmark's command line, and its account of the machine."""

from __future__ import annotations

import argparse
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from penstock_rpc.program import exit_status

from .guests import accelerator
from .model import ROOT, Bench, BenchError, Setting, is_pci_address
from .process import output_of
from .race import Field
from .report import Section, table, update_summary
from .studies import GROUPS, STUDIES, USUAL
from .targets import KernelScsi, QemuIothread, RpcTarget, StorageDaemon, Target

Number = TypeVar("Number", int, float)

SETTINGS = {
    "check": Setting(
        1, 0.02, depths=(1, 192), sizes=(512, 8192), crowds=(2,), scattered_sizes=(16 << 10,),
        offered_rates=(4000,), disks_in_one_guest=3, office_guests=2, silent_guests=3,
        busy_guests=2, full_store_gib=64,
    ),
    "short": Setting(
        1, 0.2, depths=(1, 16, 192), sizes=(512, 8192), crowds=(24, 106),
        scattered_sizes=(16 << 10, 256 << 10), offered_rates=(1000, 16_000, 256_000),
    ),
    "long": Setting(
        5, 0.4, depths=(1, 4, 16, 64, 192), sizes=(512, 4096, 8192), crowds=(24, 64, 106),
        scattered_sizes=(16 << 10, 64 << 10, 256 << 10),
        offered_rates=(1000, 4000, 16_000, 64_000, 256_000),
    ),
}  # fmt: skip
SPDK_EXPORTS = {
    "vhost": ("blk", "scsi"),
    "nvmf_tgt": ("nvme",),
    "spdk_tgt": ("blk", "scsi", "nvme"),
}
SPDK_LOADS = ("bdevperf", "spdk_nvme_perf")
GUEST_SECONDS = 5


def _positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def positive_number(text: str) -> Number:
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench.py", description="Measures Penstock beside its peers, in alternating rounds."
    )
    add = parser.add_argument
    # fmt: off
    add("--setting", choices=SETTINGS, default="short",
        help="check only shows that it all works; short (the default) is one round; long is five")
    add("--study", action="append", choices=[*STUDIES, *GROUPS],
        help="may be repeated; vhost is all of vhost-user guests "
        "(default: all but nvme-driver, nvme-initiator, encryption, nbd and nvme-tcp)")
    add("--rounds", type=_positive(int), help="instead of the setting's")
    add("--seconds", type=_positive(float), help="for each measurement, instead of the setting's")
    add("--build", type=Path, default=ROOT / os.environ.get("PENSTOCK_BUILD", "build"),
        help="Penstock's build folder")
    add("--spdk", action="append", default=[], type=Path, metavar="PROGRAM",
        help="SPDK's vhost, nvmf_tgt, spdk_tgt, bdevperf or spdk_nvme_perf; may be repeated")
    add("--no-qemu", action="store_true", help="leave QEMU's and the kernel's targets out")
    add("--cores", type=_positive(int), metavar="COUNT", help="use only this many of the cores")
    add("--erase-drive", action="append", default=[], metavar="DRIVE",
        help="use this block device, file or PCI address, DESTROYING its data; may be repeated")
    add("--disk-mib", type=_positive(int), help="each disk's size (default: 64; on drives, 1024)")
    add("--guests", action="store_true", help="the load is fio in guests, with KVM if there is any")
    add("--scratch", type=Path, default=Path("/var/tmp"), metavar="FOLDER",
        help="for sockets, and for the file that is read (default: %(default)s)")
    add("--page", type=Path, metavar="FILE",
        help="the Markdown page to write or update (default: bench/results.md in the build folder)")
    add("--summary", type=Path, metavar="FILE",
        help="a Markdown page whose table of ratios to SPDK is to be updated, such as README.md")
    add("--samples", type=Path, metavar="FILE", help="add every measurement here, as lines of JSON")
    # fmt: on
    return parser


def _whole_cores() -> tuple[int, ...]:
    """One thread of each, since siblings slow each other, unless that would leave only one."""
    allowed = sorted(os.sched_getaffinity(0))
    first: dict[str, int] = {}
    for core in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        first.setdefault(siblings.read_text() if siblings.exists() else str(core), core)
    return tuple(first.values() if len(first) > 1 else allowed)


def _check_drive(drive: str) -> None:
    if is_pci_address(drive):
        return
    try:
        # The kernel refuses this for a block device that is mounted or otherwise claimed.
        os.close(os.open(drive, os.O_RDWR | os.O_EXCL))
    except OSError as error:
        raise BenchError(f"--erase-drive {drive}: {error.strerror}") from None


def _bench(options: argparse.Namespace, scratch: Path) -> Bench:
    setting = SETTINGS[options.setting]
    seconds = options.seconds or (GUEST_SECONDS if options.guests else setting.seconds)
    for drive in options.erase_drive:
        _check_drive(drive)
    bench = Bench(
        setting=replace(setting, rounds=options.rounds or setting.rounds, seconds=seconds),
        build=options.build.resolve(),
        scratch=scratch,
        cores=_whole_cores()[: options.cores],
        drives=tuple(d if is_pci_address(d) else os.path.abspath(d) for d in options.erase_drive),
        disk_mib=options.disk_mib or (1024 if options.erase_drive else 64),
        guests=accelerator() if options.guests else None,
    )
    if options.summary and not options.summary.is_file():
        raise BenchError(f"--summary {options.summary}: there is no such page")
    if not bench.perf.exists():
        raise BenchError(f"{bench.perf} is missing; run make, or give --build")
    return bench


def _field(options: argparse.Namespace, bench: Bench) -> Field:
    penstock = RpcTarget("Penstock", bench.build / "bin/penstock", ("blk", "scsi", "nvme"))
    targets: list[Target] = [penstock]
    bdevperfs: dict[str, Path] = {}
    nvme_perf = None
    taken: list[str] = []
    for program in options.spdk:
        if not os.access(program, os.X_OK) or program.name not in (*SPDK_EXPORTS, *SPDK_LOADS):
            names = ", ".join([*SPDK_EXPORTS, *SPDK_LOADS])
            raise BenchError(f"--spdk {program}: give the path of SPDK's program, one of {names}")
        roles = SPDK_EXPORTS.get(program.name, (program.name,))
        earlier = max(map(taken.count, roles))
        suffix = f" #{earlier + 1}" if earlier else ""
        taken += roles
        if program.name == "bdevperf":
            bdevperfs[f"bdevperf{suffix}"] = program.resolve()
        elif program.name == "spdk_nvme_perf":
            nvme_perf = program.resolve()
        else:
            targets.append(RpcTarget(f"SPDK{suffix}", program.resolve(), roles, is_spdk=True))
    if not options.no_qemu:
        if daemon := shutil.which("qemu-storage-daemon"):
            targets.append(StorageDaemon(daemon))
        if bench.guests:
            targets += [QemuIothread(), *[KernelScsi()] * KernelScsi.is_available()]
    return Field(bench, targets, bdevperfs, nvme_perf)


def _versions(field: Field) -> str:
    programs = [t.program for t in field.targets if isinstance(t, (RpcTarget, StorageDaemon))]
    versions = []
    for program in [*programs, *field.bdevperfs.values(), *filter(None, [shutil.which("fio")])]:
        first_line = output_of([program, "--version"], field.bench.cores).strip().partition("\n")[0]
        versions.append(re.sub(r" version| \(.*| git sha1.*", "", first_line))
    return ", ".join(dict.fromkeys(versions))


def _describe_machine(field: Field) -> Section:
    bench, section = field.bench, Section("machine")
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    virtual = ", in a virtual machine" if " hypervisor" in cpuinfo else ""
    config = bench.build / "config.mk"
    flags = re.search(r"CODE_FLAGS := (.*)", config.read_text()) if config.exists() else None
    loads = {
        None: "penstock-perf",
        "kvm": "fio in guests, under KVM",
        "tcg": "fio in EMULATED guests: these figures show only the emulator's speed",
    }
    rows = [
        ["Processor", f"{model[1] if model else platform.machine()}{virtual}"],
        ["Cores used", str(len(bench.cores))],
        ["Kernel", f"Linux {'.'.join(platform.release().split('.')[:2])}"],
        ["Programs", _versions(field)],
        ["Penstock's build", f"`{flags[1]}`" if flags else "not known"],
        [
            "Disks",
            f"{bench.disk_mib} MiB each, on {', '.join(bench.drives) or 'null bdevs and RAM'}",
        ],
        ["Load", loads[bench.guests]],
    ]
    section.blocks.append(table(["", ""], rows, "---"))
    return section


def _run(options: argparse.Namespace, scratch: Path) -> int:
    bench = _bench(options, scratch)
    field = _field(options, bench)
    page = options.page or bench.build / "bench/results.md"
    print(_describe_machine(field).publish(page, "The machine"), flush=True)
    failures, headlines = [], {}
    names = [name for given in options.study or USUAL for name in GROUPS.get(given, [given])]
    for name in dict.fromkeys(names):
        (heading, study), section, began = STUDIES[name], Section(name), time.monotonic()
        study(field, section)
        body = section.publish(page, heading)
        print(f"\n## {heading} ({time.monotonic() - began:.0f} s)\n\n{body}", flush=True)
        failures += section.failures
        headlines.update(section.headlines)
        if options.summary:
            update_summary(options.summary, headlines)
        if options.samples:
            with options.samples.open("a") as samples:
                samples.writelines(f"{line}\n" for line in section.samples())
    if headlines:
        print("\n" + table(["Case", "Times SPDK's IOPS"], list(headlines.items())))
    print(f"\nWrote {page}{', but not everything could be measured' * bool(failures)}.")
    return 1 if failures else 0


def main() -> int:
    return exit_status(_parse_and_run)


def _parse_and_run() -> int:
    options = _parser().parse_args()
    # So that targets are ended and the scratch folder is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="bench", dir=options.scratch.resolve()) as scratch:
            return _run(options, Path(scratch))
    except BrokenPipeError:
        raise
    except (BenchError, OSError) as error:
        print(f"bench.py: {error}", file=sys.stderr)
        return 1

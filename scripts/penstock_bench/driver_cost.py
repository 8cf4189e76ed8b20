"""The instructions that a 4 KiB read from an NVMe bdev takes, counted with no real drive.

Each program runs in the same guest, on QEMU's controller. The guest's clock advances a nanosecond
for each instruction, and QEMU's controller gets the host's CPU as soon as it has work, so next to
none are spent on waiting for it.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from .guests import explained, rig
from .model import ROOT, BenchError
from .race import Field
from .report import Section, table

MACHINE = """
    -icount shift=0,sleep=off
    -cpu max
    -device intel-iommu,intremap=on,aw-bits=48
    -blockdev null-co,node-name=null,size=1073741824
    -device nvme,serial=bench,addr=5,drive=null
"""
MODULES = ["vfio-pci", "vfio_iommu_type1"]


def _put_the_controller_first(guest: Any, core: int) -> None:
    (cpu,) = guest.qmp("query-cpus-fast")
    os.sched_setaffinity(guest.vm.process.pid, {core})
    os.sched_setaffinity(cpu["thread-id"], {core})
    os.sched_setscheduler(cpu["thread-id"], os.SCHED_IDLE, os.sched_param(0))


def _instructions(guest: Any, program: Path) -> float:
    output = guest.output(f"{program} --json /run/nvme.json -q 32 -o 4096 -w randread -t 1")
    total = re.search(r"^\s*Total\s*:?\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        raise BenchError(f"{program.name} printed no total")
    return 1e9 / float(total[1])


def driver_cost(field: Field, section: Section) -> None:
    programs = {"penstock-perf": field.bench.perf, **field.bdevperfs}
    options = {"modules": MODULES, "cpus": 1, "kernel_arguments": "intel_iommu=on"}
    with explained(), rig().Guest(*MACHINE.split(), **options) as guest:
        guest.run(f"cd {ROOT}/scripts; HUGEMEM=512 ./setup.sh")
        guest.run(f"{ROOT}/scripts/gen_nvme.sh --json-with-subsystems > /run/nvme.json")
        _put_the_controller_first(guest, field.bench.cores[-1])
        rows = [[name, f"{_instructions(guest, path):,.0f}"] for name, path in programs.items()]
    section.blocks.append(table(["Program", "Instructions for a read"], rows))

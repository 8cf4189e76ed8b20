#!/usr/bin/env python3
"""Counts the instructions that a 4 KiB read from an NVMe bdev takes, with no real drive.

Each program runs in the same guest, on QEMU's controller, and must take bdevperf's flags. The
guest's clock advances a nanosecond for each instruction, and QEMU's controller gets the host's CPU
as soon as it has work, so next to none are spent on waiting for it.
"""

import argparse
import json
import os
import re
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from guest.rig import Guest
from harness.daemon import BUILD, ROOT

MACHINE = """
    -icount shift=0,sleep=off
    -cpu max
    -device intel-iommu,intremap=on,aw-bits=48
    -blockdev null-co,node-name=null,size=1073741824
    -device nvme,serial=bench,addr=5,drive=null
"""


def put_the_controller_first(guest: Guest) -> None:
    core = {max(os.sched_getaffinity(0))}
    (cpu,) = guest.qmp("query-cpus-fast")
    os.sched_setaffinity(guest.vm.process.pid, core)
    os.sched_setaffinity(cpu["thread-id"], core)
    os.sched_setscheduler(cpu["thread-id"], os.SCHED_IDLE, os.sched_param(0))


def instructions(guest: Guest, program: str, depth: int) -> float:
    output = guest.output(f"{program} --json /run/nvme.json -q {depth} -o 4096 -w randread -t 1")
    total = re.search(r"^\s*Total\s*:?\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        sys.exit(f"{program} printed no total:\n{output}")
    return 1e9 / float(total[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=[str(BUILD / "bin" / "penstock-perf")])
    parser.add_argument("--depths", type=json.loads, default=[32], help="such as [1,32]")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    modules = ["vfio-pci", "vfio_iommu_type1"]
    with Guest(
        *MACHINE.split(), modules=modules, cpus=1, kernel_arguments="intel_iommu=on"
    ) as guest:
        guest.run(f"cd {ROOT}/scripts; HUGEMEM=512 ./setup.sh")
        guest.run(f"{ROOT}/scripts/gen_nvme.sh --json-with-subsystems > /run/nvme.json")
        put_the_controller_first(guest)
        for depth in options.depths:
            for program in options.programs:
                path = str(Path(program).resolve())
                runs = (instructions(guest, path, depth) for _ in range(options.rounds))
                print(
                    f"depth {depth:3}: {statistics.median(runs):6.0f} a read  {program}", flush=True
                )


if __name__ == "__main__":
    main()

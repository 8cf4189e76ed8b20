"""The load as fio inside Linux guests, booted by the tests' rig."""

from __future__ import annotations

import importlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .loads import fio_arguments, fio_sample
from .model import ROOT, Bench, BenchError, Layout, Load, Measure, Sample, core_list
from .process import PATIENCE_S
from .targets import Served

MODULES = {"blk": ["virtio_blk"], "scsi": ["virtio_scsi", "sd_mod"], "nvme": ["nvme"]}
# Not /sys/block, which also lists each path to an NVMe namespace.
DISKS = "ls /dev | grep -Ex '[vs]d[a-z]+|nvme[0-9]+n[0-9]+'"
FIRST_SLOT = 3
FUNCTIONS_IN_SLOT = 8
RING_SIZE = 256
MEMORY_MIB = 512
MEMORY_MIB_PER_DISK = 8


def accelerator() -> str:
    """A /dev/kvm with no hardware behind it would hang the guest."""
    has_hardware = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    return "kvm" if has_hardware and os.access("/dev/kvm", os.W_OK) else "tcg"


def rig() -> Any:
    if str(ROOT / "test") not in sys.path:
        sys.path.append(str(ROOT / "test"))
    return importlib.import_module("guest.rig")


def _disk_arguments(layout: Layout, served: Served, disk: int) -> list[str]:
    arguments = []
    device: dict[str, Any]
    if served.devices:
        device = dict(served.devices[disk])
    elif layout.export == "nvme":
        socket = {"type": "unix", "path": str(served.sockets[disk] / "cntrl")}
        device = {"driver": "vfio-user-pci", "socket": socket}
    else:
        arguments = ["-chardev", f"socket,id=c{disk},path={served.sockets[disk]}"]
        device = {"driver": f"vhost-user-{layout.export}-pci", "chardev": f"c{disk}"}
    if layout.export == "blk":
        device.update({"queue-size": RING_SIZE, "num-queues": 1, "packed": layout.packed})
    slot, function = divmod(disk % layout.disks_per_guest, FUNCTIONS_IN_SLOT)
    device.update(addr=f"{FIRST_SLOT + slot:x}.{function}", multifunction=True)
    return [*arguments, "-device", json.dumps(device)]


def _boot(stack: ExitStack, bench: Bench, layout: Layout, served: Served, number: int) -> Any:
    count = layout.disks_per_guest
    qemu = rig().newer_qemu() if layout.export == "nvme" else rig().system_qemu()
    command = ("taskset", "-c", core_list(bench.load_cores(layout.cores)), *qemu.command)
    arguments = list(served.qemu_arguments.get(number, []))
    for disk in range(number * count, (number + 1) * count):
        arguments += _disk_arguments(layout, served, disk)
    guest = rig().Guest(
        *arguments, modules=MODULES[layout.export], qemu=rig().Qemu(command, bench.guests == "kvm"),
        cpus=1, memory_mib=MEMORY_MIB + count * MEMORY_MIB_PER_DISK,
    )  # fmt: skip
    stack.enter_context(guest)
    # An iothread does a target's work, so it gets a target's cores.
    for thread in guest.qmp("query-iothreads"):
        os.sched_setaffinity(thread["thread-id"], bench.cores[: layout.cores])
    guest.wait_until(f'[ "$({DISKS} | wc -l)" = {count} ]')
    return guest


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (rig().GuestError, rig().CommandError, RuntimeError) as error:
        raise BenchError(f"in a guest: {error}") from None


@contextmanager
def guest_load(bench: Bench, layout: Layout, served: Served) -> Iterator[Measure]:
    with ExitStack() as stack:
        with explained():
            guests = [_boot(stack, bench, layout, served, n) for n in range(layout.guests)]
            files = [[f"/dev/{name}" for name in guest.output(DISKS).split()] for guest in guests]
            for guest in guests:
                # Loading it takes long enough to put the guests out of step.
                guest.run("fio --version")

        def measure(load: Load) -> Sample:
            timeout_s = 2 * bench.setting.seconds + 5 * PATIENCE_S
            with explained():
                jobs = [
                    guest.start(
                        shlex.join(["fio", "--ioengine=libaio", *fio_arguments(bench, load, own)])
                    )
                    for guest, own in zip(guests, files)
                ]
                return fio_sample([job.wait(timeout_s=timeout_s).output for job in jobs])

        yield measure

"""Guests and controllers that come and go, on two reactors, leave nothing behind."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from harness.load import Load
from harness.memory import GIB, KIB, MIB, Region
from harness.scsi import remove_target
from harness.serving import create_bdev
from harness.survival import TWO_REACTORS, attach, controller_info, delay, serve
from harness.wait import wait_until

CYCLES = 1000
WARM_UP_CYCLES = 60
CYCLES_FOR_EACH_CONTROLLER = 10
# The C library keeps the stacks and arenas of helper threads, as many as it has needed at once.
SPARE_MAPPINGS = 16
SPARE_KIB = 1024


class Footprint(NamedTuple):
    descriptors: int
    shared_mappings: int
    mappings: int
    memory_kib: int


def footprint(daemon):
    """A sanitizer holds on to memory, and looks for leaks by itself."""
    process = Path(f"/proc/{daemon.pid}")
    maps = (process / "maps").read_text()
    counts = not re.search(r"lib[at]san", maps)
    return Footprint(
        len(list((process / "fd").iterdir())),
        maps.count("/memfd:"),
        counts * maps.count("\n"),
        counts * int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1]),
    )


def visit(protocol, socket, number):
    with attach(protocol, socket, packed=number % 3 == 0, queue_size=16) as disk:
        data = number.to_bytes(4) * 128
        disk.write(0, data)
        assert disk.read(0, len(data)) == data
        if number % 4 == 0:
            disk.front_end.start_logging()
        if number % 2:
            disk.front_end.stop()
        else:
            disk.submit_write(0, data)


def churn(daemon, protocol, cycles):
    kinds = itertools.cycle(("malloc", "uring"))
    for first in range(0, cycles, CYCLES_FOR_EACH_CONTROLLER):
        kind = next(kinds)
        socket = serve(daemon, protocol, create_bdev(daemon, kind, protocol, size=MIB), protocol)
        for number in range(first, first + CYCLES_FOR_EACH_CONTROLLER):
            visit(protocol, socket, number)
        wait_until(lambda: not controller_info(daemon, protocol)["sessions"])
        if protocol == "scsi":
            remove_target(daemon, 0, protocol)
        daemon.rpc("vhost_delete_controller", ctrlr=protocol)
        daemon.rpc(f"bdev_{kind}_delete", name=protocol)


def churn_both(daemon, cycles):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda protocol: churn(daemon, protocol, cycles // 2), ("blk", "scsi")))


@pytest.mark.slow
def test_nothing_is_left_after_1000_cycles(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    churn_both(daemon, WARM_UP_CYCLES)
    before = footprint(daemon)
    churn_both(daemon, CYCLES)
    print(before, footprint(daemon))
    wait_until(lambda: footprint(daemon).descriptors <= before.descriptors, "descriptors to close")
    after = footprint(daemon)
    assert after.shared_mappings == before.shared_mappings
    assert after.mappings <= before.mappings + SPARE_MAPPINGS
    assert after.memory_kib <= before.memory_kib + SPARE_KIB


def test_changes_under_io_on_two_reactors(start_daemon, packed):
    daemon = start_daemon(*TWO_REACTORS)
    shared = delay(daemon, create_bdev(daemon, "uring"), 100, 500)
    with (
        attach("blk", serve(daemon, "blk", shared, "blk"), packed=packed) as blk,
        attach("scsi", serve(daemon, "scsi", shared, "scsi"), packed=packed) as scsi,
        Load(blk, size=256 * KIB, depth=8) as first,
        Load(scsi, size=256 * KIB, depth=8, offset=MIB) as second,
    ):
        for name, disk, load in (("blk", blk, first), ("scsi", scsi, second)) * 3:
            front_end = disk.front_end
            front_end.unplug(front_end.plug(Region(16 * GIB, MIB)))
            front_end.start_logging()
            load.wait_for_progress(20)
            front_end.send_call(disk.queues[0])
            front_end.stop_logging()
            front_end.reconnect()
            settings = {"delay_base_us": 50, "iops_threshold": 100}
            daemon.rpc("vhost_controller_set_coalescing", ctrlr=name, **settings)
            for method in ("bdev_get_iostat", "vhost_get_controllers", "framework_get_reactors"):
                daemon.rpc(method)
            load.wait_for_progress(20)

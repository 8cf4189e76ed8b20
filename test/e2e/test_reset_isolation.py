"""A guest's reset waits for its own requests alone, and holds up no other disk on the same base."""

from contextlib import contextmanager

import pytest

from harness.blk import attach_blk
from harness.memory import MIB
from harness.nvme_host import Host, serve_nvme
from harness.scsi import Function, Response, attach_scsi, serve_scsi
from harness.serving import create_bdev, serve_blk

DATA = b"x" * 4096


def three_disks(daemon, base, kind):
    if kind == "volume":
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="s")
        return [
            daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name=name, size_in_mib=4)
            for name in "abc"
        ]
    disks = daemon.rpc("bdev_split_create", base_bdev=base, split_count=3)
    if kind == "fault":
        daemon.rpc("bdev_error_create", base_name=disks[0])
        disks[0] = f"EE_{disks[0]}"
    return disks


@contextmanager
def scsi_reset(daemon, bdev):
    with attach_scsi(serve_scsi(daemon, bdev)) as disk:
        yield lambda: disk.manage(Function.LUN_RESET) == Response.OK


@contextmanager
def nvme_reset(daemon, bdev):
    with Host(serve_nvme(daemon, bdev)) as host:
        host.start()

        def reset():
            host.disable()
            return host.start()

        yield reset


@pytest.mark.parametrize("resetter", [scsi_reset, nvme_reset])
@pytest.mark.parametrize("kind", ["split", "fault", "volume"])
def test_a_reset_passes_a_neighbours_stuck_request(daemon, kind, resetter):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, name="b", size=64 * MIB))
    first, second, third = three_disks(daemon, "EE_b", kind)
    with (
        resetter(daemon, first) as reset,
        attach_blk(serve_blk(daemon, second, "stuck")) as stuck,
        attach_blk(serve_blk(daemon, third, "quiet")) as quiet,
    ):
        stuck.write(0, DATA)
        quiet.write(0, DATA)
        daemon.rpc("bdev_error_inject_error", name="EE_b", io_type="read", error_type="pending")
        held = stuck.submit_read(0, len(DATA))
        stuck.serial()  # shows that the read has been fetched
        assert reset()
        assert quiet.read(0, len(DATA)) == DATA
        assert not held.done
        daemon.rpc("bdev_error_resume_pending", name="EE_b")
        assert stuck.result(held) == DATA

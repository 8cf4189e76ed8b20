"""A successor takes over from a running daemon, and vhost-user's front ends notice nothing."""

import signal

import pytest

from harness.load import Load
from harness.serving import create_bdev, iostat
from harness.survival import STATE_FILE, TWO_REACTORS, attach, serve
from harness.take_over import STEPS, fail_at


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_a_load_goes_on(start_daemon, protocol, packed):
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    socket = serve(daemon, protocol, create_bdev(daemon, "uring"))
    with attach(protocol, socket, packed=packed) as disk, Load(disk) as load:
        for _ in range(3):
            load.wait_for_progress()
            reads = iostat(daemon)["num_read_ops"]
            daemon.take_over()
            assert iostat(daemon)["num_read_ops"] >= reads
        load.wait_for_progress()
    assert "warning" not in daemon.log
    assert "error" not in daemon.log


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "signal_number",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
def test_a_successor_fails(daemon, step, signal_number):
    socket = serve(daemon, "blk", create_bdev(daemon, "uring"))
    with attach("blk", socket) as disk, Load(disk) as load:
        load.wait_for_progress()
        fail_at(daemon, step, signal_number)
        load.wait_for_progress()
        daemon.take_over()
        load.wait_for_progress()

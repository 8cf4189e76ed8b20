"""An NVMe drive passes to a successor. Here it is another daemon's, over vfio-user."""

import pytest

from harness.blk import attach_blk
from harness.load import Load
from harness.nvme_host import add_namespace, controllers, serve_nvme
from harness.serving import create_bdev, serve_blk
from harness.survival import TWO_REACTORS
from harness.take_over import put_through_take_overs, take_over_through_relay
from harness.wait import wait_until

DATA = b"passed. " * 512


def attach_drive(daemon, target, mode="shadow", **params):
    folder = serve_nvme(target, create_bdev(target, "uring"), mode=mode).parent
    daemon.rpc("bdev_nvme_attach_controller", name="N", trtype="VFIOUSER", traddr=str(folder))
    return attach_blk(serve_blk(daemon, "Nn1", **params), queue_count=2)


def drive(daemon):
    return daemon.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][0]


def bdev_names(daemon):
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shadow", "trapped"])
def test_a_load_goes_on_and_the_drive_notices_nothing(start_daemon, mode):
    daemon, target = start_daemon(*TWO_REACTORS), start_daemon()
    with attach_drive(daemon, target, mode) as disk, Load(disk) as load:
        before = controllers(target)[0]["cntlid"], daemon.rpc("bdev_get_bdevs")
        put_through_take_overs(daemon, load)
        assert (controllers(target)[0]["cntlid"], daemon.rpc("bdev_get_bdevs")) == before
    assert drive(daemon)["counters"]["resets"] == 0


@pytest.mark.slow
def test_counters_events_and_unflushed_writes_pass_even_to_fewer_reactors(start_daemon):
    daemon, target = start_daemon(*TWO_REACTORS), start_daemon()
    with attach_drive(daemon, target, cpumask="0x1") as disk:
        for queue in (0, 1, 0):
            disk.write(0, DATA, queue)
        counted = drive(daemon)["counters"]
        daemon.take_over("-m", "0x1")
        assert drive(daemon)["counters"] == counted
        # The first may be found without an event.
        for number in (2, 3):
            add_namespace(target, create_bdev(target, "malloc", f"more{number}"))
            wait_until(lambda n=number: f"Nn{n}" in bdev_names(daemon), "the new namespace")
        daemon.rpc("bdev_nvme_reset_controller", name="N")
        assert "has saved 3 unflushed writes" in daemon.log
        assert disk.read(0, len(DATA), 1) == DATA
        target.kill()
        wait_until(lambda: not bdev_names(daemon), "the drive to go")


@pytest.mark.parametrize("key", ["bounces", "controller"])
def test_a_successor_that_does_not_understand_leaves_the_drive_alone(daemon, start_daemon, key):
    def spoil(value):
        if isinstance(value, dict) and "bounces" in value:
            del value[key]
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                spoil(each)

    with attach_drive(daemon, start_daemon()) as disk:
        disk.write(0, DATA)
        assert take_over_through_relay(daemon, lambda message, _: spoil(message.json)) == 1
        assert "cannot attach N" in daemon.log
        assert disk.read(0, len(DATA)) == DATA
        assert drive(daemon)["counters"]["resets"] == 0

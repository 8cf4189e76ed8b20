"""The NVMe driver's vfio-user transport, with a second daemon as the target."""

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.load import Load
from harness.nvme_host import MODES, controllers, serve_nvme
from harness.serving import create_bdev, image_path, serve_blk
from harness.wait import wait_until


def attach(daemon, folder):
    return daemon.rpc(
        "bdev_nvme_attach_controller", name="N", trtype="VFIOUSER", traddr=str(folder)
    )


@pytest.mark.parametrize("mode", MODES)
def test_data_survives_a_reset_and_the_bdev_goes_with_its_target(daemon, start_daemon, mode):
    target = start_daemon()
    folder = serve_nvme(target, create_bdev(target, "uring"), mode=mode).parent
    assert attach(daemon, folder) == ["Nn1"]
    with attach_blk(serve_blk(daemon, "Nn1")) as disk:
        with Load(disk) as load:
            load.wait_for_progress()
            daemon.rpc("bdev_nvme_reset_controller", name="N")
            load.wait_for_progress()
        disk.write(512, b"c" * 512)
        assert image_path(target).read_bytes()[512:1024] == b"c" * 512
        assert controllers(target)[0]["doorbells"] == mode
        target.kill()
        wait_until(lambda: not daemon.rpc("bdev_get_bdevs"))


def test_absent_target_is_named(daemon):
    with pytest.raises(RpcError, match=f"cannot connect to {daemon.dir}/cntrl"):
        attach(daemon, daemon.dir)

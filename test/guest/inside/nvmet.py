"""Our initiator on Linux's NVMe/TCP target. test_nvme_initiator_guest.py loads the modules."""

from contextlib import closing
from pathlib import Path

from harness.blk import attach_blk
from harness.daemon import Daemon
from harness.fabric import FOR_EVER, NAME, REMOTE, attach, await_paths, bdev_names, io_paths
from harness.load import Load
from harness.memory import KIB, MIB
from harness.nvme_host import NQN
from harness.serving import serve_blk
from harness.wait import wait_until

NVMET = Path("/sys/kernel/config/nvmet")
SUBSYSTEM = NVMET / "subsystems" / NQN
PORTS = [NVMET / "ports/1", NVMET / "ports/2"]
ADDRESSES = [
    {"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": "4420"},
    {"trtype": "tcp", "adrfam": "ipv6", "traddr": "::1", "trsvcid": "4421"},
]


def add_namespace(nsid):
    image, namespace = Path(f"/dev/ram{nsid - 1}"), SUBSYSTEM / f"namespaces/{nsid}"
    namespace.mkdir()
    for name, value in ("device_path", image), ("enable", 1):
        (namespace / name).write_text(str(value))
    return image


def set_up():
    SUBSYSTEM.mkdir()
    (SUBSYSTEM / "attr_allow_any_host").write_text("1")
    for port, address in zip(PORTS, ADDRESSES, strict=True):
        port.mkdir()
        for name, value in address.items():
            (port / f"addr_{name}").write_text(value)
        (port / "subsystems" / NQN).symlink_to(SUBSYSTEM)
    return add_namespace(1)


def use_paths(daemon, image):
    with attach_blk(serve_blk(daemon, REMOTE)) as disk:
        with Load(disk, size=MIB, depth=8, max_request_bytes=96 * KIB) as load:
            load.wait_for_progress(30)
            (PORTS[0] / "ana_groups/1/ana_state").write_text("inaccessible")
            await_paths(daemon, "current", [False, True])
            load.wait_for_progress(30)
            (PORTS[0] / "subsystems" / NQN).unlink()
            await_paths(daemon, "connected", [False, True])
            (PORTS[0] / "ana_groups/1/ana_state").write_text("optimized")
            (PORTS[0] / "subsystems" / NQN).symlink_to(SUBSYSTEM)
            await_paths(daemon, "current", [True, False])
            load.wait_for_progress(30)
        disk.write_zeroes(0, 8 * KIB)
        disk.discard(2 * MIB, MIB)
        disk.flush()
        assert image.read_bytes()[:MIB] == bytes(8 * KIB) + load.model[8 * KIB :]


def attach_and_discover():
    image = set_up()
    with closing(Daemon()) as daemon:
        daemon.start()
        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=60_000)
        assert attach(daemon, ADDRESSES[0], **FOR_EVER) == [REMOTE]
        assert attach(daemon, ADDRESSES[1], hdgst=True, ddgst=True, **FOR_EVER) == [REMOTE]
        uuid = (SUBSYSTEM / "namespaces/1/device_uuid").read_text().strip()
        assert daemon.rpc("bdev_get_bdevs")[0]["uuid"] == uuid
        use_paths(daemon, image)
        add_namespace(2)
        wait_until(lambda: bdev_names(daemon) == [REMOTE, f"{NAME}n2"], "the second namespace")
        daemon.rpc("bdev_nvme_detach_controller", name=NAME)

        daemon.rpc("bdev_nvme_start_discovery", name="d", wait_for_attach=True, **ADDRESSES[0])
        assert bdev_names(daemon) == ["d0n1", "d0n2"]
        assert io_paths(daemon, "connected", "d0n1") == [True]
        assert " error: " not in daemon.log, daemon.log

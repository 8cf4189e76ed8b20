"""The methods that monitoring scripts for SPDK call. The keys are those of SPDK 26.05's replies."""

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import CORES, mask
from harness.memory import KIB
from harness.nvme_host import NQN, WRITE, Host, serve_nvme
from harness.scsi import add_target, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, serve_blk
from harness.survival import TWO_REACTORS, controller_info
from harness.wait import wait_until


def test_threads_have_their_queues_and_the_open_bdevs(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    assert daemon.rpc("framework_get_governor") == {}
    assert daemon.rpc("framework_get_scheduler") == {
        "scheduler_name": "static",
        "scheduler_period": 0,
        "isolated_core_mask": "0",
        "scheduling_core": CORES[0],
    }
    create_bdev(daemon, name="Unused")
    serve_blk(daemon, create_bdev(daemon), "reader", readonly=True)
    with attach_blk(serve_blk(daemon, BDEV, cpumask=mask(CORES[-1:]))) as disk:
        for _ in range(3):
            disk.flush()
        wait_until(lambda: controller_info(daemon)["queues"][0]["requests"] == 3, "the count")
        *others, last = daemon.rpc("thread_get_pollers")["threads"]
    poller = {"name": f"{CONTROLLER}/0", "id": 1, "state": "waiting"}
    assert last == {
        "name": f"reactor_{CORES[-1]}",
        "id": len(CORES),
        "active_pollers": [{**poller, "run_count": 3, "busy_count": 3}],
        "timed_pollers": [],
        "paused_pollers": [],
    }
    assert not any(thread["active_pollers"] for thread in others)
    assert daemon.rpc("thread_get_io_channels")["threads"] == [
        {"name": thread["name"], "io_channels": [{"name": f"bdev_{BDEV}", "ref": 2}]}
        for thread in daemon.rpc("thread_get_stats")["threads"]
    ]


def test_notifications_follow_bdevs_and_the_oldest_are_dropped(daemon):
    create_bdev(daemon, "null")
    daemon.rpc("bdev_null_resize", name=BDEV, new_size=32)
    daemon.rpc("bdev_null_delete", name=BDEV)
    types = ["bdev_register", "bdev_resize", "bdev_unregister"]
    events = [{"type": kind, "ctx": BDEV, "id": number} for number, kind in enumerate(types)]
    assert sorted(daemon.rpc("notify_get_types")) == types
    assert daemon.rpc("notify_get_notifications") == events
    assert daemon.rpc("notify_get_notifications", id=1, max=1) == events[1:2]
    assert daemon.rpc("notify_get_notifications", id=9) == []
    daemon.rpc("bdev_split_create", base_bdev=create_bdev(daemon, "null"), split_count=1024)
    kept = [(event["id"], event["ctx"]) for event in daemon.rpc("notify_get_notifications")]
    assert kept == [(4 + part, f"{BDEV}p{part}") for part in range(1024)]


def test_scsi_devices_and_the_blk_transport(daemon):
    serve_scsi(daemon, create_bdev(daemon), controller="first")
    serve_blk(daemon, BDEV, "blk")
    serve_scsi(daemon)
    add_target(daemon, BDEV, 7)
    assert daemon.rpc("scsi_get_devices") == [
        {"id": 0, "device_name": "Target 0"},
        {
            "id": controller_info(daemon)["backend_specific"]["scsi"][0]["id"],
            "device_name": "Target 7",
        },
    ]
    assert daemon.rpc("virtio_blk_get_transports") == [{"name": "vhost_user_blk"}]
    with pytest.raises(RpcError, match=r"'pigeon' \(No such device"):
        daemon.rpc("virtio_blk_get_transports", name="pigeon")


def test_nvme_queues_are_listed_and_counted(daemon):
    def counts():
        [group] = daemon.rpc("nvmf_get_stats")["poll_groups"]
        keys = ("admin_qpairs", "io_qpairs", "current_admin_qpairs", "current_io_qpairs")
        return [group[key] for key in (*keys, "completed_nvme_io")]

    path = serve_nvme(daemon, create_bdev(daemon))
    [address] = daemon.rpc("nvmf_get_subsystems")[0]["listen_addresses"]
    assert daemon.rpc("nvmf_subsystem_get_listeners", nqn=NQN) == [{"address": address}]
    assert daemon.rpc("nvmf_subsystem_get_qpairs", nqn=NQN) == []
    with Host(path) as host:
        page = host.start().allocate(4 * KIB)
        for _ in range(3):
            host.io.check(WRITE, nsid=1, prp=(page, 0))
        wait_until(lambda: counts() == [1, 1, 1, 1, 3], "the counts")
        assert daemon.rpc("nvmf_subsystem_get_qpairs", nqn=NQN) == [
            {"cntlid": 1, "qid": qid, "state": "active", "listen_address": address}
            for qid in (0, 1)
        ]
    wait_until(lambda: counts() == [1, 1, 0, 0, 3], "the queues to go")


def test_an_nvme_bdev_has_one_path(daemon, start_daemon):
    assert daemon.rpc("bdev_nvme_get_io_paths") == {"poll_groups": []}
    target = start_daemon()
    folder = serve_nvme(target, create_bdev(target), create_bdev(target, name="Second")).parent
    where = {"trtype": "VFIOUSER", "traddr": str(folder)}
    bdevs = daemon.rpc("bdev_nvme_attach_controller", name="N", **where)
    states = {"cntlid": 1, "current": True, "connected": True, "accessible": True}
    paths = [{"bdev_name": bdev, **states, "transport": where} for bdev in bdevs]
    assert daemon.rpc("bdev_nvme_get_io_paths")["poll_groups"][0]["io_paths"] == paths
    assert (
        daemon.rpc("bdev_nvme_get_io_paths", name=bdevs[1])["poll_groups"][0]["io_paths"]
        == paths[1:]
    )
    daemon.rpc("bdev_nvme_detach_controller", name="N")


def test_what_we_never_have_is_an_empty_list(daemon):
    for method in ("accel_crypto_keys_get", "iobuf_get_stats", "keyring_get_keys"):
        assert daemon.rpc(method) == []
    with pytest.raises(RpcError, match="No such device"):
        daemon.rpc("ublk_get_disks", ublk_id=0)

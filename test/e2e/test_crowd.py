"""A host full of guests, with no tuning and no huge pages."""

import json
import math
import os
import time

import pytest

from harness.blk import attach_blk
from harness.crowd import Crowd, serve_many
from harness.daemon import BUILD
from harness.host import CORES, cpu_seconds, mask, own_memory_bytes, times_scheduled
from harness.layout import INDIRECT
from harness.load import Load
from harness.memory import KIB, MIB
from harness.scsi import attach_scsi
from harness.vhost_user import Message
from harness.wait import wait_until


def wait_for_sleep(daemon):
    def sleeps():
        before = times_scheduled(daemon), cpu_seconds(daemon)
        time.sleep(0.5)
        return (times_scheduled(daemon), cpu_seconds(daemon)) == before

    wait_until(sleeps, "half a second in which no thread runs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guests", "depth", "segments"), [(106, 128, 1), (106, 128, 125), (1000, 2, 1)]
)
def test_guests_are_served_and_cost_little_when_silent(start_daemon, guests, depth, segments):
    daemon = start_daemon("-m", mask(CORES))
    before = own_memory_bytes(daemon)
    paths = serve_many(daemon, guests)
    for guest in range(guests if depth > 2 else 0):  # so that requests pile up, as on a real disk
        daemon.rpc("bdev_set_qos_limit", name=f"d{guest}", rw_ios_per_sec=1000)
    with Crowd(daemon, paths, "-q", depth, "--scatter", math.ceil(4096 / segments)) as crowd:
        crowd.wait_for_requests(2 * depth)
        crowd.rest()
        wait_for_sleep(daemon)
        if "asan" not in str(BUILD):  # which keeps what is freed, and shadows the rest
            wait_until(
                lambda: own_memory_bytes(daemon) - before <= guests * 256 * KIB, "less memory"
            )


@pytest.mark.parametrize("flags", [["--poll-always"], []], ids=["shallow", "silent"])
def test_a_deep_queue_starves_neither_a_shallow_nor_a_silent_one(start_daemon, flags):
    """Each write of the deep queue numbers one block, so a read of it says how many went first."""
    daemon = start_daemon(*flags)
    [path] = serve_many(daemon, 1, "malloc")
    with attach_blk(path, queue_count=2, queue_size=1024, event_idx=False) as disk:
        deep, other = disk.queues
        # The deep queue's interrupt is the other's kick, which so comes while the reactor is busy.
        bell = os.eventfd(0, os.EFD_CLOEXEC)
        disk.front_end.connection.set_vring_fd(Message.SET_VRING_CALL, deep.index, bell)
        disk.front_end.connection.set_vring_fd(Message.SET_VRING_KICK, other.index, bell)
        disk.front_end.connection.sync()
        os.close(bell)
        if not flags:
            wait_until(lambda: daemon.rpc("framework_get_reactors")["reactors"][0]["in_interrupt"])
        with daemon.frozen():
            writes = [
                disk.submit_write(0, number.to_bytes(8, "big") * 2 * KIB, layout=INDIRECT)
                for number in range(1, 1001)
            ]
            read = disk.submit_read(0, 512, queue=other.index)
        assert int.from_bytes(disk.result(read)[:8], "big") <= 200
        wait_until(lambda: deep.reap() == 0 and writes[-1].done, "the deep queue")


def test_a_guest_that_waits_for_its_limit_keeps_no_reactor_polling(daemon):
    [path] = serve_many(daemon, 1)
    daemon.rpc("bdev_set_qos_limit", name="d0", rw_ios_per_sec=100)
    with Crowd(daemon, [path], "-q", 128) as crowd:
        crowd.wait_for_requests(2)
        wait_until(lambda: daemon.rpc("framework_get_reactors")["reactors"][0]["in_interrupt"])


def test_a_configuration_with_the_calls_that_spdk_saves_is_served(start_daemon, tmp_path):
    def calls(**methods):
        return [{"method": method, "params": params} for method, params in methods.items()]

    geometry = {"num_blocks": 8192, "block_size": 512, "md_size": 0, "dif_type": 0}
    core = f"{1 << CORES[0]:x}"
    subsystems = {
        "fsdev": calls(fsdev_set_opts={"fsdev_io_pool_size": 1}),
        "keyring": [],
        "iobuf": calls(iobuf_set_options={"small_pool_count": 1}),
        "sock": calls(
            sock_set_default_impl={"impl_name": "posix"}, sock_impl_set_options={"impl_name": "ssl"}
        ),
        "accel": calls(accel_set_options={"task_count": 1}),
        "bdev": calls(
            bdev_set_options={"bdev_io_pool_size": 1, "bdev_auto_examine": True},
            bdev_raid_set_options={"process_window_size_kb": 1},
            bdev_split_create={"base_bdev": "Whole", "split_count": 2, "split_size_mb": 0},
            bdev_nvme_set_options={"timeout_us": 0, "enable_flush": False},
            bdev_nvme_set_hotplug={"period_us": 100000, "enable": False},
            bdev_null_create={"name": "Whole", **geometry},
            bdev_malloc_create={"name": "Limited", "numa_id": -1, **geometry},
            bdev_set_qos_limit={"name": "Limited", "rw_ios_per_sec": 25000},
            bdev_wait_for_examine={},
        ),
        "scsi": None,
        "scheduler": calls(framework_set_scheduler={"name": "static"}),
        "vhost_scsi": calls(
            vhost_create_scsi_controller={"ctrlr": "s", "cpumask": core, "delay": True},
            vhost_scsi_controller_add_target={
                "ctrlr": "s",
                "scsi_target_num": 0,
                "bdev_name": "Wholep0",
            },
            vhost_start_scsi_controller={"ctrlr": "s"},
        ),
        "vhost_blk": calls(
            vhost_create_blk_controller={"ctrlr": "b", "dev_name": "Limited", "cpumask": core}
        ),
    }
    path = tmp_path / "config.json"
    entries = [{"subsystem": name, "config": config} for name, config in subsystems.items()]
    path.write_text(json.dumps({"subsystems": entries}))
    daemon = start_daemon("-m", core, "-c", path)

    [bdev] = daemon.rpc("bdev_get_bdevs", name="Limited")
    assert bdev["assigned_rate_limits"]["rw_ios_per_sec"] == 25000
    with attach_blk(daemon.socket_path("b")) as disk:
        Load(disk).run(50)
    with attach_scsi(daemon.socket_path("s")) as disk:
        assert disk.size_bytes == 2 * MIB

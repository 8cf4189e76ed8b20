"""Where queues run, how they move, and what is counted of them. These need two cores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.crowd import Crowd, serve_many
from harness.daemon import RpcError
from harness.host import CORES, mask, restart_from_saved
from harness.load import Load
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, serve_blk, serve_new
from harness.wait import wait_until


@pytest.fixture
def daemon(start_daemon):
    assert len(CORES) == 2, "these tests need two cores"
    return start_daemon("-m", mask(CORES))


def only_controller(daemon):
    [controller] = daemon.rpc("queue_get_stats")
    return controller["ctrlr"]


def queues_of(daemon, ctrlr=CONTROLLER):
    queues = daemon.rpc("queue_get_stats", ctrlr=ctrlr)[0]["queues"]
    return sorted(queues, key=lambda queue: queue["index"])


def cores_of(daemon, ctrlr=CONTROLLER):
    return [queue["lcore"] for queue in queues_of(daemon, ctrlr)]


def reads_by_reactor(daemon, bdev):
    channels = daemon.rpc("bdev_get_iostat", name=bdev, per_channel=True)["channels"]
    return [channel["num_read_ops"] for channel in channels]


def test_queues_start_together_and_controllers_apart(daemon):
    with ExitStack() as stack:
        for path in serve_many(daemon, 2):
            stack.enter_context(attach_blk(path, queue_count=3))
        assert sorted(cores_of(daemon, f"c{n}") for n in range(2)) == [[c] * 3 for c in CORES]


@pytest.mark.parametrize("core", CORES)
def test_a_controller_keeps_to_its_cpumask(daemon, core):
    with attach_blk(serve_blk(daemon, create_bdev(daemon), cpumask=mask([core]))):
        assert cores_of(daemon) == [core]
        for method in ("queue_move", "queue_pin"):
            with pytest.raises(RpcError, match="not in the cpumask of controller"):
                daemon.rpc(method, ctrlr=CONTROLLER, queue=0, lcore=sum(CORES) - core)


def move_again_and_again(daemon, disk, bdev):
    ctrlr = only_controller(daemon)
    with Load(disk) as load:
        for _ in range(12):
            for queue in queues_of(daemon, ctrlr):
                other = sum(CORES) - queue["lcore"]
                daemon.rpc("queue_move", ctrlr=ctrlr, queue=queue["index"], lcore=other)
                load.wait_for_progress(10)
    assert all(queue["moves"] >= 12 for queue in queues_of(daemon, ctrlr))
    assert all(reads_by_reactor(daemon, bdev))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["malloc", "uring", "limited"])
def test_blk_queues_move_under_verified_io(daemon, kind, packed):
    path = serve_new(daemon, "uring" if kind == "uring" else "malloc")
    if kind == "limited":
        daemon.rpc("bdev_set_qos_limit", name=BDEV, rw_ios_per_sec=1000)
    with attach_blk(path, queue_count=2, packed=packed) as disk:
        move_again_and_again(daemon, disk, BDEV)


@pytest.mark.slow
def test_scsi_queues_move_under_verified_io(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "uring"))) as disk:
        move_again_and_again(daemon, disk, BDEV)


def test_a_pin_holds_from_before_the_guest_to_after_a_restart(daemon):
    path = serve_new(daemon)
    for queue, core in enumerate(reversed(CORES)):
        daemon.rpc("queue_pin", ctrlr=CONTROLLER, queue=queue, lcore=core)
    restart_from_saved(daemon)
    with attach_blk(path, queue_count=2) as disk:
        assert cores_of(daemon) == CORES[::-1]
        for queue in (0, 0, 1):
            disk.read(0, 512, queue)
        assert reads_by_reactor(daemon, BDEV) == [1, 2]

        with pytest.raises(RpcError, match="is pinned"):
            daemon.rpc("queue_move", ctrlr=CONTROLLER, queue=0, lcore=CORES[0])
        daemon.rpc("queue_unpin", ctrlr=CONTROLLER, queue=0)
        daemon.rpc("queue_move", ctrlr=CONTROLLER, queue=0, lcore=CORES[0])
        daemon.rpc("queue_pin", ctrlr=CONTROLLER, queue=1, lcore=CORES[1])
        assert cores_of(daemon) == CORES
        assert [queue["pinned"] for queue in queues_of(daemon)] == [False, True]


def test_what_is_not_there_is_named(daemon):
    serve_new(daemon)
    with pytest.raises(RpcError, match="controller nobody"):
        daemon.rpc("queue_get_stats", ctrlr="nobody")
    with pytest.raises(RpcError, match="no queue 3 in use"):
        daemon.rpc("queue_move", ctrlr=CONTROLLER, queue=3, lcore=CORES[0])


@pytest.mark.slow
def test_a_stuck_move_holds_up_no_other_call(daemon):
    bdev = f"EE_{create_bdev(daemon)}"
    daemon.rpc("bdev_error_create", base_name=BDEV)
    with attach_blk(serve_blk(daemon, bdev), queue_count=2) as disk, ThreadPoolExecutor() as pool:
        daemon.rpc("bdev_error_inject_error", name=bdev, io_type="read", error_type="pending")
        stuck = disk.submit_read(0, 512)
        wait_until(lambda: queues_of(daemon)[0]["depth"] == 1)
        home = cores_of(daemon)[0]
        where = {"ctrlr": CONTROLLER, "lcore": sum(CORES) - home}
        move = pool.submit(daemon.rpc, "queue_move", queue=0, **where)
        daemon.rpc("queue_move", queue=1, **where)
        with pytest.raises(RpcError, match="has not moved"):
            move.result()
        disk.write(0, bytes(512), queue=0)
        assert cores_of(daemon) == [home, where["lcore"]]
        daemon.rpc("bdev_error_resume_pending", name=bdev)
        stuck.wait()


def test_a_controller_that_saturates_its_reactor_gets_both(daemon):
    with Crowd(daemon, [serve_new(daemon)], "--queues", 2, "-q", 64, "-o", "512K") as guest:
        guest.wait_for_requests()
        wait_until(lambda: sorted(cores_of(daemon)) == CORES, "the queues to part")
        before = reads_by_reactor(daemon, BDEV)

        def both_have_worked():
            now = reads_by_reactor(daemon, BDEV)
            return all(count > earlier + 2000 for count, earlier in zip(now, before, strict=True))

        wait_until(both_have_worked)
        guest.rest()
        assert sum(queue["moves"] for queue in queues_of(daemon)) == 1


@pytest.mark.slow
def test_queues_gather_when_the_load_falls(daemon):
    with Crowd(daemon, [serve_new(daemon)], "--queues", 2, "-q", 64, "-o", "512K") as guest:
        guest.wait_for_requests()
        wait_until(lambda: sorted(cores_of(daemon)) == CORES, "the queues to part")
        guest.rest()
        [home] = [queue["lcore"] for queue in queues_of(daemon) if not queue["moves"]]
        wait_until(lambda: cores_of(daemon) == [home, home], "the queues to gather")


def all_asleep(daemon):
    return all(each["in_interrupt"] for each in daemon.rpc("framework_get_reactors")["reactors"])


def test_a_controller_can_be_polled_whether_that_pays_or_not(daemon):
    path = serve_new(daemon)
    daemon.rpc("queue_set_polling", ctrlr=CONTROLLER, poll_us=60_000_000)
    restart_from_saved(daemon)
    assert daemon.rpc("queue_get_stats")[0]["poll_us"] == 60_000_000
    with attach_blk(path) as disk:
        disk.read(0, 512)
        for _ in range(20):
            assert not all_asleep(daemon)
            disk.read(0, 512)
        assert queues_of(daemon)[0]["kicks"] <= 1

        daemon.rpc("queue_set_polling", ctrlr=CONTROLLER, poll_us=0)
        wait_until(lambda: all_asleep(daemon))
        disk.read(0, 512)


def test_kicks_and_interrupts_are_counted(daemon):
    with attach_blk(serve_new(daemon), queue_count=2, event_idx=False) as disk:
        for _ in range(5):
            wait_until(lambda: all_asleep(daemon))
            disk.read(0, 512, queue=1)
        wait_until(lambda: queues_of(daemon)[1]["depth"] == 0)
        silent, used = daemon.rpc("vhost_get_controllers")[0]["queues"]
        assert (used["requests"], used["kicks"], used["interrupts"]) == (5, 5, 5)
        assert (silent["requests"], silent["kicks"], silent["interrupts"]) == (0, 0, 0)

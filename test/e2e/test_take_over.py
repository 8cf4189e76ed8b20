"""A successor takes over from a running daemon, and vhost-user's front ends notice nothing."""

import fcntl
import os
import re
import select
import signal
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import pytest

from harness.blk import attach_blk
from harness.daemon import receive_json, send_call
from harness.disk import DiskError
from harness.fabric import attach as attach_remote
from harness.load import Load
from harness.nvme_host import add_namespace, serve_nvme
from harness.nvme_tcp_host import serve_tcp
from harness.orders import CloudHypervisor, Firecracker, Libblkio, Qemu, Qemu11
from harness.serving import BDEV, bdevs_by_name, create_bdev, image_path, iostat, serve_blk
from harness.survival import (
    STATE_FILE,
    TWO_REACTORS,
    attach,
    controller_info,
    crash,
    delay,
    saved_calls,
    serve,
)
from harness.take_over import fail_at, take_over_through_relay
from harness.vhost_user import ProtocolFeature
from harness.wait import TIMEOUT_S, wait_until


def serve_file(daemon, protocol="blk"):
    return serve(daemon, protocol, create_bdev(daemon, "uring"))


def configuration(daemon):
    names = [each["subsystem"] for each in daemon.rpc("framework_get_subsystems")]
    return {name: daemon.rpc("framework_get_config", name=name) for name in names}


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_a_load_goes_on(start_daemon, protocol, packed):
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    with attach(protocol, serve_file(daemon, protocol), packed=packed) as disk, Load(disk) as load:
        before = configuration(daemon), saved_calls(daemon)
        for _ in range(3):
            load.wait_for_progress()
            daemon.take_over()
        load.wait_for_progress()
    assert (configuration(daemon), saved_calls(daemon)) == before
    assert "warning" not in daemon.log
    assert "error" not in daemon.log


@pytest.mark.parametrize("order", [Qemu, CloudHypervisor, Firecracker, Libblkio])
def test_each_front_ends_order_of_messages_passes(daemon, order):
    with attach_blk(serve_file(daemon), order, first_index=0xFFC0) as disk, Load(disk) as load:
        load.wait_for_progress()
        daemon.take_over()
        load.wait_for_progress()


def test_a_packed_ring_needs_no_records(daemon):
    options = {"declined": ProtocolFeature.INFLIGHT_SHMFD, "packed": True}
    with attach_blk(serve_file(daemon), **options) as disk, Load(disk) as load:
        for _ in range(2):
            load.wait_for_progress()
            daemon.take_over()
        load.wait_for_progress()


def test_the_records_still_serve_for_a_crash(start_daemon, packed):
    daemon = start_daemon(*STATE_FILE)
    with attach_blk(serve_file(daemon), Qemu11, packed=packed) as disk, Load(disk) as load:
        load.wait_for_progress()
        daemon.take_over()
        crash(daemon)
        disk.front_end.reconnect()
        load.wait_for_progress()


def test_a_guest_that_is_stopped_or_rebooting_goes_on(daemon, packed):
    with attach_blk(serve_file(daemon), Qemu11, packed=packed) as disk:
        disk.write(0, b"a" * 512)
        disk.front_end.enable_queue(disk.queues[0], False)
        request = disk.submit_read(0, 512)
        daemon.take_over()
        disk.front_end.enable_queue(disk.queues[0], True)
        request.wait()
        assert disk.result(request) == b"a" * 512
        for halt in (disk.front_end.stop, disk.front_end.reboot):
            halt()
            daemon.take_over()
            disk.front_end.start()
            assert disk.read(0, 512) == b"a" * 512


def test_a_failed_flush_is_not_forgotten(daemon):
    path = serve_file(daemon)
    os.setxattr(image_path(daemon), "user.penstock.flush_failed", b"1")
    with attach_blk(path) as disk:
        assert disk.status(disk.submit_flush())
        os.removexattr(image_path(daemon), "user.penstock.flush_failed")
        daemon.take_over()
        assert disk.status(disk.submit_flush())
        daemon.rpc("bdev_clear_flush_failure", name=BDEV)


def test_replies_are_as_before(daemon):
    def replies():
        controller = controller_info(daemon)
        for session in controller["sessions"]:
            del session["vid"], session["name"]  # they come from a descriptor's number
        for queue in controller["queues"]:
            del queue["kicks"]  # the last is counted again
        return iostat(daemon), daemon.rpc("bdev_get_bdevs"), controller

    with attach_blk(serve_file(daemon)) as disk:
        disk.write(0, b"x" * 512)
        disk.flush()
        disk.read(0, 512)
        before = replies()
        daemon.take_over()
        assert replies() == before


def test_a_file_passes_with_its_lock_and_needs_no_path(daemon, start_daemon):
    with attach_blk(serve_file(daemon)) as disk, image_path(daemon).open("r+b") as image:
        image_path(daemon).unlink()
        daemon.take_over()
        disk.write(0, b"kept" * 128)
        assert image.read(4) == b"kept"
        with pytest.raises(BlockingIOError):
            fcntl.lockf(image, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_front_ends_come_and_go_afterwards(daemon):
    path = serve_file(daemon)
    with attach_blk(path) as disk:
        disk.write(0, b"a" * 512)
        daemon.take_over()
    with attach_blk(path) as disk:
        assert disk.read(0, 512) == b"a" * 512
    daemon.take_over()
    with attach_blk(path) as disk:
        assert disk.read(0, 512) == b"a" * 512
    daemon.stop()
    assert not path.exists()
    assert not daemon.rpc_socket.exists()


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_a_guest_whose_disk_has_gone_gets_it_back(daemon, protocol):
    with attach(protocol, serve_file(daemon, protocol)) as disk:
        disk.write(0, b"a" * 512)
        daemon.rpc("bdev_uring_delete", name=BDEV)
        before = controller_info(daemon)["state"]
        daemon.take_over()
        assert controller_info(daemon)["state"] == before
        with pytest.raises(DiskError):
            disk.read(0, 512)
        create_bdev(daemon, "uring")
        assert disk.read(0, 512) == b"a" * 512


def test_a_pending_call_stays_pending(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_bdev(daemon, "uring")
    daemon.stop()
    away = image_path(daemon).rename(daemon.dir / "away")
    daemon.start()
    away.rename(image_path(daemon))
    daemon.take_over()
    assert daemon.rpc("bdev_get_bdevs") == []
    assert daemon.rpc("framework_retry_state") == []
    assert len(daemon.rpc("bdev_get_bdevs")) == 1


def test_the_successor_keeps_the_state_file_and_the_pid_file(start_daemon):
    daemon = start_daemon(*STATE_FILE, "-f", "pid")
    daemon.take_over()
    create_bdev(daemon, "uring")
    assert "bdev_uring_create" in [call["method"] for call in saved_calls(daemon)]
    assert int((daemon.dir / "pid").read_text()) == daemon.pid
    with (daemon.dir / "state.json.lock").open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_successor_can_have_other_cores_and_a_first_state_file(daemon):
    with attach_blk(serve_file(daemon)) as disk, Load(disk) as load:
        daemon.take_over(*TWO_REACTORS, *STATE_FILE)
        load.wait_for_progress()
    assert len(daemon.rpc("framework_get_reactors")["reactors"]) == 2
    wait_until((daemon.dir / "state.json").exists, "the state file")


def test_clients_stay_connected(daemon):
    with socket.socket(socket.AF_UNIX) as idle, socket.socket(socket.AF_UNIX) as waiting:
        for client in (idle, waiting):
            client.settimeout(TIMEOUT_S)
            client.connect(str(daemon.rpc_socket))
        send_call(waiting, "bdev_get_bdevs", {"name": BDEV, "timeout": 600_000})
        daemon.rpc("framework_wait_init")
        daemon.take_over()
        daemon.take_over()
        send_call(idle, "bdev_get_bdevs", {})
        assert receive_json(idle)["result"] == []
        create_bdev(daemon, "uring")
        assert receive_json(waiting)["result"][0]["name"] == BDEV


def test_a_call_that_comes_meanwhile_is_made_once_by_the_successor(daemon):
    create_bdev(daemon, "uring")
    with socket.socket(socket.AF_UNIX) as client:

        def meddle(message, _):
            if message.word == "objects":
                send_call(client, "vhost_create_blk_controller", {"ctrlr": "c", "dev_name": BDEV})

        client.settimeout(TIMEOUT_S)
        client.connect(str(daemon.rpc_socket))
        assert take_over_through_relay(daemon, meddle) is None
        assert receive_json(client)["result"] is True
    assert controller_info(daemon, "c")["state"] == "listening"


@pytest.mark.parametrize("step", ["objects", "connections"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_further_calls_of_a_client_that_leaves_meanwhile_are_made(daemon, step, fails):
    disk = {"name": "late", "num_blocks": 8, "block_size": 512}
    with socket.socket(socket.AF_UNIX) as client:

        def meddle(message, successor):
            if message.word == step:
                send_call(client, "bdev_null_create", disk)
                client.close()
            elif message.word == "requests" and fails:
                successor.kill()
                successor.wait()

        client.connect(str(daemon.rpc_socket))
        send_call(client, "bdev_get_bdevs", {"name": BDEV, "timeout": 600_000})
        daemon.rpc("framework_wait_init")
        assert bool(take_over_through_relay(daemon, meddle)) == fails
    create_bdev(daemon, "uring")
    wait_until(lambda: "late" in bdevs_by_name(daemon), "the second call to be made")


@pytest.mark.slow
def test_what_a_running_call_makes_passes_at_the_first_attempt(daemon):
    base = delay(daemon, create_bdev(daemon, "uring", size=64 << 20), 0, 100_000)
    with socket.socket(socket.AF_UNIX) as client:

        def meddle(message, _):
            if message.word == "hello":
                send_call(client, "bdev_lvol_create_lvstore", {"bdev_name": base, "lvs_name": "s"})
                daemon.rpc("framework_wait_init")

        client.settimeout(TIMEOUT_S)
        client.connect(str(daemon.rpc_socket))
        assert take_over_through_relay(daemon, meddle) is None, daemon.log
        assert receive_json(client)["result"] == daemon.rpc("bdev_lvol_get_lvstores")[0]["uuid"]


def test_a_controller_still_outlasts_the_daemons_own_disk_on_it(start_daemon):
    daemon = start_daemon()
    path = serve_blk(daemon, create_bdev(daemon, "uring", size=64 << 20))
    link = {"trtype": "user", "traddr": str(path), "dev_type": "blk"}
    daemon.rpc("bdev_virtio_attach_controller", name="own", **link)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="own", lvs_name="s")
    for _ in range(2):
        daemon.take_over()
    daemon.stop()
    assert "warning" not in daemon.log
    assert "error" not in daemon.log


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["virtio", "tcp", "vfio-user"])
def test_a_busy_disk_that_the_daemon_itself_serves_is_refused_by_name(daemon, kind):
    base = delay(daemon, create_bdev(daemon), 0, 100_000_000)
    if kind == "virtio":
        link = {"trtype": "user", "traddr": str(serve_blk(daemon, base, "back")), "dev_type": "blk"}
        [own] = daemon.rpc("bdev_virtio_attach_controller", name="own", **link)
    elif kind == "tcp":
        [own] = attach_remote(daemon, serve_tcp(daemon, base))
    else:
        link = {"trtype": "VFIOUSER", "traddr": str(serve_nvme(daemon).parent)}
        add_namespace(daemon, base, uuid=str(uuid4()))
        [own] = daemon.rpc("bdev_nvme_attach_controller", name="own", **link)
    with attach_blk(serve_blk(daemon, own)) as disk:
        daemon.take_over()
        disk.read(0, 512)
        words = []

        def write_at_the_last_moment(said, _):
            words.append(said.word)
            if words[-2:] == ["connections", "next"]:
                disk.submit_write(0, bytes(512))
                disk.read(4096, 512)  # so the write has been taken

        for refusals in 1, 2:
            words.clear()
            assert take_over_through_relay(daemon, write_at_the_last_moment, pause_ms=30_000)
            assert daemon.log.count(f"bdev {own} is busy, and its back end is this") >= refusals
        assert "objects" not in words
        daemon.kill()


def test_reactors_that_always_poll_leave_the_cores_to_each_other_meanwhile(start_daemon):
    daemon = start_daemon("--poll-always")

    def sleeps(pid):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if "(reactor_" in (status := (thread / "stat").read_text()):
                    return ") S " in status
        return False

    def meddle(message, successor):
        if message.word == "objects":
            wait_until(lambda: sleeps(daemon.pid) and sleeps(successor.pid), "both to sleep")

    def polls():
        thread = daemon.rpc("framework_get_reactors")["reactors"][0]["tid"]
        status = Path(f"/proc/{thread}/status")
        before = re.findall(r"^voluntary.*", status.read_text(), re.MULTILINE)
        for _ in range(10):
            daemon.rpc("framework_get_reactors")
        return re.findall(r"^voluntary.*", status.read_text(), re.MULTILINE) == before

    assert take_over_through_relay(daemon, meddle) is None
    wait_until(polls, "the successor to poll")
    fail_at(daemon, "objects")
    wait_until(polls, "it to poll again")


def test_a_front_end_can_connect_while_the_successor_prepares(daemon):
    path, disks = serve_file(daemon), []
    with ExitStack() as stack:

        def meddle(message, _):
            if message.word == "objects":
                disks.append(stack.enter_context(attach_blk(path)))

        assert take_over_through_relay(daemon, meddle) is None
        Load(disks[0]).run(100)


def test_the_service_manager_learns_of_each_new_main_process(new_daemon, monkeypatch):
    daemon = new_daemon()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(daemon.dir / "notify"))
        manager.settimeout(TIMEOUT_S)
        monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
        daemon.start()
        assert manager.recv(100) == b"READY=1"
        monkeypatch.delenv("NOTIFY_SOCKET")  # as for a reload's command
        for _ in range(2):
            daemon.take_over()
            assert manager.recv(100) == f"MAINPID={daemon.pid}".encode()


def test_with_detach_the_command_returns_once_it_serves(start_daemon):
    daemon = start_daemon("-f", "pid")
    path = serve_file(daemon)
    assert daemon.spawn_successor("--detach").wait(TIMEOUT_S) == 0
    process = os.pidfd_open(int((daemon.dir / "pid").read_text()))
    try:
        assert daemon.wait() == 0
        with attach_blk(path) as disk:
            disk.flush()
    finally:
        signal.pidfd_send_signal(process, signal.SIGTERM)
        select.select([process], [], [], TIMEOUT_S)
        os.close(process)


def descriptors(daemon):
    kinds = Counter()
    for link in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            kinds[re.sub(r":\[\d+\]$", "", str(link.readlink()))] += 1
    return kinds


def footprint(daemon):
    process = Path(f"/proc/{daemon.pid}")
    shared = [line for line in (process / "maps").read_text().splitlines() if "/memfd:" in line]
    children = [task.read_text() for task in process.glob("task/*/children")]
    return descriptors(daemon) + Counter(maps=len(shared), children=len("".join(children).split()))


@pytest.mark.slow
def test_nothing_builds_up(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    store = daemon.rpc(
        "bdev_lvol_create_lvstore",
        bdev_name=create_bdev(daemon, "uring", "base", size=64 << 20),
        lvs_name="pool",
    )
    volume = daemon.rpc(
        "bdev_lvol_create", uuid=store, lvol_name="v", size_in_mib=8, thin_provision=True
    )
    scsi = serve(daemon, "scsi", create_bdev(daemon, "malloc", "ram"), "scsi")
    with attach_blk(serve_blk(daemon, volume)) as blk, attach("scsi", scsi) as disk:
        with Load(blk) as one, Load(disk) as other:
            one.wait_for_progress()
            other.wait_for_progress()
            first = footprint(daemon)  # perhaps with a file that is open for a moment
            for _ in range(int(os.environ.get("PENSTOCK_TAKE_OVERS", "20"))):
                daemon.take_over()
            one.wait_for_progress()
            other.wait_for_progress()
        wait_until(lambda: footprint(daemon) <= first, f"the footprint to be {first} again")

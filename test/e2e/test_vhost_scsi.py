"""The virtio-scsi controller: its queues, its targets and its methods."""

import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.daemon import RpcError
from harness.layout import INDIRECT, PLAIN, Layout, cut_at, merged, pieces_of
from harness.load import Load
from harness.locks import is_locked
from harness.scsi import (
    CONTROL_QUEUE,
    HEADER,
    RESPONSE,
    TEST_UNIT_READY,
    Function,
    Response,
    ScsiDisk,
    add_target,
    address,
    attach_scsi,
    block_cdb,
    event_of,
    outcome_of,
    remove_target,
    serve_scsi,
)
from harness.serving import BDEV, CONTROLLER, DISK_BYTES, create_bdev, image_path
from harness.wait import wait_until

TRANSPORT_RESET, PARAM_CHANGE = 1, 3
RESCAN, REMOVED, CAPACITY_CHANGED = 1, 2, 0x092A
BLOCK = bytes(range(256)) * 2


def controller(daemon):
    return daemon.rpc("vhost_get_controllers", name=CONTROLLER)[0]


def targets(daemon):
    listed = controller(daemon)["backend_specific"]["scsi"]
    return {each["scsi_dev_num"]: each["luns"][0]["bdev_name"] for each in listed}


def grow(daemon, name=BDEV):
    os.truncate(image_path(daemon, name), 2 * DISK_BYTES)
    daemon.rpc("bdev_uring_rescan", name=name)


@pytest.fixture
def stuck(daemon):
    """Target 0, whose next write is held until release(), beside a sound target 1."""
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, name="Slow"))
    with attach_scsi(serve_scsi(daemon, "EE_Slow", create_bdev(daemon)), queue_count=2) as disk:
        daemon.rpc("bdev_error_inject_error", name="EE_Slow", io_type="write", error_type="pending")
        yield disk


def release(daemon):
    daemon.rpc("bdev_error_resume_pending", name="EE_Slow")


@pytest.mark.parametrize("block_bytes", [512, 4096])
def test_load_verifies(daemon, packed, block_bytes):
    path = serve_scsi(daemon, create_bdev(daemon, "uring", block_bytes=block_bytes))
    with attach_scsi(path, packed=packed, queue_count=3) as disk:
        load = Load(disk)
        load.run(300)
    assert image_path(daemon).read_bytes()[: load.size] == load.model


def test_any_layout(daemon):
    layouts = [PLAIN, INDIRECT, Layout(merged), Layout(pieces_of(11), 1, True), Layout(cut_at(52))]
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:
        for lba, layout in enumerate(layouts):
            write = disk.submit(block_cdb(0x2A, lba, 1), data=BLOCK, layout=layout)
            read = disk.submit(block_cdb(0x28, lba, 1), read_bytes=600, layout=layout)
            assert outcome_of(write).good
            assert (outcome_of(read).data, outcome_of(read).residual) == (BLOCK, 88)
            assert (write.written_bytes, read.written_bytes) == (108, 108 + 512)
            assert disk.command(b"\xff", layout=layout).sense == 0x052000


@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_scattered_data(daemon, packed, indirect):
    scattered = Layout(pieces_of(512), indirect=indirect)
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon)), packed=packed) as disk:
        for blocks in (2, 3, 64):
            first, second = os.urandom(blocks * 512), os.urandom(blocks * 512)
            disk.write(0, first, layout=scattered)
            assert disk.read(0, len(first)) == first
            disk.write(0, second)
            assert disk.read(0, len(second), layout=scattered) == second
        short = disk.command(block_cdb(0x28, 0, 3), read_bytes=4000, layout=scattered)
        assert (short.data, short.residual) == (second[:1536], 4000 - 1536)


def test_malformed_requests_fail_alone(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:
        queue, control = disk.queues[0], disk.front_end.queues[CONTROL_QUEUE]
        header = HEADER.pack(address(0), 0, block_cdb(0x2A, 0, 1))
        for readable, writable in [
            ([header[:-1]], [RESPONSE.size]),
            ([header, BLOCK], [RESPONSE.size - 1]),
            ([header, BLOCK], [RESPONSE.size, 512]),
            ([], [RESPONSE.size]),
        ]:
            assert queue.submit(readable, writable).wait().reply[11] == Response.FAILURE
        assert queue.submit([header, BLOCK], []).wait().written_bytes == 0
        for request in (b"\0", bytes(23), b"\x09" + bytes(23)):
            assert control.submit([request], [1]).wait().reply[0] == Response.FAILURE
        assert disk.read(0, 512) == bytes(512)


def test_a_load_survives_kills(daemon, packed):
    path = serve_scsi(daemon, create_bdev(daemon, "uring"))
    with attach_scsi(path, packed=packed) as disk, Load(disk, depth=32) as load:
        for _ in range(2):
            load.wait_for_progress()
            daemon.kill()
            daemon.start()
            serve_scsi(daemon, create_bdev(daemon, "uring"))
            disk.front_end.reconnect()
        load.wait_for_progress()


def test_events_wait_for_buffers_and_keep_their_order(daemon, packed):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "uring")), packed=packed) as disk:
        waiting = disk.offer_event_buffer()
        # A drain must not wait for that buffer.
        disk.front_end.stop()
        disk.front_end.start()
        add_target(daemon, create_bdev(daemon, name="Other"), 255)
        assert event_of(waiting) == (TRANSPORT_RESET, 255, RESCAN)
        assert ScsiDisk(disk.front_end, 255).size_bytes == DISK_BYTES

        grow(daemon)
        remove_target(daemon, 255)
        add_target(daemon, "Other", 255)
        assert [event_of(disk.offer_event_buffer()) for _ in range(3)] == [
            (PARAM_CHANGE, 0, CAPACITY_CHANGED),
            (TRANSPORT_RESET, 255, REMOVED),
            (TRANSPORT_RESET, 255, RESCAN),
        ]
        assert disk.read_capacity() == (2 * DISK_BYTES, 512)
        assert disk.attentions == [0x062A09]
        disk.write(2 * DISK_BYTES - 512, BLOCK)


def test_events_need_their_feature(daemon):
    with attach_scsi(serve_scsi(daemon), device_features=0) as disk:
        add_target(daemon, create_bdev(daemon))
        assert event_of(disk.offer_event_buffer()) == (0, 0, 0)


def test_a_bdev_takes_its_target_with_it(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:
        daemon.rpc("bdev_malloc_delete", name=BDEV)
        assert event_of(disk.offer_event_buffer()) == (TRANSPORT_RESET, 0, REMOVED)
        outcome = disk.command(block_cdb(0x28, 0, 1), read_bytes=512)
        assert (outcome.response, outcome.residual) == (Response.BAD_TARGET, 512)
    assert targets(daemon) == {}


def test_removing_a_stuck_target_stalls_no_other(daemon, stuck):
    write = stuck.submit_write(0, BLOCK)
    stuck.read(0, 512)
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(remove_target, daemon, 0)
        wait_until(lambda: 0 not in targets(daemon), "the target to leave")
        Load(ScsiDisk(stuck.front_end, 1), queues=[1]).run(50)
        assert add_target(daemon, BDEV) == 0
        assert not removal.done()
        assert not write.done
        release(daemon)
        removal.result()
    assert outcome_of(write).good


@pytest.mark.parametrize("function", [Function.ABORT_TASK, Function.LUN_RESET])
def test_management_waits_for_earlier_commands(daemon, stuck, function):
    """Even for one that is still in its ring, with no kick."""
    write = stuck.submit(block_cdb(0x2A, 0, 1), data=BLOCK, kick=False)
    management = stuck.submit_management(function)
    wait_until(
        lambda: controller(daemon)["sessions"][0]["inflight_task_cnt"] == 2, "both to be fetched"
    )
    Load(ScsiDisk(stuck.front_end, 1), queues=[1]).run(50)
    assert not management.done
    release(daemon)
    assert management.wait().reply[0] == Response.OK
    stuck.queues[0].reap()
    assert write.done
    assert stuck.read(0, 512) == BLOCK
    assert stuck.attentions == ([0x062903] if function == Function.LUN_RESET else [])


def test_resets_and_stops_under_load(start_daemon):
    daemon = start_daemon("-m", str(sorted(os.sched_getaffinity(0))[:2]).replace(" ", ""))
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "uring")), queue_count=4) as disk:
        with Load(disk) as load:
            for count in range(5):
                load.wait_for_progress(40)
                reset = disk.submit_management(Function.LUN_RESET)
                disk.front_end.stop()
                disk.front_end.start()
                assert reset.wait().reply[0] == Response.OK
                wait_until(lambda count=count: len(disk.attentions) > count, "the attention")
        assert disk.attentions == [0x062903] * 5


def test_management_responses(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:
        assert ScsiDisk(disk.front_end, 1).manage(Function.LUN_RESET) == Response.BAD_TARGET
        assert disk.manage(Function.LUN_RESET, lun=1) == Response.INCORRECT_LUN
        assert disk.manage(Function.CLEAR_ACA) == disk.manage(8) == Response.FUNCTION_REJECTED
        flood = [disk.submit_management(Function.QUERY_TASK) for _ in range(60)]
        assert {request.wait().reply[0] for request in flood} == {Response.OK}
        assert disk.command(TEST_UNIT_READY).good
        assert disk.manage(Function.NEXUS_RESET) == Response.OK
        assert disk.command(TEST_UNIT_READY).sense == 0x062907
        query = struct.pack("<I8sI", 1, address(0), 0xFF)
        assert disk.front_end.queues[CONTROL_QUEUE].submit([query], [5]).wait().reply == bytes(5)


def test_images_are_locked_while_the_guest_runs(daemon):
    def locked():
        return [is_locked(image_path(daemon, name)) for name in (BDEV, "Hot")]

    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "uring"))) as disk:
        add_target(daemon, create_bdev(daemon, "uring", "Hot"))
        assert locked() == [True, True]
        disk.front_end.stop()
        assert locked() == [False, False]
        disk.front_end.start()
        remove_target(daemon, 0)
        assert locked() == [False, True]


def test_there_are_256_targets(daemon):
    serve_scsi(daemon, *[create_bdev(daemon, "null")] * 256)
    assert list(targets(daemon)) == list(range(256))
    with pytest.raises(RpcError, match="all 256 targets"):
        add_target(daemon, BDEV)
    remove_target(daemon, 7)
    assert add_target(daemon, BDEV) == 7
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    daemon.rpc("bdev_null_delete", name=BDEV)


def test_refusals_change_nothing(daemon):
    serve_scsi(daemon, create_bdev(daemon))
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=BDEV)
    create_bdev(daemon, "split", "Claimed")
    for call, words in [
        (lambda: serve_scsi(daemon), "File exists"),
        (lambda: add_target(daemon, BDEV, 0), "File exists: target 0"),
        (lambda: add_target(daemon, BDEV, 256), "0 to 255"),
        (lambda: add_target(daemon, "Missing"), "Missing"),
        (lambda: add_target(daemon, "Claimed"), "claimed"),
        (lambda: add_target(daemon, BDEV, controller="blk"), "another kind"),
        (lambda: remove_target(daemon, 1), "no target 1"),
        (lambda: remove_target(daemon, -1), "scsi_target_num"),
        (lambda: daemon.rpc("vhost_start_scsi_controller", ctrlr="none"), "No such device"),
    ]:
        with pytest.raises(RpcError, match=words) as refusal:
            call()
        assert refusal.value.code == -32602
    assert controller(daemon)["backend_specific"]["scsi"] == [
        {"scsi_dev_num": 0, "id": 0, "target_name": "Target 0", "serial": BDEV,
         "luns": [{"id": 0, "bdev_name": BDEV}]}
    ]  # fmt: skip


def test_delay_and_targets_are_saved(daemon):
    def saved():
        return [
            {"subsystem": name, "config": daemon.rpc("framework_get_config", name=name)}
            for name in ("bdev", "vhost_scsi")
        ]

    path, delayed = serve_scsi(daemon, delay=True), serve_scsi(daemon, controller="d", delay=True)
    add_target(daemon, create_bdev(daemon), 9)
    assert not path.exists()
    for _ in range(2):
        daemon.rpc("vhost_start_scsi_controller", ctrlr=CONTROLLER)
    before, config = saved(), daemon.dir / "config.json"
    config.write_text(json.dumps({"subsystems": before}))
    daemon.restart("-c", config)
    assert saved() == before
    assert not delayed.exists()
    with attach_scsi(path, target=9) as disk:
        assert disk.size_bytes == DISK_BYTES

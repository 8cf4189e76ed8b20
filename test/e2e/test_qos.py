"""Rate limits. A slow machine can only lower a rate, so these check that none is exceeded.

scripts/bench.py measures how closely the limits are reached.
"""

import time
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import CORES, mask, restart_from_saved
from harness.layout import Layout
from harness.load import Load
from harness.memory import KIB, MIB
from harness.scsi import TEST_UNIT_READY, ScsiDisk, attach_scsi, serve_scsi
from harness.serving import BDEV, create_bdev, iostat, serve_blk, serve_new
from harness.wait import wait_until

SLACK_S = 0.012
BATCH = 32  # the most requests that a queue takes at once
NO_LIMITS = dict.fromkeys(
    ["rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"], 0
)


def limit(daemon, name=BDEV, **limits):
    daemon.rpc("bdev_set_qos_limit", name=name, **limits)


def limits_of(daemon, name=BDEV):
    return daemon.rpc("bdev_get_bdevs", name=name)[0]["assigned_rate_limits"]


def seconds_for(submit, disks, count):
    """Submits `count` requests to each disk at once, and waits for them."""
    began = time.monotonic()
    for disk, request in [(disk, submit(disk)) for _ in range(count) for disk in disks]:
        disk.result(request)
    return time.monotonic() - began


def read_4k(disk):
    return disk.submit_read(0, 4 * KIB)


def show_fetched(disk):
    """Sends a request that no limit counts, whose answer shows that all before it are fetched."""
    if isinstance(disk, ScsiDisk):
        disk.command(TEST_UNIT_READY)
    else:
        disk.serial()


def hold_for_minutes(daemon, disk, name=BDEV):
    """Returns reads that the limit would take two minutes over."""
    limit(daemon, name, r_mbytes_per_sec=1, rw_ios_per_sec=1)
    requests = [disk.submit_read(0, 512, layout=Layout(indirect=True)) for _ in range(120)]
    disk.result(requests[0])
    show_fetched(disk)
    assert not requests[-1].done
    return requests


def test_limits_are_shown_and_changed_one_at_a_time(daemon):
    create_bdev(daemon)
    assert limits_of(daemon) == NO_LIMITS
    limit(daemon, rw_ios_per_sec=1500, r_mbytes_per_sec=3)
    limit(daemon, w_mbytes_per_sec=7, r_mbytes_per_sec=0)
    assert limits_of(daemon) == NO_LIMITS | {"rw_ios_per_sec": 1500, "w_mbytes_per_sec": 7}


@pytest.mark.parametrize(
    ("method", "params", "code", "text"),
    [
        ("bdev_set_qos_limit", {"name": BDEV}, -22, "No rate limits specified"),
        ("bdev_set_qos_limit", {"name": "x", "rw_ios_per_sec": 1}, -19, "No such device"),
        ("bdev_set_qos_limit", {"name": BDEV, "r_mbytes_per_sec": 1 << 50}, -32602, "r_mbytes"),
        ("bdev_set_qos_limit", {"name": BDEV, "rw_ios_per_sec": 1, "group": "x"}, -2, "group x"),
        ("bdev_set_qos_group", {"name": ""}, -22, "empty"),
        ("bdev_delete_qos_group", {"name": "x"}, -2, "group x"),
    ],
)
def test_a_refused_call_changes_nothing(daemon, method, params, code, text):
    create_bdev(daemon)
    with pytest.raises(RpcError, match=text) as refusal:
        daemon.rpc(method, **params)
    assert refusal.value.code == code
    assert limits_of(daemon) == NO_LIMITS
    assert daemon.rpc("bdev_get_qos_groups") == []


@pytest.mark.parametrize("kind", NO_LIMITS)
def test_each_limit_holds(daemon, kind):
    bdev = create_bdev(daemon)
    limit(daemon, **{kind: 64 if kind == "rw_ios_per_sec" else 2})  # before it has channels
    with attach_blk(serve_blk(daemon, bdev)) as disk:

        def submit(disk):
            if kind == "w_mbytes_per_sec":
                return disk.submit_write(0, bytes(32 * KIB))
            return disk.submit_read(0, 32 * KIB)

        assert seconds_for(submit, [disk], 17) >= 16 / 64 - SLACK_S


def test_held_reads_do_not_hold_writes(daemon):
    with attach_blk(serve_new(daemon, "null", size=64 * MIB)) as disk:
        limit(daemon, r_mbytes_per_sec=1)
        reads = [disk.submit_read(0, MIB) for _ in range(20)]
        disk.write(0, bytes(MIB))
        assert not reads[-1].done


@pytest.mark.parametrize("shared_by", ["bdev", "group", "base"])
def test_one_limit_spans_reactors(start_daemon, shared_by):
    daemon = start_daemon("-m", mask(CORES))
    create_bdev(daemon)
    if shared_by == "group":
        bdevs = [BDEV, create_bdev(daemon, name="Other")]
        daemon.rpc("bdev_set_qos_group", name="g", rw_ios_per_sec=200)
        for bdev in bdevs:
            limit(daemon, bdev, group="g")
    else:
        limit(daemon, rw_ios_per_sec=200)
        bdevs = [BDEV, BDEV]
        if shared_by == "base":
            bdevs = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)
    with ExitStack() as stack:
        disks = [
            stack.enter_context(attach_blk(serve_blk(daemon, bdev, f"c{n}", cpumask=mask([core]))))
            for n, (bdev, core) in enumerate(zip(bdevs, CORES, strict=True))
        ]
        assert seconds_for(read_4k, disks, 30) >= 59 / 200 - SLACK_S


def test_a_member_keeps_its_own_limit_and_follows_its_group(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        daemon.rpc("bdev_set_qos_group", name="g", rw_ios_per_sec=100000)
        limit(daemon, group="g", rw_ios_per_sec=100)
        assert seconds_for(read_4k, [disk], 21) >= 0.2 - SLACK_S
        limit(daemon, rw_ios_per_sec=0)
        daemon.rpc("bdev_set_qos_group", name="g", rw_ios_per_sec=100)
        assert seconds_for(read_4k, [disk], 21) >= 0.2 - SLACK_S


def test_a_group_can_be_deleted_once_it_is_empty(daemon):
    daemon.rpc("bdev_set_qos_group", name="g", r_mbytes_per_sec=5)
    for name in "ab":
        limit(daemon, create_bdev(daemon, name=name), group="g")
    assert daemon.rpc("bdev_get_qos_groups") == [
        {
            "name": "g",
            "assigned_rate_limits": NO_LIMITS | {"r_mbytes_per_sec": 5},
            "bdevs": ["a", "b"],
        }
    ]
    daemon.rpc("bdev_malloc_delete", name="a")
    with pytest.raises(RpcError, match="bdev b is in QoS group g"):
        daemon.rpc("bdev_delete_qos_group", name="g")
    limit(daemon, "b", group="")
    daemon.rpc("bdev_delete_qos_group", name="g")
    assert daemon.rpc("bdev_get_qos_groups") == []


def test_burst_credit_is_spent_and_is_not_renewed_by_a_repeated_call(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        limit(daemon, rw_ios_per_sec=1, burst_ms=200_000)
        for _ in range(200):
            disk.read(0, 512)
        limit(daemon, rw_ios_per_sec=1, burst_ms=200_000)
        more = [read_4k(disk) for _ in range(40)]
        show_fetched(disk)
        assert not more[-1].done


ENDINGS = {
    "lift": lambda daemon, disk: limit(daemon, r_mbytes_per_sec=0, rw_ios_per_sec=0),
    "raise": lambda daemon, disk: limit(daemon, rw_ios_per_sec=100000),
    "stop_ring": lambda daemon, disk: disk.front_end.stop(),
    "remove": lambda daemon, disk: daemon.rpc("bdev_malloc_delete", name=BDEV),
    "exit": lambda daemon, disk: daemon.stop(),
}


@pytest.mark.parametrize("stack", ["bare", "split", "delay"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_held_requests_delay_nothing(daemon, ending, stack):
    top = create_bdev(daemon, "split" if stack == "split" else "malloc")
    if stack == "delay":  # which passes a request on from a timer, for no known queue
        kinds = [f"{rank}_{op}_latency" for rank in ("avg", "p99") for op in ("read", "write")]
        top = daemon.rpc(
            "bdev_delay_create", base_bdev_name=BDEV, name="Slow", **dict.fromkeys(kinds, 100)
        )
    with attach_blk(serve_blk(daemon, top)) as disk:
        requests = hold_for_minutes(daemon, disk)
        ENDINGS[ending](daemon, disk)
        for request in requests:
            disk.result(request)


def test_held_commands_do_not_delay_the_removal_of_a_scsi_target(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon)), queue_size=512) as disk:
        requests = hold_for_minutes(daemon, disk)
        ctrlr = daemon.rpc("vhost_get_controllers")[0]["ctrlr"]
        daemon.rpc("vhost_scsi_controller_remove_target", ctrlr=ctrlr, scsi_target_num=0)
        for request in requests:
            disk.result(request)


@pytest.mark.slow
def test_a_drain_is_paid_for_and_frees_nobody_else(daemon):
    other_path = serve_blk(daemon, create_bdev(daemon, name="Other"), "other")
    with attach_blk(serve_new(daemon)) as disk, attach_blk(other_path) as other:
        others = hold_for_minutes(daemon, other, "Other")
        hold_for_minutes(daemon, disk)
        disk.front_end.stop()
        disk.front_end.start()
        late = read_4k(disk)
        show_fetched(disk)
        done_so_far = iostat(daemon, "Other")["num_read_ops"]
        wait_until(lambda: iostat(daemon, "Other")["num_read_ops"] > done_so_far + 1)
        assert not late.done
        assert not others[-1].done


@pytest.mark.parametrize("ending", ["lift", "raise"])
def test_resetting_again_and_again_gains_a_bounded_amount(daemon, ending):
    with attach_blk(serve_new(daemon)) as disk:

        def reset():
            disk.front_end.stop()
            disk.front_end.start()

        def fill_ring():
            return [disk.submit_read(0, 512, layout=Layout(indirect=True)) for _ in range(120)]

        limit(daemon, rw_ios_per_sec=1)
        for _ in range(2):
            requests = fill_ring()
            show_fetched(disk)
            reset()
            for request in requests:
                disk.result(request)
        requests = fill_ring()
        for _ in range(8):
            reset()
        assert iostat(daemon)["num_read_ops"] <= 2 * 120 + BATCH
        ENDINGS[ending](daemon, disk)
        for request in requests:
            disk.result(request)


def test_data_is_right_while_limits_change(daemon):
    daemon.rpc("bdev_set_qos_group", name="g")
    with attach_blk(serve_new(daemon), queue_count=2) as disk, Load(disk) as load:
        for turn in range(20):
            limit(daemon, rw_ios_per_sec=turn % 3 * 700, group="g" * (turn % 2))
            daemon.rpc("bdev_set_qos_group", name="g", w_mbytes_per_sec=turn % 5)
            load.wait_for_progress(20)


def test_limits_are_saved_and_loaded(daemon):
    create_bdev(daemon, "split")
    daemon.rpc("bdev_set_qos_group", name="g", w_mbytes_per_sec=9, burst_ms=50)
    limit(daemon, f"{BDEV}p0", group="g")
    limit(daemon, f"{BDEV}p1", rw_ios_per_sec=25000, burst_ms=2000)
    limit(daemon, rw_ios_per_sec=0)

    def state():
        bdevs = daemon.rpc("bdev_get_bdevs")
        rates = [(bdev["assigned_rate_limits"], bdev.get("qos_group")) for bdev in bdevs]
        return rates, daemon.rpc("bdev_get_qos_groups")

    before = state()
    assert before[0][2] == (NO_LIMITS | {"rw_ios_per_sec": 25000, "burst_ms": 2000}, None)
    restart_from_saved(daemon)
    assert state() == before

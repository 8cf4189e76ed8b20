"""The error and delay bdevs, through a guest's requests."""

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.memory import KIB
from harness.serving import BDEV, create_bdev, iostat, serve_blk
from harness.wait import wait_until

ERROR = f"EE_{BDEV}"
HOUR_US = 3_600_000_000
DATA = bytes(range(256)) * 4


@pytest.fixture
def disk(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    with attach_blk(serve_blk(daemon, ERROR)) as attached:
        yield attached


def inject(daemon, io_type, error_type, **params):
    daemon.rpc(
        "bdev_error_inject_error", name=ERROR, io_type=io_type, error_type=error_type, **params
    )


def create_delay(daemon, average_us, p99_us, base=BDEV):
    daemon.rpc(
        "bdev_delay_create",
        name="Slow",
        base_bdev_name=base,
        avg_read_latency=average_us,
        p99_read_latency=p99_us,
        avg_write_latency=average_us,
        p99_write_latency=p99_us,
    )


def held_write(daemon, disk):
    """A write that the daemon has fetched, as a later flush shows, and not carried out."""
    request = disk.submit_write(0, DATA)
    disk.flush()
    assert not request.done
    assert iostat(daemon)["num_write_ops"] == 0
    return request


def test_just_the_chosen_requests_fail(daemon, disk):
    inject(daemon, "write", "failure", num=2)
    for _ in range(2):
        with pytest.raises(DiskError):
            disk.write(0, DATA)
        assert disk.read(0, len(DATA)) == bytes(len(DATA))
    disk.write(0, DATA)

    inject(daemon, "flush", "failure", num=100)
    with pytest.raises(DiskError):
        disk.flush()
    inject(daemon, "clear", "failure")
    disk.flush()


def test_a_corrupt_read_leaves_the_disk_alone_and_a_corrupt_write_does_not(daemon, disk):
    corrupt = DATA[:700] + bytes([DATA[700] ^ 0x81]) + DATA[701:]
    disk.write(0, DATA)
    inject(daemon, "read", "corrupt_data", corrupt_offset=700, corrupt_value=0x81)
    assert [disk.read(0, len(DATA)) for _ in range(2)] == [corrupt, DATA]
    inject(daemon, "write", "corrupt_data", corrupt_offset=700, corrupt_value=0x81)
    disk.write(0, DATA)
    assert [disk.read(0, len(DATA)) for _ in range(2)] == [corrupt, corrupt]
    with pytest.raises(RpcError, match="corrupt_value"):
        inject(daemon, "read", "corrupt_data")


@pytest.mark.parametrize("release", ["bdev_error_resume_pending", "bdev_error_delete", "stop"])
def test_a_held_request_goes_on(daemon, disk, release):
    inject(daemon, "write", "pending")
    request = held_write(daemon, disk)
    if release == "stop":
        daemon.stop()
    else:
        daemon.rpc(release, name=ERROR)
    assert disk.result(request) == b""


def test_a_long_latency_does_not_delay_a_stop(daemon):
    create_delay(daemon, HOUR_US, HOUR_US, create_bdev(daemon))
    with attach_blk(serve_blk(daemon, "Slow")) as disk:
        request = held_write(daemon, disk)
        daemon.stop()
        assert disk.result(request) == b""


def test_a_lower_latency_frees_waiting_requests(daemon):
    create_delay(daemon, HOUR_US, HOUR_US, create_bdev(daemon))
    with attach_blk(serve_blk(daemon, "Slow")) as disk:
        request = held_write(daemon, disk)
        daemon.rpc(
            "bdev_delay_update_latency",
            delay_bdev_name="Slow",
            latency_type="avg_write",
            latency_us=1,
        )
        disk.result(request)
        assert iostat(daemon)["num_write_ops"] == 1


def test_data_survives_reordering(daemon):
    create_delay(daemon, 100, 5000, create_bdev(daemon))
    with attach_blk(serve_blk(daemon, "Slow")) as disk:
        Load(disk).run(500)
    ticks = iostat(daemon, "Slow")["max_read_latency_ticks"]
    assert ticks >= 0.0049 * daemon.rpc("bdev_get_iostat")["tick_rate"]


def test_they_come_and_go_with_their_base_and_are_saved(daemon):
    def names():
        return {bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")}

    daemon.rpc("bdev_error_create", base_name=BDEV)
    create_delay(daemon, 1, 2, ERROR)
    assert names() == set()
    create_bdev(daemon, "null")
    assert names() == {BDEV, ERROR, "Slow"}
    daemon.rpc("bdev_null_resize", name=BDEV, new_size=32)
    assert daemon.rpc("bdev_get_bdevs", name="Slow")[0]["num_blocks"] == 65536
    daemon.rpc("bdev_null_delete", name=BDEV)
    wait_until(lambda: not names(), "the stack to go")

    saved = daemon.rpc("framework_get_config", name="bdev")
    calls = [call for call in saved if call["method"].endswith("_create")]
    daemon.rpc("bdev_delay_delete", name="Slow")
    daemon.rpc("bdev_error_delete", name=ERROR)
    for call in calls:
        daemon.rpc(call["method"], **call["params"])
    create_bdev(daemon, "null")
    assert names() == {BDEV, ERROR, "Slow"}
    with pytest.raises(RpcError, match="is not a delay bdev"):
        daemon.rpc("bdev_delay_delete", name=ERROR)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :]


@pytest.mark.parametrize("op", ["read", "write"])
def test_many_requests_are_corrupted_at_once(daemon, op):
    """The error bdev below holds all but the last, which the one above must send regardless."""
    offsets = [n * len(DATA) for n in range(32)]
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    daemon.rpc("bdev_error_create", base_name=ERROR)
    top = {"name": f"EE_{ERROR}", "io_type": op, "error_type": "corrupt_data"}
    with attach_blk(serve_blk(daemon, top["name"])) as disk:
        disk.write(0, DATA * len(offsets))
        inject(daemon, op, "pending", num=len(offsets) - 1)
        daemon.rpc(
            "bdev_error_inject_error", **top, num=len(offsets), corrupt_offset=7, corrupt_value=0x81
        )
        requests = [
            disk.submit_read(at, len(DATA)) if op == "read" else disk.submit_write(at, DATA)
            for at in offsets
        ]
        last = disk.result(requests.pop())
        assert not any(request.done for request in requests)
        daemon.rpc("bdev_error_resume_pending", name=ERROR)
        results = {last} | {disk.result(request) for request in requests}
        after = {disk.read(at, len(DATA)) for at in offsets}
    assert results == {flipped(DATA, 7) if op == "read" else b""}
    assert after == {DATA if op == "read" else flipped(DATA, 7)}


@pytest.mark.parametrize("op", ["read", "write"])
def test_one_byte_of_a_large_request_is_corrupted(daemon, disk, op):
    data, at = DATA * 200, 130 * KIB + 3
    inject(daemon, op, "corrupt_data", corrupt_offset=at, corrupt_value=0x81)
    disk.write(4 * KIB, data)
    assert disk.read(4 * KIB, len(data)) == flipped(data, at)

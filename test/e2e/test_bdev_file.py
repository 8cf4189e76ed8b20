"""The file bdev, on each interface to the kernel, and when the kernel fails it."""

import errno
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness.blk import RANGE_MAY_UNMAP, Command, Status, attach_blk, pack_range
from harness.daemon import Daemon
from harness.disk import DiskError
from harness.layout import Layout, pieces_of
from harness.load import Load
from harness.locks import is_locked, try_lock
from harness.memory import KIB, MIB
from harness.scsi import attach_scsi, block_cdb, outcome_of, serve_scsi
from harness.seccomp import Filter
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, serve_blk, serve_new
from harness.wait import TIMEOUT_S, wait_until

FORBIDDEN = {"uring": [], "aio": ["io_uring_setup"], "threads": ["io_uring_setup", "io_setup"]}


class FilteredDaemon(Daemon):
    def __init__(self, engine, intercept, forbid):
        super().__init__()
        self.filter = Filter(str(self.dir / "filter"), [*FORBIDDEN[engine], *forbid], intercept)

    @property
    def command(self):
        return self.filter.launcher + super().command

    def next_call(self, name):
        return self.filter.next_call(name, TIMEOUT_S)

    def terminate(self):
        self.process.terminate()

    def engine(self):
        maps = Path(f"/proc/{self.pid}/maps").read_text()
        return "uring" if "[io_uring]" in maps else "aio" if "[aio]" in maps else "threads"


@pytest.fixture
def filtered():
    """filtered(engine, *calls) starts a daemon on that engine, whose `calls` the test answers."""
    with ExitStack() as cleanup:

        def start(engine, *intercept, forbid=()):
            daemon = FilteredDaemon(engine, intercept, forbid)
            cleanup.callback(daemon.close)
            cleanup.callback(daemon.filter.close)
            cleanup.callback(lambda: print(daemon.log))
            daemon.start()
            return daemon

        yield start


@pytest.fixture(params=["/var/tmp", "/dev/shm"], ids=["disk", "tmpfs"])
def image(request):
    with tempfile.NamedTemporaryFile(dir=request.param) as file:
        file.truncate(DISK_BYTES)
        yield Path(file.name)


def serve_image(daemon, image, **params):
    return serve_blk(
        daemon, daemon.rpc("bdev_uring_create", name=BDEV, filename=str(image), **params)
    )


@pytest.mark.parametrize("engine", FORBIDDEN)
def test_data_reaches_the_file(filtered, engine, image):
    daemon = filtered(engine)
    with attach_blk(serve_image(daemon, image)) as disk:
        assert daemon.engine() == engine
        load = Load(disk)
        load.run(500)
        data = random.randbytes(MIB)
        disk.write(4 * MIB, data, layout=Layout(pieces_of(100_001), skew_bytes=3))
        assert disk.read(4 * MIB, MIB) == data
    content = image.read_bytes()
    assert content[: load.size] == load.model
    assert content[4 * MIB : 5 * MIB] == data


@pytest.mark.parametrize("engine", FORBIDDEN)
def test_more_requests_than_a_disk_may_queue(filtered, engine, image):
    blocks = [random.randbytes(512) for _ in range(700)]
    with attach_blk(serve_image(filtered(engine), image), queue_size=1024) as disk:
        requests = [
            disk.submit(
                Command.WRITE,
                sector,
                data=block,
                layout=Layout(indirect=True),
                kick=block is blocks[-1],
            )
            for sector, block in enumerate(blocks)
        ]
        assert {disk.status(request) for request in requests} == {Status.OK}
    assert image.read_bytes().startswith(b"".join(blocks))


def test_unmap_frees_space_and_write_zeroes_keeps_it(daemon, image):
    image.write_bytes(b"x" * 4 * MIB)
    with attach_blk(serve_image(daemon, image)) as disk:
        disk.write_zeroes(512, MIB)
        assert image.stat().st_blocks * 512 >= 4 * MIB
        disk.discard(2 * MIB, MIB)
        disk.write_zeroes(3 * MIB, MIB, RANGE_MAY_UNMAP)
        assert image.stat().st_blocks * 512 < 3 * MIB
    assert image.read_bytes() == (b"x" * 512 + bytes(MIB)).ljust(2 * MIB, b"x") + bytes(2 * MIB)


def test_a_file_system_without_fallocate(filtered, image):
    daemon = filtered("uring", "fallocate")
    image.write_bytes(b"x" * 3 * MIB)
    with attach_blk(serve_image(daemon, image)) as disk:
        request = disk.submit(Command.WRITE_ZEROES, data=pack_range(512, 2 * MIB + 512))
        daemon.next_call("fallocate").answer(-errno.EOPNOTSUPP)
        disk.result(request)
    assert image.read_bytes() == (b"x" * 512 + bytes(2 * MIB + 512)).ljust(3 * MIB, b"x")


@pytest.mark.parametrize("engine", FORBIDDEN)
def test_reading_what_was_cut_off_fails(filtered, engine, image):
    daemon = filtered(engine)
    with attach_blk(serve_image(daemon, image)) as disk:
        os.truncate(image, MIB)
        for offset in (MIB - 4096, 2 * MIB):
            with pytest.raises(DiskError):
                disk.read(offset, 8192)
        assert disk.read(0, 4096) == bytes(4096)
    assert "the file has shrunk" in daemon.log


def test_an_interrupted_or_short_write_goes_on_and_a_full_disk_fails_only_one(filtered, image):
    daemon = filtered("threads", "pwritev2")
    data = random.randbytes(12 * KIB)
    with attach_blk(serve_image(daemon, image)) as disk:
        request = disk.submit_write(0, data)
        daemon.next_call("pwritev2").answer(-errno.ENOSPC)
        assert disk.status(request) == Status.IOERR
        request = disk.submit_write(0, data)
        daemon.next_call("pwritev2").answer(-errno.EINTR)
        daemon.next_call("pwritev2").answer(4096)
        daemon.next_call("pwritev2").proceed()
        disk.result(request)
        assert disk.read(0, len(data)) == bytes(4096) + data[4096:]
    assert "No space left" in daemon.log


def test_a_scsi_disk_reports_a_full_file_system_as_such(filtered):
    daemon = filtered("threads", "pwritev2")
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "aio"))) as disk:
        request = disk.submit(block_cdb(0x2A, 0, 8), data=bytes(4096))
        daemon.next_call("pwritev2").answer(-errno.ENOSPC)
        assert outcome_of(request).sense == 0x072707


def test_a_failed_flush_is_not_forgotten(filtered):
    daemon = filtered("aio", "fdatasync")
    with attach_blk(serve_new(daemon, "aio")) as disk:
        for result, status in [(0, Status.OK), (-errno.EIO, Status.IOERR), (0, Status.IOERR)]:
            request = disk.submit_flush()
            daemon.next_call("fdatasync").answer(result)
            assert disk.status(request) == status
        daemon.filter.close()
    assert "writes may be lost" in daemon.log
    daemon.terminate()
    assert daemon.wait() == 1


def flush_status(socket):
    with attach_blk(socket) as disk:
        return disk.status(disk.submit_flush())


def fail_the_hand_over(daemon, disk):
    """The guest's rings stop, as at the end of a migration, so nobody is there to be told."""
    disk.write(0, b"x" * 512)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(disk.front_end.stop)
        daemon.next_call("fdatasync").answer(-errno.EIO)
        stopping.result()


@pytest.mark.parametrize("forbid", [[], ["fsetxattr"]], ids=["attribute", "host_mark"])
@pytest.mark.parametrize("ending", ["sigterm", "sigkill", "migration", "source_deleted"])
@pytest.mark.slow
def test_a_failed_flush_reaches_the_guest_through_the_next_daemon(
    filtered, daemon, image, ending, forbid
):
    first = filtered("aio", "fdatasync", forbid=forbid)
    socket = serve_image(daemon, image)
    with attach_blk(serve_image(first, image)) as disk:
        if ending == "sigterm":
            disk.write(0, b"x" * 512)
            first.terminate()
            first.next_call("fdatasync").answer(-errno.EIO)
            status = first.wait()
        else:
            fail_the_hand_over(first, disk)
            wait_until(lambda: not is_locked(image), "the lock to go")
    if ending == "sigkill":
        first.kill()
    elif ending == "source_deleted":
        first.rpc("bdev_uring_delete", name=BDEV)
    assert [flush_status(socket) for _ in range(2)] == [Status.IOERR] * 2
    assert "an earlier writer could not flush" in daemon.log
    assert daemon.rpc("bdev_get_bdevs")[0]["driver_specific"]["uring"]["flush_failed"]
    if ending == "migration":
        first.terminate()
        status = first.wait()
    if ending in ("sigterm", "migration"):
        assert status == 1 and f"{image} could not be flushed" in first.log

    daemon.rpc("bdev_clear_flush_failure", name=BDEV)
    assert flush_status(socket) == Status.OK
    daemon.restart()
    assert flush_status(serve_image(daemon, image)) == Status.OK


def test_a_failure_is_marked_before_its_flush_is_answered(filtered, daemon, image):
    first = filtered("aio", "fdatasync", "fsetxattr")
    with attach_blk(serve_image(first, image)) as disk:
        flush = disk.submit_flush()
        first.next_call("fdatasync").answer(-errno.EIO)
        marking = first.next_call("fsetxattr")
        disk.read(0, 512)
        assert not flush.done
        marking.proceed()
        assert disk.status(flush) == Status.IOERR
        first.kill()
    assert flush_status(serve_image(daemon, image)) == Status.IOERR

    # Its guest has been told, so deleting the bdev is the operator's other way to go on.
    daemon.rpc("bdev_uring_delete", name=BDEV)
    daemon.restart()
    assert flush_status(serve_image(daemon, image)) == Status.OK


@pytest.mark.parametrize("is_shared", [False, True])
def test_clearing_a_failure_tells_the_guests_that_have_not_met_it(filtered, is_shared):
    daemon = filtered("aio", "fdatasync")
    parts = [create_bdev(daemon, "aio")] * 2
    if not is_shared:
        parts = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)
    sockets = [serve_blk(daemon, part, f"c{i}") for i, part in enumerate(parts)]

    def flush(disk, error=0):
        request = disk.submit_flush()
        daemon.next_call("fdatasync").answer(-error)
        return disk.status(request)

    with attach_blk(sockets[0]) as told, attach_blk(sockets[1]) as unaware:
        unaware.write(0, b"x" * 512)
        assert flush(told, errno.EIO) == Status.IOERR
        daemon.rpc("bdev_clear_flush_failure", name=BDEV)
        assert flush(told) == (Status.IOERR if is_shared else Status.OK)
        assert [flush(unaware), flush(unaware)] == [Status.IOERR, Status.OK]
        daemon.kill()


def test_a_failure_that_cannot_be_marked_keeps_the_lock(filtered, image):
    daemon = filtered("aio", "fdatasync", forbid=["fsetxattr", "mknodat"])
    with attach_blk(serve_image(daemon, image)) as disk:
        fail_the_hand_over(daemon, disk)
    wait_until(lambda: "stays locked" in daemon.log, "the hand-over")
    assert is_locked(image)
    daemon.rpc("bdev_clear_flush_failure", name=BDEV)
    assert not is_locked(image)


def test_a_flush_is_not_answered_by_a_sync_that_began_before_it(filtered):
    daemon = filtered("aio", "fdatasync")
    with attach_blk(serve_new(daemon, "aio")) as disk:
        first = disk.submit_flush()
        sync = daemon.next_call("fdatasync")
        later = [disk.submit_flush() for _ in range(3)]
        disk.read(0, 512)
        sync.proceed()
        disk.result(first)
        sync = daemon.next_call("fdatasync")
        assert not any(request.done for request in later)
        sync.proceed()
        for request in later:
            disk.result(request)
        daemon.kill()


def test_a_stalled_file_holds_up_no_other(filtered):
    daemon = filtered("threads", "preadv2")
    with ThreadPoolExecutor() as pool:
        # The searches for a volume store and for an array each read a new bdev twice.
        pool.submit(lambda: [daemon.next_call("preadv2").proceed() for _ in range(8)])
        other = serve_blk(daemon, create_bdev(daemon, "uring", "Other"), "other")
        first = serve_new(daemon, "uring")
    with attach_blk(first) as stalled, attach_blk(other) as disk:
        requests = [stalled.submit_read(0, 512) for _ in range(30)]
        calls = [daemon.next_call("preadv2")]
        disk.write(0, b"x" * 512)
        disk.flush()
        assert not any(request.done for request in requests)
        for _ in requests:
            (calls.pop() if calls else daemon.next_call("preadv2")).proceed()
        assert {stalled.result(request) for request in requests} == {bytes(512)}


def test_the_lock_is_held_while_any_part_is_in_use(daemon):
    create_bdev(daemon, "uring")
    parts = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)
    first, second = (serve_blk(daemon, part, part) for part in parts)
    assert not is_locked(image_path(daemon))
    with attach_blk(first) as disk:
        disk.write(0, bytes(512))
        with attach_blk(second) as brief:
            brief.write(0, bytes(512))
        daemon.rpc("vhost_delete_controller", ctrlr=parts[1])
        assert is_locked(image_path(daemon))
    wait_until(lambda: not is_locked(image_path(daemon)), "the lock to go")


def test_a_second_daemon_takes_over(start_daemon, image):
    source, destination = (serve_image(start_daemon(), image) for _ in range(2))
    with attach_blk(source) as disk:
        disk.write(0, b"x" * 512)
    with attach_blk(destination) as disk:
        assert disk.read(0, 512) == b"x" * 512


@pytest.mark.slow
def test_a_locked_file_is_not_written(daemon, image):
    socket = serve_image(daemon, image)
    with image.open("r+b") as file, ExitStack() as stack:
        assert try_lock(file)
        stack.enter_context(attach_blk(socket)).submit_write(0, b"x" * 512)
        wait_until(lambda: f"{image} is locked" in daemon.log, "the refusal")
        assert file.read(512) == bytes(512)


def test_a_read_only_file_takes_no_lock_and_no_write(daemon, image):
    with attach_blk(serve_image(daemon, image, readonly=True)) as disk:
        assert disk.read(0, 512) == bytes(512)
        assert not is_locked(image)
        with pytest.raises(DiskError):
            disk.write(0, b"x" * 512)
        disk.flush()


@pytest.mark.soak
def test_a_thousand_files_cost_a_descriptor_each(daemon):
    def descriptors():
        return len(os.listdir(f"/proc/{daemon.pid}/fd"))

    before = descriptors()
    for index in range(1000):
        name = create_bdev(daemon, "uring", f"File{index}")
        daemon.rpc("bdev_split_create", base_bdev=name, split_count=1)
    assert descriptors() - before < 1020
    assert len(os.listdir(f"/proc/{daemon.pid}/task")) < 20


def test_the_kernels_workers_may_use_the_reactors_core(filtered, image):
    """Confined to cores that guests keep busy, a flush waits for the scheduler's next tick."""
    daemon = filtered("uring")

    def workers_cores():
        disk.flush()
        with suppress(FileNotFoundError, ProcessLookupError):  # an idle worker ends
            for task in Path(f"/proc/{daemon.pid}/task").iterdir():
                if (task / "comm").read_text().startswith("iou-wrk"):
                    return os.sched_getaffinity(int(task.name))
        return None

    with attach_blk(serve_image(daemon, image)) as disk:
        (reactor,) = daemon.rpc("framework_get_reactors")["reactors"]
        assert reactor["lcore"] in wait_until(workers_cores)

"""What guests are told when a remote disk is reset under writes that were not flushed."""

import random
import socket
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.disk import DiskError
from harness.host import CORES, mask
from harness.memory import KIB, MIB
from harness.nvme_host import NQN, Host, add_listener, controllers, serve_nvme
from harness.nvme_tcp_host import HOST, TcpHost, serve_tcp
from harness.scsi import attach_scsi, outcome_of, serve_scsi
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import delay
from harness.take_over import take_over_through_relay
from harness.wait import wait_until

DATA = b"d" * 4096
NVME_FLUSH = 0


class Remote:
    """A back end on a file, and the bdev that `daemon` has on it."""

    def __init__(self, daemon, back, kind):
        self.daemon, self.back, self.kind = daemon, back, kind
        self.path = self.serve()
        self.attach()

    def attach(self):
        where = {"trtype": "user", "traddr": str(self.path), "dev_type": self.kind}
        [self.bdev] = self.daemon.rpc("bdev_virtio_attach_controller", name="V", **where)

    def serve(self):
        serve = serve_blk if self.kind == "blk" else serve_scsi
        return serve(self.back, create_bdev(self.back, "uring"))

    def restart(self, losing=None):
        """`losing` is the offset of a block that is zeros again afterwards."""
        self.back.kill()
        if losing is not None:
            with image_path(self.back).open("r+b") as image:
                image.seek(losing)
                image.write(bytes(512))
        self.back.start()
        self.serve()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("-m", mask(CORES))


@pytest.fixture(params=["blk", "scsi"])
def remote(daemon, start_daemon, request):
    return Remote(daemon, start_daemon("-m", mask(CORES)), request.param)


def test_each_guest_s_next_flush_fails_after_a_loss(daemon, remote):
    first, second = daemon.rpc("bdev_split_create", base_bdev=remote.bdev, split_count=2)
    with (
        attach_blk(serve_blk(daemon, delay(daemon, first, 0, 0)), queue_count=2) as blk,
        attach_scsi(serve_scsi(daemon, second, controller="scsi")) as scsi,
    ):
        blk.write(MIB, DATA)
        scsi.flush()  # which also ends its writing through
        for queue in (0, 1, 0):
            blk.write(queue * len(DATA), DATA, queue)
        scsi.write(0, DATA)
        remote.restart(losing=len(DATA) + 512)
        with pytest.raises(DiskError):
            blk.flush()
        assert f"bdev {remote.bdev} may have lost 4 unflushed writes" in daemon.log
        # A hardware error, since Linux would repeat the command after a medium error.
        assert outcome_of(scsi.submit_flush()).sense == 0x044400
        remote.restart()
        blk.flush()
        scsi.flush()


@pytest.mark.slow
@pytest.mark.parametrize("sharers", ["controllers", "nvme_hosts"])
def test_no_writer_of_a_shared_disk_takes_the_news_from_another(daemon, start_daemon, sharers):
    remote = Remote(daemon, start_daemon(), "blk")
    with ExitStack() as stack:
        if sharers == "controllers":
            writer = stack.enter_context(attach_blk(serve_blk(daemon, remote.bdev)))
            scsi = stack.enter_context(attach_scsi(serve_scsi(daemon, remote.bdev, controller="s")))
            flushes = [
                lambda: writer.status(writer.submit_flush()),
                lambda: outcome_of(scsi.submit_flush()).sense,
            ]
        else:
            paths = serve_nvme(daemon, remote.bdev), add_listener(daemon, "second")
            writer, other = (stack.enter_context(Host(path)).start() for path in paths)
            flushes = [
                lambda host=host: host.io.run(NVME_FLUSH, nsid=1).status for host in (writer, other)
            ]
        for first, second in (flushes, flushes[::-1]):
            writer.write(0, DATA)
            remote.restart(losing=0)
            assert (bool(first()), bool(first())) == (True, False)
            if first is flushes[1]:
                daemon.take_over()
            assert (bool(second()), bool(second()), bool(first())) == (True, False, False)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_a_loss_is_kept_for_the_writer_that_has_not_heard(daemon, start_daemon, restarts):
    remote = Remote(daemon, start_daemon(), "blk")
    with attach_blk(serve_blk(daemon, remote.bdev, "guest")) as guest:
        guest.write(0, DATA)
        with attach_blk(serve_blk(daemon, remote.bdev, "other")) as other:
            remote.restart(losing=0)
            assert other.status(other.submit_flush())
        if restarts:
            daemon.stop()
    if restarts:
        daemon.start()
        remote.attach()
    else:
        daemon.rpc("vhost_delete_controller", ctrlr="guest")
    with attach_blk(serve_blk(daemon, remote.bdev, "guest")) as guest:
        assert guest.status(guest.submit_flush())
        guest.flush()


@pytest.mark.slow
def test_a_stop_keeps_a_loss_for_the_nvme_host_that_has_not_heard(daemon, start_daemon):
    remote = Remote(daemon, start_daemon(), "blk")
    paths = serve_nvme(daemon, remote.bdev), add_listener(daemon, "second")
    with Host(paths[0]).start() as host, Host(paths[1]).start() as other:
        host.write(0, DATA)
        remote.restart(losing=0)
        assert other.io.run(NVME_FLUSH, nsid=1).status
        daemon.stop()
    daemon.start()
    remote.attach()
    with Host(serve_nvme(daemon, remote.bdev)).start() as host:
        assert [bool(host.io.run(NVME_FLUSH, nsid=1).status) for _ in range(2)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("missed", ["the loss", "the failure of its flush"])
def test_a_remote_host_that_reconnects_hears_what_it_missed(daemon, start_daemon, missed):
    remote = Remote(daemon, start_daemon(), "blk")
    address = serve_tcp(daemon, remote.bdev)
    with TcpHost(address, NQN, f"{HOST}2").start() as other:
        with TcpHost(address).start() as host:
            host.io.write(0, DATA)
            if missed != "the loss":
                remote.restart(losing=0)
                assert host.io.run(NVME_FLUSH, nsid=1).status
        wait_until(lambda: len(controllers(daemon)) == 1)
        if missed == "the loss":
            remote.restart(losing=0)
        assert other.io.run(NVME_FLUSH, nsid=1).status
        with TcpHost(address).start() as host:
            assert [bool(host.io.run(NVME_FLUSH, nsid=1).status) for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_so_does_one_that_leaves_amid_a_take_over(daemon, start_daemon):
    remote = Remote(daemon, start_daemon(), "blk")
    address = serve_tcp(daemon, remote.bdev)
    with TcpHost(address, NQN, f"{HOST}2").start() as other:
        with TcpHost(address).start() as host:
            host.io.write(0, DATA)

            def leave(message, _):
                if message.word == "connections":
                    host.admin.socket.shutdown(socket.SHUT_WR)
                    host.io.wait_for_end()

            assert take_over_through_relay(daemon, leave, pause_ms=30_000) is None
        wait_until(lambda: len(controllers(daemon)) == 1)
        remote.restart(losing=0)
        assert other.io.run(NVME_FLUSH, nsid=1).status
        with TcpHost(address).start() as host:
            assert [bool(host.io.run(NVME_FLUSH, nsid=1).status) for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_no_flush_fails_where_nothing_was_lost(daemon, remote):
    chance = random.Random(1)
    with attach_blk(serve_blk(daemon, remote.bdev), queue_count=2) as disk:
        for _ in range(2):
            for _ in range(150):
                offset, size = 512 * chance.randrange(600), 512 * chance.randint(1, 40)
                if chance.random() < 0.6:
                    disk.write(offset, chance.randbytes(size), chance.randrange(2))
                else:
                    chance.choice([disk.write_zeroes, disk.discard])(offset, size)
            remote.restart()
            disk.read(0, 512)
        disk.flush()
        assert daemon.log.count("none was lost") == 2

        remote.restart(losing=0)
        disk.flush()
        assert daemon.log.count("unflushed write") == 2


@pytest.mark.slow
def test_a_store_tells_its_guest_and_goes_on(daemon, remote):
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=remote.bdev, lvs_name="s", cluster_sz=MIB)
    daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=4, thin_provision=True)
    with attach_blk(serve_blk(daemon, "s/v")) as disk:
        disk.write(0, b"o" * len(DATA))
        disk.flush()
        disk.write(0, DATA)
        remote.restart(losing=image_path(remote.back).read_bytes().index(DATA))
        with pytest.raises(DiskError):
            disk.flush()
        disk.write(MIB, DATA)
        disk.flush()
        assert disk.read(MIB, len(DATA)) == DATA
        daemon.stop()


def test_a_stop_flushes_and_passes_an_untold_loss_to_the_next_daemon(daemon, remote):
    with attach_blk(serve_blk(daemon, remote.bdev)) as disk:
        disk.write(0, DATA)
        remote.restart(losing=0)
        disk.write(MIB, DATA)
        daemon.stop()
    assert iostat(remote.back)["num_flush_ops"] == 1
    for fails in (True, False):
        daemon.start()
        remote.attach()
        with attach_blk(serve_blk(daemon, remote.bdev)) as disk:
            assert bool(disk.status(disk.submit_flush())) == fails
        daemon.stop()


@pytest.mark.slow
def test_an_untold_loss_outlasts_daemons_that_are_killed(daemon, remote):
    def connect():
        daemon.start()
        remote.attach()
        return attach_blk(serve_blk(daemon, remote.bdev))

    with attach_blk(serve_blk(daemon, remote.bdev)) as disk:
        disk.write(0, DATA)
        remote.restart(losing=0)
        disk.read(0, 512)
        daemon.kill()
    with connect() as disk:
        disk.read(0, 512)
        daemon.kill()
    for fails in (True, False):
        with connect() as disk:
            assert bool(disk.status(disk.submit_flush())) == fails
        daemon.stop()


def test_a_stop_does_not_wait_for_a_back_end_that_has_gone(daemon, remote):
    with attach_blk(serve_blk(daemon, remote.bdev)) as disk:
        disk.write(0, DATA)
        remote.back.kill()
        daemon.stop()
    assert "its device is away with 1 unflushed write," in daemon.log


def test_a_guest_that_never_flushes_is_flushed_for(daemon, remote):
    with attach_blk(serve_blk(daemon, remote.bdev)) as disk:
        for _ in range(20):
            disk.write_zeroes(0, 16 * MIB)
        assert 1 <= iostat(remote.back)["num_flush_ops"] <= 5
        disk.write(64 * KIB, DATA)
        remote.restart(losing=64 * KIB)
        with pytest.raises(DiskError):
            disk.flush()


@pytest.mark.parametrize("occasion", ["full_record", "stop", "a_guest_flushes"])
def test_every_guest_hears_of_a_failed_flush_whoever_sent_it(daemon, start_daemon, occasion):
    back = start_daemon()
    back.rpc("bdev_error_create", base_name=create_bdev(back, "uring"))
    where = {"trtype": "user", "traddr": str(serve_blk(back, f"EE_{BDEV}")), "dev_type": "blk"}

    def connect():
        [bdev] = daemon.rpc("bdev_virtio_attach_controller", name="V", **where)
        parts = daemon.rpc("bdev_split_create", base_bdev=bdev, split_count=2)
        return [stack.enter_context(attach_blk(serve_blk(daemon, each, each))) for each in parts]

    with ExitStack() as stack:
        disks = connect()
        for disk in disks:
            disk.write(0, DATA)
        fault = {"io_type": "flush", "error_type": "failure"}
        back.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", **fault)
        if occasion == "stop":
            daemon.process.terminate()
            assert daemon.wait() == 1
            daemon.start()
            disks = connect()
        elif occasion == "full_record":
            for _ in range(20):
                disks[0].write_zeroes(0, 8 * MIB)
        for disk in disks:
            assert disk.status(disk.submit_flush())
            disk.flush()


@pytest.mark.parametrize("saves", [True, False])
def test_a_drive_loses_nothing_only_if_it_shuts_down_before_its_reset(daemon, start_daemon, saves):
    target = start_daemon()
    target.rpc("bdev_error_create", base_name=create_bdev(target, "uring"))
    folder = serve_nvme(target, f"EE_{BDEV}").parent
    daemon.rpc("bdev_nvme_attach_controller", name="N", trtype="VFIOUSER", traddr=str(folder))
    with attach_blk(serve_blk(daemon, "Nn1"), queue_count=2) as disk:
        for queue in (0, 1, 0):
            disk.write(0, DATA, queue)
        if not saves:
            fault = {"io_type": "flush", "error_type": "failure"}
            target.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", **fault)
        daemon.rpc("bdev_nvme_reset_controller", name="N")
        assert bool(disk.status(disk.submit_flush())) != saves
        disk.flush()
    assert f"{'has saved' if saves else 'may have lost'} 3 unflushed writes" in daemon.log


@pytest.mark.parametrize("kind", ["blk", "nvme"])
def test_a_flush_that_fails_in_a_stop_fails_the_stop_and_the_guest(daemon, start_daemon, kind):
    back = start_daemon()
    back.rpc("bdev_error_create", base_name=create_bdev(back, "uring"))
    if kind == "blk":
        where = {"trtype": "user", "traddr": str(serve_blk(back, f"EE_{BDEV}")), "dev_type": kind}
    else:
        where = {"trtype": "VFIOUSER", "traddr": str(serve_nvme(back, f"EE_{BDEV}").parent)}

    def connect():
        method = f"bdev_{'virtio' if kind == 'blk' else 'nvme'}_attach_controller"
        return attach_blk(serve_blk(daemon, daemon.rpc(method, name="R", **where)[0]))

    with connect() as disk:
        disk.write(0, DATA)
        fault = {"io_type": "flush", "error_type": "failure"}
        back.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", **fault)
        daemon.process.terminate()
        assert daemon.wait() == 1
    daemon.start()
    with connect() as disk:
        assert disk.status(disk.submit_flush())
        disk.flush()


def test_a_store_s_flush_that_fails_in_a_stop_reaches_its_guest(daemon, start_daemon):
    back = start_daemon()
    back.rpc("bdev_error_create", base_name=create_bdev(back, "uring"))
    where = {"trtype": "user", "traddr": str(serve_blk(back, f"EE_{BDEV}")), "dev_type": "blk"}
    daemon.rpc("bdev_virtio_attach_controller", name="V", **where)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="V", lvs_name="s", cluster_sz=MIB)
    daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=4, thin_provision=True)
    with attach_blk(serve_blk(daemon, "s/v")) as disk:
        disk.write(0, DATA)
        disk.flush()
        disk.write(0, DATA)
        fault = {"io_type": "flush", "error_type": "failure"}
        back.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", **fault)
        daemon.process.terminate()
        assert daemon.wait() == 1
    daemon.start()
    daemon.rpc("bdev_virtio_attach_controller", name="V", **where)
    daemon.rpc("bdev_wait_for_examine")
    with attach_blk(serve_blk(daemon, "s/v")) as disk:
        assert disk.status(disk.submit_flush())
        disk.flush()
    daemon.stop()

"""The NVMe driver's vfio-user transport, with a second daemon as the target."""

import os
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path
from select import select
from threading import Thread

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.load import Load
from harness.nvme_host import MODES, controllers, serve_nvme
from harness.serving import BDEV, create_bdev, image_path, serve_blk
from harness.survival import requests_in_flight
from harness.wait import wait_until


def attach(daemon, folder):
    return daemon.rpc(
        "bdev_nvme_attach_controller", name="N", trtype="VFIOUSER", traddr=str(folder)
    )


@pytest.mark.parametrize("mode", MODES)
def test_data_survives_a_reset_and_the_bdev_goes_with_its_target(daemon, start_daemon, mode):
    target = start_daemon()
    folder = serve_nvme(target, create_bdev(target, "uring"), mode=mode).parent
    assert attach(daemon, folder) == ["Nn1"]
    with attach_blk(serve_blk(daemon, "Nn1")) as disk:
        with Load(disk) as load:
            load.wait_for_progress()
            daemon.rpc("bdev_nvme_reset_controller", name="N")
            load.wait_for_progress()
        disk.write(512, b"c" * 512)
        assert image_path(target).read_bytes()[512:1024] == b"c" * 512
        assert controllers(target)[0]["doorbells"] == mode
        target.kill()
        wait_until(lambda: not daemon.rpc("bdev_get_bdevs"))


def test_absent_target_is_named(daemon):
    with pytest.raises(RpcError, match=f"cannot connect to {daemon.dir}/cntrl"):
        attach(daemon, daemon.dir)


def relay(listener, target_socket, doorbells):
    """Passes messages on, but offers `doorbells` as the file of BAR 0, and then empties it."""
    with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
        server.connect(str(target_socket))
        offered = False
        with suppress(OSError, struct.error):
            while True:
                source = select([client, server], [], [])[0][0]
                header, fds, _, _ = socket.recv_fds(source, 16, 1)
                rest = struct.unpack_from("<I", header, 4)[0] - len(header)
                message = header + (source.recv(rest, socket.MSG_WAITALL) if rest else b"")
                if source is client:
                    if offered:
                        doorbells.truncate(0)
                    socket.send_fds(server, [message], fds)
                else:
                    offered |= bool(fds)
                    socket.send_fds(client, [message], [doorbells.fileno()] * len(fds))
                for fd in fds:
                    os.close(fd)


def test_a_server_that_shrinks_its_doorbells_is_rung_by_messages(start_daemon):
    target, daemon = start_daemon(), start_daemon()
    served = serve_nvme(target, create_bdev(target), mode="mapped")
    with socket.socket(socket.AF_UNIX) as listener, open(os.memfd_create("bar"), "wb") as file:
        file.truncate(1 << 20)
        listener.bind(str(daemon.dir / "cntrl"))
        listener.listen()
        thread = Thread(target=relay, args=(listener, served, file), daemon=True)
        thread.start()
        attach(daemon, daemon.dir)
        assert os.fstat(file.fileno()).st_size == 0
        with attach_blk(serve_blk(daemon, "Nn1")) as disk:
            Load(disk).run(50)
        daemon.stop()
        thread.join()


@pytest.mark.parametrize("mode", MODES)
def test_the_reactor_sleeps_until_the_server_interrupts(daemon, start_daemon, mode):
    def pollers():
        return sum(t["active_pollers_count"] for t in daemon.rpc("thread_get_stats")["threads"])

    def signals():
        """The sum of the counts of the eventfds that the daemon has given to the server."""

        def counts(pid):
            texts = []
            for path in Path(f"/proc/{pid}/fdinfo").iterdir():
                with suppress(OSError):  # an RPC connection may close meanwhile
                    texts.append(path.read_text())
            found = re.findall(r"eventfd-count: +(\w+)\neventfd-id: (\d+)", "".join(texts))
            return {identity: int(count, 16) for count, identity in found}

        ours = counts(daemon.pid)
        return sum(ours[identity] for identity in ours.keys() & counts(target.pid).keys())

    target = start_daemon()
    held = f"EE_{BDEV}"
    target.rpc("bdev_error_create", base_name=create_bdev(target))
    attach(daemon, serve_nvme(target, held, mode=mode).parent)
    with attach_blk(serve_blk(daemon, "Nn1")) as disk:
        target.rpc("bdev_error_inject_error", name=held, io_type="read", error_type="pending")
        read = disk.submit_read(0, 512)
        wait_until(lambda: requests_in_flight(daemon), "the read to be fetched")
        wait_until(lambda: not any(pollers() for _ in range(5)), "the reactor to stop polling")
        before = signals()
        wait_until(lambda: target.rpc("bdev_error_resume_pending", name=held) and read.done)
        disk.result(read)
        wait_until(lambda: signals() > before, "an interrupt")

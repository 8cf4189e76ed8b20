"""A descriptor from a front end that takes long to close keeps no call waiting."""

import os
import signal
import socket
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness.nvme_host import serve_nvme
from harness.serving import create_bdev, serve_blk
from harness.wait import wait_until

# A whole message that is refused, and ends the connection.
BAD_MESSAGES = {"vhost": struct.pack("<3I", 1, 2, 0), "vfio": struct.pack("<2H3I", 0, 4, 16, 0, 0)}


@contextmanager
def lingering_socket():
    """Its last close() lasts until this context ends, since it has data that nobody reads."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with socket.create_connection(server.getsockname()) as sender, server.accept()[0]:
            with suppress(BlockingIOError):
                while True:
                    sender.send(bytes(65536), socket.MSG_DONTWAIT)
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            yield sender


def is_stopped(daemon):
    return Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.mark.parametrize("place", ["stray", "excess", "unread"])
@pytest.mark.parametrize("protocol", BAD_MESSAGES)
def test_a_socket_that_lingers(daemon, protocol, place):
    path = (serve_blk if protocol == "vhost" else serve_nvme)(daemon, create_bdev(daemon))
    with socket.socket(socket.AF_UNIX) as connection, lingering_socket() as slow:
        os.kill(daemon.pid, signal.SIGSTOP)  # so that its close is the last
        try:
            wait_until(lambda: is_stopped(daemon), "the daemon to stop")
            connection.connect(str(path))
            if place == "unread":
                connection.sendall(BAD_MESSAGES[protocol])
            fds = [connection.fileno()] * (99 if place == "excess" else 0) + [slow.fileno()]
            socket.send_fds(connection, [BAD_MESSAGES[protocol]], fds)
            slow.close()
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        for _ in range(20):
            assert daemon.rpc("bdev_get_bdevs")
    wait_until(lambda: "dropped the" in daemon.log, "the connection to end")

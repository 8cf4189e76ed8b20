"""A descriptor from a front end that takes long to close keeps no call waiting."""

import socket
import struct

import pytest

from harness.host import lingering_socket
from harness.nvme_host import serve_nvme
from harness.serving import create_bdev, serve_blk
from harness.wait import wait_until

# A whole message that is refused, and ends the connection.
BAD_MESSAGES = {"vhost": struct.pack("<3I", 1, 2, 0), "vfio": struct.pack("<2H3I", 0, 4, 16, 0, 0)}


@pytest.mark.parametrize("place", ["stray", "excess", "unread"])
@pytest.mark.parametrize("protocol", BAD_MESSAGES)
def test_a_socket_that_lingers(daemon, protocol, place):
    path = (serve_blk if protocol == "vhost" else serve_nvme)(daemon, create_bdev(daemon))
    with socket.socket(socket.AF_UNIX) as connection, lingering_socket() as slow:
        with daemon.frozen():  # so that its close is the last
            connection.connect(str(path))
            if place == "unread":
                connection.sendall(BAD_MESSAGES[protocol])
            fds = [connection.fileno()] * (99 if place == "excess" else 0) + [slow.fileno()]
            socket.send_fds(connection, [BAD_MESSAGES[protocol]], fds)
            slow.close()
        for _ in range(20):
            assert daemon.rpc("bdev_get_bdevs")
    wait_until(lambda: "dropped the" in daemon.log, "the connection to end")

"""For tests of a whole host: its cores, the daemon's use of it, and a restart as it was."""

import fcntl
import json
import os
import socket
import struct
import termios
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.daemon import Daemon
from harness.wait import wait_until

# Two, unless the machine has only one.
CORES = sorted(os.sched_getaffinity(0))[:2]


def mask(cores: Iterable[int]) -> str:
    return hex(sum(1 << core for core in cores))


def restart_from_saved(daemon: Daemon) -> None:
    names = [each["subsystem"] for each in daemon.rpc("framework_get_subsystems")]
    subsystems = [
        {"subsystem": name, "config": daemon.rpc("framework_get_config", name=name)}
        for name in names
    ]
    path = daemon.dir / "saved.json"
    path.write_text(json.dumps({"subsystems": subsystems}))
    daemon.restart(*daemon.flags, "-c", path)


def sum_over_threads(daemon: Daemon, field: int) -> int:
    tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
    total = 0
    for task in tasks:
        try:
            total += int((task / "schedstat").read_text().split()[field])
        except (FileNotFoundError, ProcessLookupError):
            continue  # a helper thread has ended
    return total


def cpu_seconds(daemon: Daemon) -> float:
    return sum_over_threads(daemon, 0) / 1e9


def times_scheduled(daemon: Daemon) -> int:
    return sum_over_threads(daemon, 2)


def wait_until_parked(daemon: Daemon) -> None:
    wait_until(
        lambda: (
            not any(
                thread["active_pollers_count"]
                for thread in daemon.rpc("thread_get_stats")["threads"]
            )
        )
    )


def own_memory_bytes(daemon: Daemon) -> int:
    """Private pages and page tables. The guests' memory is theirs."""
    lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
    return sum(
        int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "VmPTE"))
    )


@contextmanager
def lingering_socket() -> Iterator[socket.socket]:
    """Its last close() lasts until this context ends, since it has data that nobody reads."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with socket.create_connection(server.getsockname()) as sender, server.accept()[0]:
            with suppress(BlockingIOError):
                while True:
                    sender.send(bytes(65536), socket.MSG_DONTWAIT)
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            yield sender


def unread_bytes(sender: socket.socket) -> int:
    """The memory that a UNIX socket's peer has yet to read from it."""
    return int(struct.unpack("i", fcntl.ioctl(sender, termios.TIOCOUTQ, bytes(4)))[0])

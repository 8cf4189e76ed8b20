"""For tests of the NVMe/TCP initiator: a wire that can be cut or frozen, and shorthand."""

import base64
import socket
import struct
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from harness.daemon import Daemon
from harness.nvme_host import NQN
from harness.wait import wait_until

NAME, REMOTE = "Net", "Netn1"
FOR_EVER = {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}


def attach(daemon: Daemon, address: Any, name: str = NAME, **params: Any) -> Any:
    params = {"subnqn": NQN, **address, **params}
    return daemon.rpc("bdev_nvme_attach_controller", name=name, **params)


def path_states(daemon: Daemon, name: str = NAME) -> list[str]:
    paths = daemon.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"]
    return [path["state"] for path in paths]


def io_paths(daemon: Daemon, key: str, bdev: str = REMOTE) -> list[Any]:
    group = daemon.rpc("bdev_nvme_get_io_paths", name=bdev)["poll_groups"][0]
    return [path[key] for path in group["io_paths"]]


def await_paths(daemon: Daemon, key: str, values: list[Any]) -> None:
    wait_until(lambda: io_paths(daemon, key) == values, f"the paths' {key} to be {values}")


def bdev_names(daemon: Daemon) -> list[str]:
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


def write_key(path: Path, key: bytes, form: str = "{}\n") -> str:
    """In the PSK interchange format. Returns the path."""
    digits = base64.b64encode(key + struct.pack("<I", zlib.crc32(key))).decode()
    path.touch(0o600)
    path.write_bytes(form.format(f"NVMeTLSkey-1:0{len(key) // 16 - 1}:{digits}:").encode())
    return str(path)


class Wire:
    """Passes the connections that come to its `address` on to a target on loopback."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.opened = self.closed = 0
        self.held = b""  # what the host has sent since freeze()
        self.alter: Callable[[bytes], bytes] = bytes  # what the target sends
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._hosts: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = {**target, "trsvcid": str(self._listener.getsockname()[1])}
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.cut()
        self._flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def freeze(self) -> None:
        """Nothing passes, not even the end of a connection, until mend()."""
        self.held = b""
        self._flowing.clear()

    def cut(self) -> None:
        """Ends the host's connections, and each that it makes until mend()."""
        self._is_cut = True
        for host in self._hosts:
            with suppress(OSError):
                host.shutdown(socket.SHUT_RDWR)

    def mend(self) -> None:
        self._is_cut = False
        self._flowing.set()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                host = self._listener.accept()[0]
                self._hosts.append(host)
                threading.Thread(target=self._carry, args=[host], daemon=True).start()

    def _carry(self, host: socket.socket) -> None:
        with host, suppress(OSError):
            if self._is_cut:
                return
            where = self.target["traddr"], int(self.target["trsvcid"])
            with socket.create_connection(where) as target:
                self.opened += 1
                for end in (host, target):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = threading.Thread(target=self._pass, args=[target, host, False], daemon=True)
                back.start()
                self._pass(host, target, True)
                self.closed += 1
                back.join()

    def _pass(self, source: socket.socket, sink: socket.socket, is_from_host: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if is_from_host and not self._flowing.is_set():
                    self.held += data
                self._flowing.wait()
                sink.sendall(data if is_from_host else self.alter(data))
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

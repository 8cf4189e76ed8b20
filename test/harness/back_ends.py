"""Vhost-user-blk back ends that are not Penstock, for the virtio initiator to connect to."""

import mmap
import os
import socket
import struct
import subprocess
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from harness.vhost_user import Channel, Message
from harness.wait import TIMEOUT_S, wait_until


class StorageDaemon:
    """qemu-storage-daemon, serving `image` on `socket`."""

    def __init__(self, folder: Path, size: int, options: str = "writable=on") -> None:
        self.folder = folder
        self.image = folder / "qsd.img"
        self.socket = folder / "qsd.sock"
        self.options = options
        self.process: subprocess.Popen[bytes] | None = None
        with self.image.open("wb") as image:
            image.truncate(size)

    def start(self) -> None:
        pid_file = self.folder / "qsd.pid"
        pid_file.unlink(missing_ok=True)
        blockdev = f"file,node-name=f,filename={self.image},discard=unmap"
        export = f"vhost-user-blk,id=e,node-name=f,addr.type=unix,addr.path={self.socket}"
        command = ["qemu-storage-daemon", "--pidfile", str(pid_file), "--blockdev", blockdev]
        self.process = subprocess.Popen([*command, "--export", f"{export},{self.options}"])
        wait_until(pid_file.exists, "qemu-storage-daemon to start")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait(TIMEOUT_S)
        self.process = None


class Chain(NamedTuple):
    head: int
    kind: int
    buffers: list[slice]


class Puppet:
    """One connection of a back end whose one split ring is worked by the test itself.

    It answers messages by itself, with `config` for the configuration. `answers` replaces its
    answer to a message with other bytes, header and all.
    """

    FEATURES = 1 << 32 | 1 << 30 | 1 << 6  # virtio 1, protocol features, block size
    GET_ID = 8

    def __init__(
        self, listener: socket.socket, config: bytes, answers: dict[int, bytes] | None = None
    ) -> None:
        self.config = config
        self.answers = answers or {}
        self.channel = Channel(listener.accept()[0])
        self.memory_fd = -1
        self.call_fd = self.kick_fd = self.backend_fd = -1
        self.started = False
        self.taken = self.used = 0
        self._thread = Thread(target=self._answer_all, daemon=True)
        self._thread.start()

    def _answer_all(self) -> None:
        with suppress(OSError):
            while True:
                message, _, payload, fds = astuple(self.channel.receive())
                if message in self.answers:
                    self.channel.socket.sendall(self.answers[message])
                elif (answer := self._answer(message, payload, fds)) is not None:
                    self.channel.send(message, answer, flags=5)
                for fd in fds:
                    os.close(fd)

    def _answer(self, message: int, payload: bytes, fds: list[int]) -> bytes | None:
        if message == Message.GET_FEATURES:
            return struct.pack("<Q", self.FEATURES)
        if message == Message.GET_PROTOCOL_FEATURES:
            return struct.pack("<Q", 1 << 9 | 1 << 5)  # configuration, a channel back
        if message == Message.GET_CONFIG:
            return payload[:12] + self.config[: len(payload) - 12]
        if message == Message.SET_MEM_TABLE:
            self.region_count, self.base, size = struct.unpack_from("<QQQ", payload)
            self.memory_fd = fds.pop()
            self.memory = mmap.mmap(self.memory_fd, size)
        elif message == Message.SET_VRING_NUM:
            self.ring_size = struct.unpack("<II", payload)[1]
        elif message == Message.SET_VRING_ADDR:
            areas = struct.unpack_from("<QQQ", payload, 8)
            self.descriptors, self.device, self.driver = (at - self.base for at in areas)
        elif message == Message.SET_VRING_CALL:
            self.call_fd = fds.pop()
        elif message == Message.SET_VRING_KICK:
            self.kick_fd = fds.pop()
        elif message == Message.SET_BACKEND_REQ_FD:
            self.backend_fd = fds.pop()
        elif message == Message.SET_VRING_ENABLE:
            self.started = True
        return None

    def has_request(self) -> bool:
        return self.started and self._read("<H", self.driver + 2)[0] != self.taken

    def _read(self, layout: str, at: int) -> tuple[int, ...]:
        return struct.unpack_from(layout, self.memory, at)

    def take(self) -> Chain:
        wait_until(self.has_request, "a request")
        head = index = self._read("<H", self.driver + 4 + 2 * (self.taken % self.ring_size))[0]
        self.taken += 1
        buffers, flags = [], 1
        while flags & 1:
            address, length, flags, index = self._read("<QIHH", self.descriptors + 16 * index)
            buffers.append(slice(address - self.base, address - self.base + length))
        return Chain(head, self._read("<I", buffers[0].start)[0], buffers)

    def give_back(self, *heads: int) -> None:
        for head in heads:
            at = self.device + 4 + 8 * (self.used % self.ring_size)
            struct.pack_into("<II", self.memory, at, head, 0)
            self.used += 1
        self.memory[self.device + 2 : self.device + 4] = struct.pack("<H", self.used)
        os.eventfd_write(self.call_fd, 1)

    def complete(self, chain: Chain) -> None:
        self.memory[chain.buffers[-1]] = b"\0"
        self.give_back(chain.head)

    def take_request(self) -> Chain:
        """The next request that is not for the serial number."""
        while (chain := self.take()).kind == self.GET_ID:
            self.complete(chain)
        return chain

    def hang_up(self) -> None:
        """Ends the connection, but keeps the memory."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.channel.close()

    def close(self) -> None:
        self.hang_up()
        if self.memory_fd >= 0:
            self.memory.close()
            os.close(self.memory_fd)
        for fd in (self.call_fd, self.kick_fd, self.backend_fd):
            if fd >= 0:
                os.close(fd)
        self.memory_fd = self.call_fd = self.kick_fd = self.backend_fd = -1

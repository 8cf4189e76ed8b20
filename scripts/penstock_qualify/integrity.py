"""Writes through resets and kills, and checks that every write that was answered is there.

The span has two halves. On the first, we write over NBD and remember each answer. On the second,
penstock-perf verifies as a guest would, which keeps commands in the drive at every disturbance.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

from .drive import MIB, PATIENCE_S, Drive, QualifyError, wait_for
from .programs import CONTROLLER, Daemon, Programs, attach_call, bdev_name, end

CELL = 64 << 10  # a multiple of any block size
BATCH = 32
LONGEST_CELLS = 5  # beyond most drives' longest transfer
READ, WRITE, FLUSH = 0, 1, 3


class Nbd:
    """The least of a client: one export, and simple replies."""

    def __init__(self, path: str, export: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(5 * PATIENCE_S)
        self._socket.connect(path)
        self._receive(18)
        fixed_without_zeroes, export_name = 3, 1
        option = struct.pack(">I8sII", fixed_without_zeroes, b"IHAVEOPT", export_name, len(export))
        self._socket.sendall(option + export.encode())
        self._receive(10)

    def close(self) -> None:
        self._socket.close()

    def _receive(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := self._socket.recv(length - len(data))):
                raise QualifyError("the daemon has hung up; see the log")
            data += more
        return data

    def send(self, command: int, offset: int, length: int, data: bytes = b"") -> None:
        header = struct.pack(">IHHQQI", 0x25609513, 0, command, offset, offset, length)
        self._socket.sendall(header + data)

    def answer(self) -> int:
        """The offset of a request that has succeeded."""
        _, error, offset = struct.unpack(">IIQ", self._receive(16))
        if error:
            raise QualifyError(f"a request at byte {offset} failed: {os.strerror(error)}")
        return int(offset)

    def read(self, offset: int, length: int) -> bytes:
        self.send(READ, offset, length)
        self.answer()
        return self._receive(length)


class Ledger:
    """What each cell must hold. One whose last write got no answer may hold anything."""

    def __init__(self, size: int) -> None:
        self._random = random.Random()
        self._noise = os.urandom(MIB)
        self._next_start = itertools.count(step=7919)  # a prime, so a million writes differ
        self._cell_count = size // CELL
        self._starts: dict[int, int] = {}  # of each cell's data in the noise
        self._unflushed: set[int] = set()
        self._unanswered: dict[int, dict[int, int]] = {}
        self.checked_bytes = 0

    def _data(self, start: int) -> bytes:
        return self._noise[start : start + CELL]

    def send_writes(self, nbd: Nbd) -> int:
        firsts = range(0, self._cell_count - LONGEST_CELLS + 1, LONGEST_CELLS)
        self._unanswered = {}
        for first in self._random.sample(firsts, min(BATCH, len(firsts))):
            cells = range(first, first + self._random.randint(1, LONGEST_CELLS))
            starts = {cell: next(self._next_start) % (MIB - CELL) for cell in cells}
            for cell in cells:
                self._starts.pop(cell, None)
            self._unanswered[first * CELL] = starts
            data = b"".join(map(self._data, starts.values()))
            nbd.send(WRITE, first * CELL, len(data), data)
        return len(self._unanswered)

    def take_answers(self, nbd: Nbd, count: int) -> None:
        for _ in range(count):
            starts = self._unanswered.pop(nbd.answer())
            self._starts.update(starts)
            self._unflushed.update(starts)

    def flush(self, nbd: Nbd) -> None:
        nbd.send(FLUSH, 0, 0)
        nbd.answer()
        self._unflushed.clear()

    def check(self, read: Callable[[int, int], bytes], when: str) -> None:
        wrong = [
            cell
            for cell, start in sorted(self._starts.items())
            if read(cell * CELL, CELL) != self._data(start)
        ]
        self.checked_bytes += len(self._starts) * CELL
        if wrong:
            flushed = len(set(wrong) - self._unflushed)
            raise QualifyError(
                f"{when}, {len(wrong)} of {len(self._starts)} stretches of 64 KiB are wrong, of "
                f"which {flushed} had been flushed. The first is at byte {wrong[0] * CELL}"
            )


class Trial:
    """While the drive is taken from the kernel."""

    def __init__(self, programs: Programs, drive: Drive, span: int) -> None:
        self._programs, self._drive, self._half = programs, drive, span // 2
        self.ledger = Ledger(self._half)
        self.controller: Any = None
        self.health: Any = None

    @contextlib.contextmanager
    def _serving(self) -> Iterator[tuple[Daemon, Nbd, Callable[[], None]]]:
        """The third waits until the guest has been seen to make progress."""
        base, scratch = bdev_name(self._drive), self._programs.scratch
        with contextlib.ExitStack() as stack:
            daemon = stack.enter_context(contextlib.closing(Daemon(self._programs)))
            daemon.wait_until_ready()
            call = daemon.client.call
            call(*attach_call(self._drive))
            halves = {"base_bdev": base, "split_count": 2, "split_size_mb": self._half // MIB}
            ours, guests = call("bdev_split_create", halves)
            export = {"name": "ours", "bdev_name": ours, "socket": "nbd", "writable": True}
            call("nbd_create_export", export)
            call("vhost_create_blk_controller", {"ctrlr": "guest", "dev_name": guests})
            nbd = stack.enter_context(contextlib.closing(Nbd(str(scratch / "nbd"), "ours")))
            load = ["-w", "verify", "-q", 32, "-o", "32K", "-t", 86400, "-S", 0, "-k", 600]
            guest = self._programs.start("penstock-perf", "--vhost-blk", scratch / "guest", *load)
            stack.callback(end, guest)

            def count_reads() -> int:
                if guest.poll() is not None:
                    raise QualifyError("the guest's verified load has failed; see the log")
                return int(call("bdev_get_iostat", {"name": guests})["bdevs"][0]["num_read_ops"])

            def await_guest() -> None:
                enough = count_reads() + 2 * BATCH
                wait_for(lambda: count_reads() > enough, "the guest's load to go on")

            await_guest()
            yield daemon, nbd, await_guest

    def reset(self, count: int) -> None:
        with self._serving() as (daemon, nbd, await_guest):
            for number in range(1, count + 1):
                self.ledger.take_answers(nbd, self.ledger.send_writes(nbd))
                sent = self.ledger.send_writes(nbd)
                daemon.client.call("bdev_nvme_reset_controller", {"name": CONTROLLER})
                self.ledger.take_answers(nbd, sent)
                self.ledger.check(nbd.read, f"after reset {number}")
                self.ledger.flush(nbd)
                await_guest()
            (found,) = daemon.client.call("bdev_nvme_get_controllers")
            self.controller = found["ctrlrs"][0]
            self.health = daemon.client.call(
                "bdev_nvme_get_controller_health_info", {"name": CONTROLLER}
            )

    def kill(self, count: int) -> None:
        """Whoever has the drive next checks the last of them."""
        for number in range(count):
            with self._serving() as (daemon, nbd, _):
                self.ledger.check(nbd.read, f"after kill {number + 1}")
                self.ledger.take_answers(nbd, self.ledger.send_writes(nbd))
                self.ledger.flush(nbd)
                self.ledger.take_answers(nbd, self.ledger.send_writes(nbd) // 2)
                daemon.close()

"""A background load that checks everything it reads against a model of the disk.

Requests in flight never overlap, so every read has one right answer. A lost completion is a
timeout; a doubled one is an unknown id or a status that was never written; a write that is
replayed late shows as stale data. The seed fixes the choices, though not their timing.
"""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from harness.disk import Disk
from harness.layout import random_layout
from harness.memory import KIB, MIB
from harness.vhost_user import Feature
from harness.virtqueue import Request
from harness.wait import TIMEOUT_S, wait_until

SWEEP_BYTES = 256 * KIB


class VerifyError(Exception):
    """The disk returned other data than was written."""


@dataclass
class Pending:
    request: Request
    # Within the model. A flush covers nothing.
    start: int = 0
    end: int = 0
    is_read: bool = False


class Load:
    """Use as `with Load(disk) as load:`; leaving the block drains it and checks the whole range.

    It owns `size` bytes from `offset`, and first reads them to learn what they hold.
    `model` is what they must hold, counting the writes in flight as done.
    """

    def __init__(
        self,
        disk: Disk,
        *,
        seed: int = 1,
        offset: int = 0,
        size: int | None = None,
        depth: int = 16,
        max_request_bytes: int = 16 * KIB,
        queues: Sequence[int] | None = None,
        odd_layouts: bool = True,
    ) -> None:
        self.disk = disk
        self.seed = seed
        self.offset = offset
        self.size = size or min(disk.size_bytes - offset, 2 * MIB)
        self.model = bytearray()
        self.completed = 0
        self._depth = depth
        self._max_blocks = max(1, min(max_request_bytes, self.size) // disk.block_bytes)
        self._queues = list(range(len(disk.queues)) if queues is None else queues)
        self._odd_layouts = odd_layouts
        self._rng = random.Random(seed)
        self._pending: list[Pending] = []
        self._stopping = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._background, name="load", daemon=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is None:
            self.stop()
        else:
            # The device may be gone for good: do not hide the cause behind a timeout.
            self._stopping = True
            self._thread.join(1)

    def start(self) -> None:
        self.model = bytearray(self._read_all())
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._thread.join(2 * TIMEOUT_S)
        self.check()
        assert not self._thread.is_alive(), "the load did not stop"
        self.verify()

    def run(self, count: int) -> None:
        """Runs at least `count` requests from start to finish."""
        with self:
            self.wait_for_progress(count)

    def check(self) -> None:
        """Raises what the load has met so far, if anything."""
        if self._failure:
            raise self._failure

    def wait_for_progress(self, count: int = 100) -> None:
        """Waits for `count` more completions. Only a standstill times out."""
        goal = self.completed + count
        while self.completed < goal:
            wait_until(self._moved_past(self.completed), "the load to make progress")

    def _moved_past(self, completed: int) -> Callable[[], bool]:
        def moved() -> bool:
            self.check()
            return self.completed > completed

        return moved

    def verify(self) -> None:
        """Compares the whole range with the model. The load must be stopped."""
        # A round trip on each queue brings out any completion that is left over.
        for queue in self._queues:
            self.disk.read(self.offset, self.disk.block_bytes, queue)
        self._compare(0, self._read_all())

    def _read_all(self) -> bytes:
        return b"".join(
            self.disk.read(self.offset + at, min(SWEEP_BYTES, self.size - at), self._queues[0])
            for at in range(0, self.size, SWEEP_BYTES)
        )

    def _compare(self, start: int, data: bytes) -> None:
        expected = bytes(self.model[start : start + len(data)])
        if data != expected:
            at = next(index for index, byte in enumerate(data) if byte != expected[index])
            raise VerifyError(
                f"byte {self.offset + start + at} of the disk reads {data[at : at + 16].hex()}, "
                f"not {expected[at : at + 16].hex()}, in {len(data)} bytes at {self.offset + start}"
            )

    def _background(self) -> None:
        try:
            while self._pending or not self._stopping:
                for _ in range(0 if self._stopping else self._depth - len(self._pending)):
                    self._submit()
                self._collect()
        except Exception as failure:
            failure.add_note(f"in the load with seed {self.seed}, after {self.completed} requests")
            self._failure = failure

    def _submit(self) -> None:
        rng, disk = self._rng, self.disk
        queue = rng.choice(self._queues)
        if rng.random() < 0.01:
            self._pending.append(Pending(disk.submit_flush(queue)))
            return
        size = rng.randint(1, self._max_blocks) * disk.block_bytes
        start = rng.randrange(0, self.size - size + 1, disk.block_bytes)
        end = start + size
        if any(start < other.end and other.start < end for other in self._pending):
            return
        indirect_allowed = bool(disk.front_end.features & Feature.INDIRECT_DESC)
        layout = random_layout(rng, size, indirect_allowed, self._odd_layouts)
        is_read = rng.random() < 0.5
        if is_read:
            request = disk.submit_read(self.offset + start, size, queue, layout)
        else:
            self.model[start:end] = data = rng.randbytes(size)
            request = disk.submit_write(self.offset + start, data, queue, layout)
        self._pending.append(Pending(request, start, end, is_read))

    def _collect(self) -> None:
        """Waits for the oldest request, so that a lost one cannot hide behind the others."""
        if self._pending:
            self._pending[0].request.wait()
        for pending in [each for each in self._pending if each.request.done]:
            self._pending.remove(pending)
            data = self.disk.result(pending.request)
            if pending.is_read:
                self._compare(pending.start, data)
            self.completed += 1

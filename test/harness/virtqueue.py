"""A queue as a guest driver uses it: requests in, completions out, kicks and interrupts.

It is as strict as a real guest: it kicks only when the device asks, and looks at the ring only
when interrupted (unless told to poll), so a lost notification is a timeout. Threads may share it.
"""

import os
import select
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from harness.layout import PLAIN, Layout
from harness.memory import GuestMemory
from harness.rings import DESC_INDIRECT, DESC_WRITE, Buffer, Ring, RingError, SplitRing
from harness.wait import TIMEOUT_S, wait_until

# What a writable buffer holds until the device writes it.
POISON = b"\xee"
# Follows each writable buffer, to catch a device that writes too far.
GUARD = b"<guard bytes>"


@dataclass(eq=False)
class Request:
    queue: "Queue"
    writable: list[Buffer] = field(default_factory=list)
    allocations: list[int] = field(default_factory=list)
    done: bool = False
    # Once done: the writable buffers' bytes, joined, and the length that the device reported.
    reply: bytes = b""
    written_bytes: int = 0

    def wait(self) -> "Request":
        self.queue.wait_for(lambda: self.done, "a completion")
        return self


class Queue:
    def __init__(self, index: int, memory: GuestMemory, ring: Ring) -> None:
        self.index = index
        self.memory = memory
        self.ring = ring
        # What to send in SET_VRING_BASE, and whether the back end has been given the ring.
        self.base = ring.position
        self.started = False
        self.kick_fd, self.call_fd, self.error_fd = (
            os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(3)
        )
        self.kicks = 0
        self.in_flight: dict[int, Request] = {}
        self._interrupts = 0
        self._polled = False
        self._fault: RingError | None = None
        self._changed = threading.Condition()

    def close(self) -> None:
        for fd in (self.kick_fd, self.call_fd, self.error_fd):
            os.close(fd)

    def submit(
        self,
        readable: Sequence[bytes],
        writable_sizes: Sequence[int],
        layout: Layout = PLAIN,
        kick: bool = True,
    ) -> Request:
        """Offers the device some parts to read and room for some to write."""
        request = Request(self)
        buffers = self._place(request, readable, writable_sizes, layout)
        if layout.indirect:
            direct = layout.direct_segments if isinstance(self.ring, SplitRing) else 0
            table = self.ring.indirect_table(buffers[direct:], layout.backwards)
            address = self._allocate(request, len(table))
            self.memory.write(address, table)
            buffers[direct:] = [Buffer(address, len(table), DESC_INDIRECT)]
        return self._offer(request, buffers, kick)

    def submit_buffers(self, buffers: Sequence[Buffer], kick: bool = True) -> Request:
        """Offers these descriptors as they are, sound or not. The request's reply stays empty."""
        return self._offer(Request(self), buffers, kick)

    def _allocate(self, request: Request, size: int) -> int:
        request.allocations.append(self.memory.allocate(size))
        return request.allocations[-1]

    def _place(
        self, request: Request, readable: Sequence[bytes], writable: Sequence[int], layout: Layout
    ) -> list[Buffer]:
        segments = [
            (size, flags)
            for parts, flags in (([len(part) for part in readable], 0), (writable, DESC_WRITE))
            if any(parts)
            for size in layout.cut([part for part in parts if part])
        ]
        largest = segments.index(max(segments))
        data, taken = b"".join(readable), 0
        buffers = []
        for index, (size, flags) in enumerate(segments):
            if index == largest and layout.data_address is not None:
                address = layout.data_address
            else:
                block = self._allocate(request, layout.skew_bytes + size + len(GUARD))
                address = block + layout.skew_bytes
            buffers.append(Buffer(address, size, flags))
            if flags:
                self.memory.write(address, POISON * size + GUARD)
                request.writable.append(buffers[-1])
            else:
                self.memory.write(address, data[taken : taken + size])
                taken += size
        return buffers

    def _offer(self, request: Request, buffers: Sequence[Buffer], kick: bool) -> Request:
        assert len(buffers) <= self.ring.size, "the chain is longer than the ring"
        with self._changed:
            self.wait_for(lambda: self.ring.free_descriptors >= len(buffers), "room in the ring")
            self.in_flight[self.ring.add(buffers)] = request
            if kick:
                self.kick_if_wanted()
        return request

    def kick_if_wanted(self) -> None:
        with self._changed:
            if self.ring.needs_kick():
                self.kick()

    def kick(self) -> None:
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    def use_polling(self) -> None:
        """Suppresses interrupts, as firmware does. Any that come are still counted."""
        with self._changed:
            self._polled = True
            self.ring.disable_interrupts()

    @property
    def interrupts(self) -> int:
        """How many the device has sent so far."""
        self.handle_interrupt()
        return self._interrupts

    def handle_interrupt(self) -> None:
        with self._changed, suppress(BlockingIOError):
            self._interrupts += os.eventfd_read(self.call_fd)
            if not self._polled:
                self.reap()
                # A completion can slip in before the device sees the new event index.
                self.ring.enable_interrupts()
                while self.reap():
                    self.ring.enable_interrupts()

    def reap(self) -> int:
        """Completes the requests that the device has used, and returns their number."""
        count = 0
        with self._changed:
            try:
                while not self._fault and (used := self.ring.take_used()):
                    self._complete(self.in_flight.pop(used.id), used.written_bytes)
                    count += 1
            except RingError as fault:
                self._fault = fault
            self._changed.notify_all()
        return count

    def _complete(self, request: Request, written_bytes: int) -> None:
        parts = [self.memory.read(at, size + len(GUARD)) for at, size, _ in request.writable]
        if not all(part.endswith(GUARD) for part in parts):
            raise RingError(f"the device wrote past the end of one of {request.writable}")
        request.reply = b"".join(part[: -len(GUARD)] for part in parts)
        request.written_bytes = written_bytes
        for address in request.allocations:
            self.memory.free(address)
        request.done = True

    def check(self) -> None:
        """Raises RingError if the device has broken the ring's rules."""
        if self._fault:
            raise self._fault

    def wait_for(self, condition: Callable[[], bool], what: str) -> None:
        def settled() -> bool:
            if self._polled:
                self.reap()
            self.check()
            return condition()

        if self._polled:
            wait_until(settled, f"{what} on queue {self.index}")
            return
        with self._changed:
            if not self._changed.wait_for(settled, TIMEOUT_S):
                unannounced = self.reap()
                raise TimeoutError(
                    f"waited {TIMEOUT_S:g} s for {what} on queue {self.index}: "
                    f"{len(self.in_flight)} requests are in flight, "
                    f"and {unannounced} were completed with no interrupt"
                )


class InterruptThread:
    """Runs the interrupt handlers of a device's queues."""

    def __init__(self, queues: Sequence[Queue]) -> None:
        self._queues = {queue.call_fd: queue for queue in queues}
        self._stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="interrupts", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        poller = select.poll()
        for fd in (*self._queues, self._stop_fd):
            poller.register(fd, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                if fd == self._stop_fd:
                    return
                self._queues[fd].handle_interrupt()

    def stop(self) -> None:
        os.eventfd_write(self._stop_fd, 1)
        self._thread.join()
        os.close(self._stop_fd)

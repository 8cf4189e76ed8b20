"""What a guest's disk driver offers, whichever protocol it speaks. Offsets are in bytes."""

from abc import ABC, abstractmethod

from harness.frontend import FrontEnd
from harness.layout import PLAIN, Layout
from harness.virtqueue import Queue, Request


class DiskError(Exception):
    """The device failed a request. `status` is in the driver's own terms."""

    def __init__(self, status: int, detail: str = "") -> None:
        super().__init__(f"the request failed with status {status:#x} {detail}".rstrip())
        self.status = status


class Disk(ABC):
    """`queue` arguments count the request queues, from 0."""

    front_end: FrontEnd
    block_bytes: int
    size_bytes: int

    @property
    @abstractmethod
    def queues(self) -> list[Queue]:
        """The queues that carry reads and writes."""

    @abstractmethod
    def submit_read(
        self, offset: int, size: int, queue: int = 0, layout: Layout = PLAIN
    ) -> Request: ...

    @abstractmethod
    def submit_write(
        self, offset: int, data: bytes, queue: int = 0, layout: Layout = PLAIN
    ) -> Request: ...

    @abstractmethod
    def submit_flush(self, queue: int = 0) -> Request: ...

    @abstractmethod
    def result(self, request: Request) -> bytes:
        """Waits for the request, and returns the data that it read or raises DiskError."""

    def read(self, offset: int, size: int, queue: int = 0, layout: Layout = PLAIN) -> bytes:
        return self.result(self.submit_read(offset, size, queue, layout))

    def write(self, offset: int, data: bytes, queue: int = 0, layout: Layout = PLAIN) -> None:
        self.result(self.submit_write(offset, data, queue, layout))

    def flush(self, queue: int = 0) -> None:
        self.result(self.submit_flush(queue))

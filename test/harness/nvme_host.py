"""An NVMe driver over vfio-user, with every field open to a test, and the calls that serve it."""

import itertools
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness.daemon import Daemon
from harness.memory import PAGE_BYTES, GuestMemory
from harness.vfio_user import BAR0, DATA_EVENTFD, MSIX, TRIGGER, Client
from harness.wait import wait_until

NQN = "nqn.2024-01.org.example:disks"
MODES: dict[str, dict[str, bool]] = {
    "shadow": {},
    "trapped": {"disable_shadow_doorbells": True},
    "mapped": {"disable_mappable_bar0": False},
}

INTMS, INTMC, CC, CSTS, AQA, ASQ, ACQ, DOORBELLS = 0x0C, 0x10, 0x14, 0x1C, 0x24, 0x28, 0x30, 0x1000
ENABLED = 0x460001
READY, FATAL, SHUT_DOWN = 1, 2, 8
DELETE_SQ, CREATE_SQ, GET_LOG, DELETE_CQ, CREATE_CQ, IDENTIFY = 0, 1, 2, 4, 5, 6
ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT, DOORBELL_BUFFER = 8, 9, 10, 12, 0x7C
FLUSH, WRITE, READ, WRITE_ZEROES, DATASET = 0, 1, 2, 8, 9
BLOCK_BYTES = 512

COMMAND = struct.Struct("<BBHI16xQQ6I")
COMPLETION = struct.Struct("<I4xHHHH")


def address_of(folder: Path) -> dict[str, str]:
    return {"trtype": "VFIOUSER", "traddr": str(folder), "trsvcid": "0"}


def add_namespace(daemon: Daemon, bdev: str, nqn: str = NQN, **members: Any) -> int:
    namespace = {"bdev_name": bdev, **members}
    return int(daemon.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace=namespace))


def add_listener(daemon: Daemon, name: str, nqn: str = NQN) -> Path:
    """Returns the socket."""
    folder = daemon.dir / name
    folder.mkdir(exist_ok=True)
    daemon.rpc("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address_of(folder))
    return folder / "cntrl"


def serve_nvme(daemon: Daemon, *bdevs: str, mode: str = "shadow", nqn: str = NQN) -> Path:
    """Makes a subsystem of these bdevs, and returns its socket."""
    if not daemon.rpc("nvmf_get_transports", trtype="VFIOUSER"):
        daemon.rpc("nvmf_create_transport", trtype="VFIOUSER", **MODES[mode])
    name = nqn.partition(":")[2]
    daemon.rpc("nvmf_create_subsystem", nqn=nqn, serial_number=name)
    for bdev in bdevs:
        add_namespace(daemon, bdev, nqn)
    return add_listener(daemon, name, nqn)


def controllers(daemon: Daemon, nqn: str = NQN) -> Any:
    return daemon.rpc("nvmf_subsystem_get_controllers", nqn=nqn)


@dataclass
class Completion:
    result: int
    sq_head: int
    sq_id: int
    cid: int
    status: int


class Ring:
    """Either kind of queue. `position` is the driver's end, and `rung` what it last said."""

    def __init__(self, host: "Host", number: int, size: int, is_cq: bool) -> None:
        self.host, self.number, self.size = host, number, size
        self.doorbell = 2 * number + is_cq
        self.address = host.allocate(size * (COMPLETION if is_cq else COMMAND).size)
        self.position = self.rung = 0

    def ring(self) -> None:
        old, self.rung = self.rung, self.position
        if self.host.shadow and (self.number or self.host.shadows_admin):
            doorbells, events = self.host.shadow
            doorbells[self.doorbell] = self.position
            os.sched_yield()  # a system call, for want of a barrier
            if (self.position - events[self.doorbell] - 1) % 65536 >= (self.position - old) % 65536:
                return
        self.host.ring(self.doorbell, self.position)


class CompletionQueue(Ring):
    def __init__(self, host: "Host", number: int, size: int) -> None:
        super().__init__(host, number, size, True)
        self.phase = 1

    def poll(self, ring: bool = True) -> Completion | None:
        entry = self.host.memory.view(self.address + self.position * COMPLETION.size, 16)
        if entry[14] & 1 != self.phase:
            return None
        *fields, status = COMPLETION.unpack(entry)
        self.position = (self.position + 1) % self.size
        self.phase ^= not self.position
        if ring:
            self.ring()
        return Completion(*fields, status >> 1 & 0x7FF)  # type: ignore[call-arg]

    def wait(self, ring: bool = True) -> Completion:
        return wait_until(lambda: self.poll(ring), f"a completion on queue {self.number}")


class SubmissionQueue(Ring):
    def __init__(self, host: "Host", number: int, size: int, cq: CompletionQueue) -> None:
        super().__init__(host, number, size, False)
        self.cq = cq
        self._cids = itertools.cycle(range(1 << 16))

    def submit(
        self,
        opcode: int,
        *dwords: int,
        nsid: int = 0,
        prp: tuple[int, int] = (0, 0),
        flags: int = 0,
    ) -> int:
        """`dwords` begin with the tenth. Returns the command's ID."""
        cid = next(self._cids)
        command = COMMAND.pack(opcode, flags, cid, nsid, *prp, *(*dwords, 0, 0, 0, 0, 0, 0)[:6])
        self.host.memory.write(self.address + self.position * COMMAND.size, command)
        self.position = (self.position + 1) % self.size
        self.ring()
        return cid

    def run(self, opcode: int, *dwords: int, **fields: Any) -> Completion:
        cid = self.submit(opcode, *dwords, **fields)
        completion = self.cq.wait()
        assert (completion.cid, completion.sq_id) == (cid, self.number)
        return completion

    def check(self, opcode: int, *dwords: int, **fields: Any) -> int:
        """Returns the result of a command that must succeed."""
        completion = self.run(opcode, *dwords, **fields)
        assert not completion.status, f"opcode {opcode:#x} gave status {completion.status:#x}"
        return completion.result


class Host:
    """Connects and shares its memory. start() then enables the controller and makes queue 1."""

    def __init__(self, path: Path, shadows_admin: bool = False) -> None:
        self.client = Client(path)
        self.memory = GuestMemory.like_a_pc()
        self.shadow: tuple[memoryview, memoryview] | None = None
        self.shadows_admin = shadows_admin
        self.client.greet()
        for region in self.memory.regions:
            self.client.map(region)
        mapped = self.client.map_bar0()
        self.mapped = memoryview(mapped).cast("I") if mapped else None
        self._eventfds: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.client.close()
        self.memory.close()
        for fd in self._eventfds:
            os.close(fd)

    def allocate(self, size: int) -> int:
        """Zeroed pages."""
        size = max(size, PAGE_BYTES)
        address = self.memory.allocate(size)
        self.memory.write(address, bytes(size))
        return address

    def ring(self, doorbell: int, value: int) -> None:
        if self.mapped:
            self.mapped[doorbell] = value
        else:
            self.client.write(BAR0, DOORBELLS + 4 * doorbell, value)

    @property
    def status(self) -> int:
        return self.client.read(BAR0, CSTS)

    def wait_for_status(self, status: int) -> None:
        wait_until(lambda: self.status == status, f"controller status {status:#x}")

    def eventfd(self) -> int:
        self._eventfds.append(os.eventfd(0, os.EFD_NONBLOCK))
        return self._eventfds[-1]

    def route_vector(self, vector: int) -> int:
        fd = self.eventfd()
        self.client.set_irqs(MSIX, DATA_EVENTFD | TRIGGER, vector, 1, fd)
        return fd

    def disable(self) -> None:
        self.client.write(BAR0, CC, 0)
        self.wait_for_status(0)
        self.shadow = None

    def enable(self) -> None:
        self.admin = SubmissionQueue(self, 0, 16, CompletionQueue(self, 0, 16))
        self.client.write(BAR0, AQA, 15 << 16 | 15)
        self.client.write(BAR0, ASQ, self.admin.address, 8)
        self.client.write(BAR0, ACQ, self.admin.cq.address, 8)
        self.client.write(BAR0, CC, ENABLED)
        self.wait_for_status(READY)

    def start(self) -> Self:
        self.enable()
        if self.identify(1)[257] & 1:
            pages = (self.allocate(PAGE_BYTES), self.allocate(PAGE_BYTES))
            self.admin.submit(DOORBELL_BUFFER, prp=pages)
            assert not self.admin.cq.wait().status
            doorbells, events = (self.memory.view(page, PAGE_BYTES).cast("I") for page in pages)
            self.shadow = (doorbells, events)
        self.io = self.create_sq(1, self.create_cq(1))
        return self

    def create_cq(self, number: int, size: int = 64) -> CompletionQueue:
        """Its vector has its number."""
        cq = CompletionQueue(self, number, size)
        self.admin.check(CREATE_CQ, size - 1 << 16 | number, number << 16 | 3, prp=(cq.address, 0))
        return cq

    def create_sq(self, number: int, cq: CompletionQueue, size: int = 64) -> SubmissionQueue:
        sq = SubmissionQueue(self, number, size, cq)
        self.admin.check(
            CREATE_SQ, size - 1 << 16 | number, cq.number << 16 | 1, prp=(sq.address, 0)
        )
        return sq

    def _fetch(self, opcode: int, *dwords: int, nsid: int) -> bytes:
        page = self.allocate(PAGE_BYTES)
        self.admin.check(opcode, *dwords, nsid=nsid, prp=(page, 0))
        return self.memory.read(page, PAGE_BYTES)

    def identify(self, cns: int, nsid: int = 0) -> bytes:
        return self._fetch(IDENTIFY, cns, nsid=nsid)

    def log(self, number: int, nsid: int = 0) -> bytes:
        return self._fetch(GET_LOG, 1023 << 16 | number, nsid=nsid)

    def scatter(
        self, size: int, offset: int = 0, list_offset: int = 0
    ) -> tuple[tuple[int, int], list[tuple[int, int]]]:
        """A buffer of pages that do not adjoin: its PRP entries, and its pieces and sizes."""
        pages = [self.allocate(PAGE_BYTES) for _ in range(0, offset + size, PAGE_BYTES)]
        pieces, left = [], size
        for start in (pages[0] + offset, *pages[1:]):
            pieces.append((start, min(left, PAGE_BYTES - start % PAGE_BYTES)))
            left -= pieces[-1][1]
        second = self._list(pages[1:], list_offset) if len(pages) > 2 else pages[-1]
        return (pieces[0][0], second), pieces

    def _list(self, pages: list[int], offset: int) -> int:
        slots = (PAGE_BYTES - offset) // 8
        if len(pages) > slots:
            pages = [*pages[: slots - 1], self._list(pages[slots - 1 :], 0)]
        address = self.allocate(PAGE_BYTES) + offset
        self.memory.write(address, struct.pack(f"<{len(pages)}Q", *pages))
        return address

    def write(
        self, block: int, data: bytes, nsid: int = 1, control: int = 0, **layout: int
    ) -> None:
        prp, pieces = self.scatter(len(data), **layout)
        dword12 = len(data) // BLOCK_BYTES - 1 | control
        for address, size in pieces:
            self.memory.write(address, data[:size])
            data = data[size:]
        self.io.check(WRITE, block, 0, dword12, nsid=nsid, prp=prp)

    def read(self, block: int, size: int, nsid: int = 1, **layout: int) -> bytes:
        prp, pieces = self.scatter(size, **layout)
        self.io.check(READ, block, 0, size // BLOCK_BYTES - 1, nsid=nsid, prp=prp)
        return b"".join(self.memory.read(*piece) for piece in pieces)

"""The driver's side of split and packed virtqueues (virtio 1.2, 2.7 and 2.8), over guest memory.

No locks, descriptors or sockets here. Indexes and flags go through 16-bit views, because struct
would store them a byte at a time and the device could see half of one.
"""

import struct
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from harness.memory import GuestMemory

DESC_NEXT = 1
DESC_WRITE = 2
DESC_INDIRECT = 4
DESC_AVAIL = 1 << 7
DESC_USED = 1 << 15

# Split: address, length, flags, next. Packed: address, length, id, flags.
DESCRIPTOR = struct.Struct("<QIHH")


class RingError(Exception):
    """The device broke the rules of the ring."""


class Buffer(NamedTuple):
    address: int
    size: int
    flags: int = 0


class Used(NamedTuple):
    id: int
    written_bytes: int


def full_barrier() -> None:
    """Taking a lock is an atomic instruction, which on x86 orders a store before later loads."""
    with threading.Lock():
        pass


def event_passed(event: int, old: int, new: int) -> bool:
    return (new - event - 1) & 0xFFFF < (new - old) & 0xFFFF


class Ring(ABC):
    """`areas` holds the addresses of the descriptor, driver and device areas."""

    def __init__(
        self, memory: GuestMemory, size: int, event_idx: bool, driver_bytes: int, device_bytes: int
    ) -> None:
        self.size = size
        self.event_idx = event_idx
        self.free_descriptors = size
        sizes = (DESCRIPTOR.size * size, driver_bytes, device_bytes)
        self.areas = [memory.allocate(area_bytes) for area_bytes in sizes]
        views = [memory.view(*area) for area in zip(self.areas, sizes, strict=True)]
        for view in views:
            view[:] = bytes(len(view))
        self.descriptors = views[0]
        self.driver = views[1].cast("H")
        self.device = views[2].cast("H")
        # Oldest first, so that an id rests as long as it can and a second completion stands out.
        self._free_ids = deque(range(size))

    @property
    @abstractmethod
    def position(self) -> int:
        """What GET_VRING_BASE should say once the device has used everything offered."""

    @property
    @abstractmethod
    def kicks_wanted(self) -> bool:
        """Whether the device asks for a kick with the next request."""

    @abstractmethod
    def indirect_table(self, buffers: Sequence[Buffer], backwards: bool = False) -> bytes: ...

    @abstractmethod
    def add(self, buffers: Sequence[Buffer]) -> int:
        """Offers a chain to the device, and returns its id."""

    @abstractmethod
    def needs_kick(self) -> bool:
        """Whether the device wants to hear of the chains added since the last call."""

    @abstractmethod
    def take_used(self) -> Used | None: ...

    @abstractmethod
    def enable_interrupts(self, skip: int = 0) -> None:
        """With EVENT_IDX, asks for one interrupt, after `skip` more ring entries are used."""

    @abstractmethod
    def disable_interrupts(self) -> None: ...


class SplitRing(Ring):
    NO_INTERRUPT = 1
    NO_NOTIFY = 1

    def __init__(self, memory: GuestMemory, size: int, event_idx: bool, first_index: int = 0):
        super().__init__(memory, size, event_idx, 6 + 2 * size, 6 + 8 * size)
        self._chains: dict[int, list[int]] = {}
        self._kicked_index = self._next_used = first_index
        self.driver[1] = self.device[1] = self.driver[-1] = self.device[-1] = first_index

    @property
    def avail_index(self) -> int:
        return self.driver[1]

    @property
    def used_index(self) -> int:
        return self.device[1]

    @property
    def position(self) -> int:
        return self.avail_index

    @property
    def kicks_wanted(self) -> bool:
        return self._wants_kick(self.avail_index, self.avail_index + 1)

    def indirect_table(self, buffers: Sequence[Buffer], backwards: bool = False) -> bytes:
        """A backwards table links entry 0 to the last, and goes on down from there."""
        count = len(buffers)
        slots = [0, *range(count - 1, 0, -1)] if backwards else list(range(count))
        table = memoryview(bytearray(DESCRIPTOR.size * count))
        self._link(table, slots, buffers)
        return bytes(table)

    @staticmethod
    def _link(table: memoryview, slots: list[int], buffers: Sequence[Buffer]) -> None:
        for slot, following, buffer in zip(slots, [*slots[1:], None], buffers, strict=True):
            flags = buffer.flags | (0 if following is None else DESC_NEXT)
            DESCRIPTOR.pack_into(
                table, DESCRIPTOR.size * slot, buffer.address, buffer.size, flags, following or 0
            )

    def add(self, buffers: Sequence[Buffer]) -> int:
        slots = [self._free_ids.popleft() for _ in buffers]
        self.free_descriptors -= len(slots)
        self._link(self.descriptors, slots, buffers)
        self._chains[slots[0]] = slots
        self.publish(slots[0])
        return slots[0]

    def publish(self, head: int) -> None:
        self.driver[2 + self.avail_index % self.size] = head
        self.driver[1] = (self.avail_index + 1) & 0xFFFF

    def _wants_kick(self, old: int, new: int) -> bool:
        if self.event_idx:
            return event_passed(self.device[-1], old, new)
        return not self.device[0] & self.NO_NOTIFY

    def needs_kick(self) -> bool:
        full_barrier()
        old, self._kicked_index = self._kicked_index, self.avail_index
        return self._wants_kick(old, self.avail_index)

    def take_used(self) -> Used | None:
        if self._next_used == self.used_index:
            return None
        used = Used(*struct.unpack_from("<II", self.device, 4 + 8 * (self._next_used % self.size)))
        if used.id not in self._chains:
            raise RingError(f"used entry {self._next_used} names {used.id}, which is not in flight")
        slots = self._chains.pop(used.id)
        self._free_ids.extend(slots)
        self.free_descriptors += len(slots)
        self._next_used = (self._next_used + 1) & 0xFFFF
        return used

    def enable_interrupts(self, skip: int = 0) -> None:
        self.driver[0] = 0
        self.driver[-1] = (self._next_used + skip) & 0xFFFF
        full_barrier()

    def disable_interrupts(self) -> None:
        if self.event_idx:
            self.driver[-1] = (self._next_used - 1) & 0xFFFF
        else:
            self.driver[0] = self.NO_INTERRUPT


class PackedRing(Ring):
    """Positions count descriptors from the start and never wrap. Slots derive from them."""

    EVENTS_ON = 0
    EVENTS_OFF = 1
    EVENTS_AT_DESCRIPTOR = 2

    def __init__(self, memory: GuestMemory, size: int, event_idx: bool) -> None:
        super().__init__(memory, size, event_idx, 4, 4)
        self._words = self.descriptors.cast("H")
        self._lengths: dict[int, int] = {}
        self._next_avail = self._kicked = self._next_used = 0

    def _wrap_counter(self, position: int) -> int:
        return 1 - position // self.size % 2

    def _slot_and_wrap(self, position: int) -> int:
        return position % self.size | self._wrap_counter(position) << 15

    @property
    def position(self) -> int:
        return self._slot_and_wrap(self._next_avail) * 0x10001

    @property
    def kicks_wanted(self) -> bool:
        return self._wants_kick(self._next_avail, self._next_avail + 1)

    def indirect_table(self, buffers: Sequence[Buffer], backwards: bool = False) -> bytes:
        """Packed tables have no links, so they cannot run backwards."""
        return b"".join(DESCRIPTOR.pack(each.address, each.size, 0, each.flags) for each in buffers)

    def add(self, buffers: Sequence[Buffer]) -> int:
        chain_id = self._free_ids.popleft()
        self._lengths[chain_id] = len(buffers)
        self.free_descriptors -= len(buffers)
        # Last to first: the head's flags hand the whole chain over. Only the last has the id.
        for index, buffer in reversed(list(enumerate(buffers))):
            if index == len(buffers) - 1:
                self.write_descriptor(self._next_avail + index, buffer, chain_id)
            else:
                linked = buffer._replace(flags=buffer.flags | DESC_NEXT)
                self.write_descriptor(self._next_avail + index, linked, 0xFFFF)
        self._next_avail += len(buffers)
        return chain_id

    def write_descriptor(self, position: int, buffer: Buffer, chain_id: int) -> None:
        slot = position % self.size
        owner = DESC_AVAIL if self._wrap_counter(position) else DESC_USED
        struct.pack_into(
            "<QIH", self.descriptors, DESCRIPTOR.size * slot, buffer.address, buffer.size, chain_id
        )
        self._words[8 * slot + 7] = buffer.flags | owner

    def _wants_kick(self, old: int, new: int) -> bool:
        both = self.device.cast("B").cast("I")[0]
        event, flags = both & 0xFFFF, both >> 16
        if flags != self.EVENTS_AT_DESCRIPTOR:
            return flags != self.EVENTS_OFF
        if not self.event_idx:
            raise RingError("the device asks for a kick at a descriptor, without EVENT_IDX")
        return any(self._slot_and_wrap(position) == event for position in range(old, new))

    def needs_kick(self) -> bool:
        full_barrier()
        old, self._kicked = self._kicked, self._next_avail
        return self._wants_kick(old, self._next_avail)

    def take_used(self) -> Used | None:
        slot = self._next_used % self.size
        used_flags = DESC_AVAIL | DESC_USED if self._wrap_counter(self._next_used) else 0
        if self._words[8 * slot + 7] & (DESC_AVAIL | DESC_USED) != used_flags:
            return None
        _, length, chain_id, flags = DESCRIPTOR.unpack_from(
            self.descriptors, DESCRIPTOR.size * slot
        )
        if chain_id not in self._lengths:
            raise RingError(f"used descriptor {slot} names {chain_id}, which is not in flight")
        count = self._lengths.pop(chain_id)
        self._free_ids.append(chain_id)
        self.free_descriptors += count
        self._next_used += count
        return Used(chain_id, length if flags & DESC_WRITE else 0)

    def enable_interrupts(self, skip: int = 0) -> None:
        self.driver[0] = self._slot_and_wrap(self._next_used + skip)
        self.driver[1] = self.EVENTS_AT_DESCRIPTOR if self.event_idx else self.EVENTS_ON
        full_barrier()

    def disable_interrupts(self) -> None:
        self.driver[1] = self.EVENTS_OFF

"""Guest memory: regions backed by memfds, a heap inside them, and the dirty log.

Addresses are guest physical unless named otherwise. A region's user address is made up: a back
end uses it only as a key, so it need not be where this process maps the region.
"""

import itertools
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
PAGE_BYTES = 4 * KIB


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


class SharedFile:
    """`size` bytes at `offset` of a file that the back end maps too. Owns the descriptor."""

    def __init__(self, fd: int, size: int, offset: int = 0) -> None:
        self.fd = fd
        self.size = size
        self.offset = offset
        self.view = memoryview(mmap.mmap(fd, offset + size))[offset:]

    def close(self) -> None:
        """The mapping goes with its last view."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


def create_memfd(size: int, huge_pages: bool = False) -> int:
    fd = os.memfd_create("guest", os.MFD_CLOEXEC | (os.MFD_HUGETLB if huge_pages else 0))
    os.ftruncate(fd, size)
    return fd


class Region(SharedFile):
    _user_addresses = itertools.count(0x1000_0000_0000, 4 * GIB)

    def __init__(
        self,
        address: int,
        size: int,
        *,
        offset: int = 0,
        user_address: int | None = None,
        huge_pages: bool = False,
    ) -> None:
        super().__init__(create_memfd(offset + size, huge_pages), size, offset)
        self.address = address
        self.end = address + size
        if user_address is None:
            # Leaves room for the whole region before the next one.
            user_address = min(itertools.islice(self._user_addresses, size // (4 * GIB) + 1))
        self.user_address = user_address


class GuestMemory:
    """Allocations take turns among the regions given here. Regions added later are the caller's."""

    def __init__(self, regions: Sequence[Region]) -> None:
        # Replaced, never changed in place, so that readers need no lock.
        self.regions = tuple(regions)
        self._lock = threading.Lock()
        self._heap_tops = {region: region.address for region in regions}
        self._turns = itertools.cycle(regions)
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}

    @classmethod
    def like_a_pc(cls, size: int = 64 * MIB, huge_pages: bool = False) -> "GuestMemory":
        """Half from address 0, and half above 4 GiB at an offset in its file."""
        half = size // 2
        low = Region(0, half, huge_pages=huge_pages)
        return cls([low, Region(4 * GIB, half, offset=2 * MIB, huge_pages=huge_pages)])

    @property
    def end(self) -> int:
        return max(region.end for region in self.regions)

    def add(self, region: Region) -> None:
        self.regions = (*self.regions, region)

    def remove(self, region: Region) -> None:
        self.regions = tuple(other for other in self.regions if other is not region)

    def close(self) -> None:
        for region in self.regions:
            region.close()

    def allocate(self, size: int) -> int:
        """Returns a block in one region, aligned to its size up to a page. It is not cleared."""
        size = 1 << max(size - 1, 63).bit_length()
        with self._lock:
            address = self._free[size].pop() if self._free[size] else self._grow_heap(size)
            self._sizes[address] = size
        return address

    def _grow_heap(self, size: int) -> int:
        for region in itertools.islice(self._turns, len(self._heap_tops)):
            address = align_up(self._heap_tops[region], min(size, PAGE_BYTES))
            if address + size <= region.end:
                self._heap_tops[region] = address + size
                return address
        raise MemoryError(f"no room for {size} bytes: give the front end more guest memory")

    def free(self, address: int) -> None:
        with self._lock:
            self._free[self._sizes.pop(address)].append(address)

    def region_of(self, address: int) -> Region:
        for region in self.regions:
            if region.address <= address < region.end:
                return region
        raise ValueError(f"address {address:#x} is outside guest memory")

    def user_address(self, address: int) -> int:
        region = self.region_of(address)
        return region.user_address + address - region.address

    def view(self, address: int, size: int) -> memoryview:
        """Live bytes, cut short at the end of the region."""
        region = self.region_of(address)
        start = address - region.address
        return region.view[start : start + size]

    def _views(self, address: int, size: int) -> Iterator[memoryview]:
        end = address + size
        while address < end:
            view = self.view(address, end - address)
            yield view
            address += len(view)

    def read(self, address: int, size: int) -> bytes:
        return b"".join(self._views(address, size))

    def write(self, address: int, data: bytes) -> None:
        done = 0
        for view in self._views(address, len(data)):
            view[:] = data[done : done + len(view)]
            done += len(view)


def pages_of(address: int, size: int) -> set[int]:
    return set(range(address // PAGE_BYTES, (address + size - 1) // PAGE_BYTES + 1))


class DirtyLog(SharedFile):
    """One bit for each page of guest memory below `end_address`."""

    def __init__(self, end_address: int) -> None:
        size = align_up(end_address, 64 * PAGE_BYTES) // (8 * PAGE_BYTES)
        super().__init__(create_memfd(size), size)

    def pages(self) -> set[int]:
        words = self.view.cast("Q")
        return {
            index * 64 + bit
            for index, word in enumerate(words)
            if word
            for bit in range(64)
            if word >> bit & 1
        }

    def clear(self) -> None:
        """Not atomic: call it only while the back end writes nothing."""
        self.view[:] = bytes(self.size)

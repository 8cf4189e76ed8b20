"""How a request's bytes are cut into descriptors and placed in guest memory."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# From the sizes of one direction's parts (header and data, say) to the sizes of its segments.
Cut = Callable[[Sequence[int]], Sequence[int]]


def by_part(parts: Sequence[int]) -> Sequence[int]:
    return parts


def merged(parts: Sequence[int]) -> Sequence[int]:
    return [sum(parts)]


def pieces_of(size: int) -> Cut:
    """Cuts each part into segments of at most `size` bytes."""
    return lambda parts: [min(size, part - at) for part in parts for at in range(0, part, size)]


def cut_at(*offsets: int) -> Cut:
    """Ignores the parts and cuts at these offsets. Negative ones count from the end."""

    def cut(parts: Sequence[int]) -> Sequence[int]:
        total = sum(parts)
        inside = sorted({offset % total for offset in offsets if 0 < abs(offset) < total})
        return [end - start for start, end in zip([0, *inside], [*inside, total], strict=True)]

    return cut


@dataclass(frozen=True)
class Layout:
    cut: Cut = by_part
    # Each segment starts this far past an aligned address.
    skew_bytes: int = 0
    indirect: bool = False
    # Split rings only: segments in the ring ahead of the indirect table, and that table's order.
    direct_segments: int = 0
    backwards: bool = False
    # Where the largest segment goes, in memory that the caller owns.
    data_address: int | None = None


PLAIN = Layout()
INDIRECT = Layout(indirect=True)


def random_layout(rng: random.Random, size: int, indirect_allowed: bool, odd: bool) -> Layout:
    """What Linux sends or, half the time if `odd`, up to 10 segments that are cut anywhere."""
    indirect = indirect_allowed and rng.random() < 0.5
    if not odd or rng.random() < 0.5:
        return Layout(indirect=indirect)
    offsets = [rng.randint(-size, size) for _ in range(rng.randrange(4))] + [rng.randint(-20, 20)]
    return Layout(cut_at(*offsets), rng.randrange(8), indirect, backwards=rng.random() < 0.5)

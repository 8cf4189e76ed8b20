"""Sizes as people write them. A suffix is a power of 1024, as for qemu-img and truncate."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) ?([a-zA-Z]+)")
_UNITS = {"B": 1} | {
    prefix + ending: KIB ** (index + 1)
    for index, prefix in enumerate(_PREFIXES)
    for ending in ("", "IB")
}


def suffixed_bytes(text: str) -> Fraction | None:
    """The bytes in 20G or 1.5TiB. None for text that is not a number with a suffix."""
    match = _SIZE.fullmatch(text)
    if not match:
        return None
    number, suffix = match[1], match[2].upper()
    if suffix in _UNITS:
        return Fraction(number) * _UNITS[suffix]
    if suffix[0] in _PREFIXES and suffix[1:] == "B":
        raise ArgumentTypeError(
            f"{text} could be a power of 1000 or of 1024; for the latter, write {number}{suffix[0]}"
        )
    raise ArgumentTypeError(f"the suffix of {text} must be one of B, {', '.join(_PREFIXES)}")


def count_of(text: str, unit: int, unit_name: str) -> int:
    """A bare number is a count of units already. Nothing is rounded."""
    size = suffixed_bytes(text)
    if size is None:
        try:
            return int(text)
        except ValueError:
            raise ArgumentTypeError(
                f"must be a whole number of {unit_name}, or have a suffix as in 20G, not {text}"
            ) from None
    if size % unit:
        raise ArgumentTypeError(f"{text} is not a whole number of {unit_name}")
    return size // unit


def readable_size(count: float) -> str:
    for prefix in _PREFIXES:
        count /= KIB
        if round(count, 1) < KIB or prefix == _PREFIXES[-1]:
            break
    return f"{count:.1f} {prefix}iB"

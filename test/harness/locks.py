"""The lock that a daemon holds on an image while it may write to it."""

import fcntl
import struct
from pathlib import Path
from typing import IO


def try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    with path.open("r+b") as file:
        return not try_lock(file)

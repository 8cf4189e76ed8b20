"""Boots Linux guests in QEMU, under software emulation. doc/testing.md shows how to use it.

Standard library only, because scripts/run.sh uses it too.
"""

from .firmware import boot_firmware, write_boot_disk
from .guest import CommandError, Guest, Job, Result
from .qemu import Qemu, newer_qemu, system_qemu
from .vm import GuestError, QmpError, Vm

__all__ = [
    "CommandError",
    "Guest",
    "GuestError",
    "Job",
    "Qemu",
    "QmpError",
    "Result",
    "Vm",
    "boot_firmware",
    "newer_qemu",
    "system_qemu",
    "write_boot_disk",
]

"""Booting from a disk, so that SeaBIOS's drivers do the I/O rather than Linux's."""

from contextlib import closing
from pathlib import Path

from .cache import output_of
from .qemu import Qemu, system_qemu
from .vm import Vm


def write_boot_disk(image: Path, text: str) -> None:
    """Makes a 16 MiB disk that, booted, copies the text from sector 1 to sector 2 and prints it."""
    output_of("as", "--32", "-o", image, Path(__file__).with_name("boot_sector.s"))
    output_of("objcopy", "--output-target=binary", "--only-section=.text", image)
    with image.open("ab") as disk:
        disk.write(text.encode())
        disk.truncate(16 << 20)


def boot_firmware(*arguments: str | Path, expect: str, qemu: Qemu | None = None) -> None:
    """Boots from the disk in these QEMU arguments, and waits for it to print the text."""
    with closing(Vm(qemu or system_qemu(), (*arguments, "-boot", "reboot-timeout=0"))) as vm:
        vm.wait_console(expect)

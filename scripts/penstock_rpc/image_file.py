"""An image file that nobody vouches for: it must not lead us to read any other file."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from . import qemu
from .client import ClientError

# Asking qemu-img would have it open, for one, the files that a VMDK descriptor names.
_QCOW_MAGIC = b"QFI\xfb"
_OTHER_FORMATS = {
    "VMDK": (b"KDMV", b"COWD", b"# Disk DescriptorFile"),
    "VHD": (b"conectix",),
    "VHDX": (b"vhdxfile",),
    "VDI": (b"<<< ",),
    "QED": (b"QED\0",),
}
_COMPRESSED = (b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")


class ImageFile:
    """It stays open, so that what was checked is what is read."""

    def __init__(self, path: Path, *, follow_link: bool) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (0 if follow_link else os.O_NOFOLLOW))
        self.status = os.fstat(self.fd)
        self._is_device = stat.S_ISBLK(self.status.st_mode)
        if not self._is_device and not stat.S_ISREG(self.status.st_mode):
            self.close()
            raise ClientError(f"{path} is neither a file nor a block device")

    def close(self) -> None:
        os.close(self.fd)

    def guess_format(self) -> str:
        """A raw disk begins with whatever its guest wrote there, so any doubt is the user's."""
        head, suffix = os.pread(self.fd, 512, 0), self.path.suffix.lower()
        if head.startswith(_QCOW_MAGIC):
            if self._is_device or suffix == ".raw":
                raise ClientError(
                    "it should be raw, but begins like qcow2; say which it is with --format"
                )
            return "qcow2"
        as_raw = "or give --format raw to take it as it is"
        if suffix == ".qcow2":
            raise ClientError(f"it is not the qcow2 image that its name says; check it, {as_raw}")
        if head.startswith(_COMPRESSED):
            raise ClientError(f"it is compressed; unpack it, {as_raw}")
        for name, magics in _OTHER_FORMATS.items():
            if head.startswith(magics) or suffix == f".{name.lower()}":
                raise ClientError(
                    f"it is a {name} image; if you trust it, convert it with "
                    f"qemu-img convert -O qcow2, {as_raw}"
                )
        return "raw"

    def inspect_raw(self) -> int:
        """Returns the disk's size."""
        return int(qemu.info(qemu.raw_image(self.fd))["virtual-size"])

    def inspect_qcow2(self, backing_name: str | None = None) -> int:
        """Returns the disk's size, if the image is sound and names that backing file alone."""
        image = qemu.qcow2_image(self.fd)
        about = qemu.info(image)
        if about.get("backing-filename") != backing_name:
            raise ClientError(
                f"its backing file is '{about.get('backing-filename', '')}', which is not read; if "
                "you trust it, make one whole image with qemu-img convert -O qcow2"
            )
        if {"data-file", "data-file-raw"} & about["format-specific"]["data"].keys():
            raise ClientError(
                "its data is in an external file, which is not read; if you trust it, make one "
                "whole image with qemu-img convert -O qcow2"
            )
        if about.get("encrypted"):
            raise ClientError("it is encrypted; decrypt it with qemu-img convert")
        try:
            qemu.check(image)
        except qemu.ToolError as error:
            raise ClientError(f"it is damaged or cut short: {error}") from None
        return int(about["virtual-size"])

    def check_unchanged(self) -> None:
        now, then = ((each.st_size, each.st_ctime_ns) for each in (os.fstat(self.fd), self.status))
        if now != then and not self._is_device:
            raise ClientError(f"{self.path} changed while it was being read; try again")

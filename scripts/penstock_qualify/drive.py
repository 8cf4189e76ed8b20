"""The drive under test: what it is, whether it is empty, and moving it between drivers."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

SCRIPTS = Path(__file__).resolve().parents[1]
MIB = 1 << 20
SAMPLE_BYTES = 64 << 10
MOST_SAMPLES = 4096
PATIENCE_S = 120

T = TypeVar("T")


class QualifyError(Exception):
    """Why the drive cannot be tried, or has failed."""


def wait_for(look: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        if time.monotonic() > deadline:
            raise QualifyError(f"waited {PATIENCE_S} s in vain for {what}")
        time.sleep(0.05)
    return found


def read_text(path: Path) -> str:
    try:
        return re.sub(r"[^ -~]", "?", path.read_text(errors="replace").strip())
    except OSError:
        return ""


class Disk:
    """A namespace under the kernel's driver, opened alone and past the page cache."""

    def __init__(self, node: Path, flags: int = os.O_RDONLY) -> None:
        try:
            self._fd = os.open(node, flags | os.O_DIRECT | os.O_EXCL)
        except OSError as error:
            raise QualifyError(f"cannot have {node} alone: {error.strerror}") from error
        self.size = os.lseek(self._fd, 0, os.SEEK_END)
        self._buffer = memoryview(mmap.mmap(-1, MIB))

    def close(self) -> None:
        os.close(self._fd)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._buffer[: os.preadv(self._fd, [self._buffer[:length]], offset)])

    def fill(self, span: int, mebibyte: bytes) -> None:
        self._buffer[:] = mebibyte
        for offset in range(0, span, MIB):
            os.pwritev(self._fd, [self._buffer], offset)
        os.fsync(self._fd)

    def find_data(self, span: int) -> int | None:
        """Reads all that will be written, the end, and samples of the rest."""
        step = max(self.size // MOST_SAMPLES // MIB, 1) * MIB
        places = [(offset, MIB) for offset in range(0, min(span, self.size), MIB)]
        places += [(max(self.size - MIB, 0), MIB)]
        places += [(offset, SAMPLE_BYTES) for offset in range(span, self.size, step)]
        for offset, length in places:
            data = self.read(offset, length)
            if data not in (bytes(len(data)), b"\xff" * len(data)):
                return offset
        return None


class Drive:
    def __init__(self, address: str) -> None:
        match = re.fullmatch(r"([0-9a-f]{4,}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]", address.lower())
        if not match:
            raise QualifyError(f"{address!r} is not a PCI address such as 0000:5e:00.0")
        self.address = match[0] if match[1] else f"0000:{match[0]}"
        self.folder = Path("/sys/bus/pci/devices", self.address)
        if read_text(self.folder / "class") != "0x010802":
            raise QualifyError(f"{self.address} is no NVMe drive; `setup.sh status` lists them")
        if self.driver != "nvme":
            raise QualifyError(
                f"{self.address} is not on the kernel's driver, so its data cannot be seen; run "
                f"`PCI_ALLOWED={self.address} setup.sh reset`"
            )
        self.has_iommu = (self.folder / "iommu_group").exists()
        nodes = self._nodes()
        if not nodes:
            raise QualifyError(f"{self.address} has no namespace; `nvme create-ns` makes one")
        self.nsid = min(nodes)

    @property
    def driver(self) -> str:
        link = self.folder / "driver"
        return link.resolve().name if link.exists() else "no driver"

    def _nodes(self) -> dict[int, Path]:
        """With multipath, the disk nvme0n1 stands for the hidden path nvme0c0n1."""
        nodes = {}
        for folder in self.folder.glob("nvme/*/nvme*n*"):
            if nsid := read_text(folder / "nsid"):
                nodes[int(nsid)] = Path("/dev", re.sub(r"c[0-9]+", "", folder.name))
        return nodes

    @property
    def node(self) -> Path:
        """Its name may change each time that the kernel gets the drive back."""

        def look() -> Path | None:
            node = self._nodes().get(self.nsid)
            return node if node and node.exists() else None

        return wait_for(look, "the kernel's driver to bring the namespace back")

    def describe(self) -> dict[str, str]:
        """Without the serial number, since the report is for a public place."""
        controller = next(self.folder.glob("nvme/*"))
        disk = Path("/sys/block", self.node.name)
        facts = {
            "Model": [controller / "model"],
            "Firmware": [controller / "firmware_rev"],
            "PCI vendor and device": [self.folder / "vendor", self.folder / "device"],
            "Link speed and width": [
                self.folder / "current_link_speed",
                self.folder / "current_link_width",
            ],
            "Block size": [disk / "queue/logical_block_size"],
            "Cache": [disk / "queue/write_cache"],
        }
        return {name: ", ".join(map(read_text, paths)) for name, paths in facts.items()}

    def check_is_empty(self, span: int) -> int:
        """Returns how much of `span` the first namespace has room for."""
        room = 0
        for nsid, node in sorted(self._nodes().items()):
            with contextlib.closing(Disk(node)) as disk:
                if not disk.size:
                    raise QualifyError(f"the kernel cannot read {node}, so it may hold data")
                offset = disk.find_data(span)
                room = disk.size if nsid == self.nsid else room
            if offset is not None:
                raise QualifyError(
                    f"{node} holds data, at {offset // MIB} MiB, and nothing has been changed. If "
                    f"that data may be lost, erase it with `blkdiscard {node}`, and if that is "
                    "not enough with `blkdiscard -z`"
                )
        if room < 2 * MIB:
            raise QualifyError(f"{self.node} is smaller than 2 MiB")
        return min(span, room) // (2 * MIB) * 2 * MIB

    def _setup(self, mode: str) -> str:
        huge = {"SKIP_HUGE": "yes"} if self.has_iommu else {"HUGEMEM": "512"}
        own = {"PCI_ALLOWED": self.address, "PERSIST": "no"}
        own |= {"TARGET_USER": "", "SUDO_USER": ""}  # so that hugetlbfs keeps its owner
        folder = SCRIPTS if (SCRIPTS / "setup.sh").exists() else SCRIPTS / "scripts"
        return subprocess.run(
            [folder / "setup.sh", mode],
            env={**huge, **os.environ, **own},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        ).stdout.strip()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """From the kernel, for as long as this lasts."""
        with contextlib.suppress(OSError):  # udev has a new or changed disk open for a moment
            subprocess.run(["udevadm", "settle"], capture_output=True, check=False)
        try:
            said = self._setup("config")
            if self.driver == "nvme":
                raise QualifyError(f"setup.sh did not take the drive: {said}")
            yield
        finally:
            if self.driver != "nvme":
                said = self._setup("reset")
                if self.driver != "nvme":
                    raise QualifyError(f"setup.sh did not give the drive back: {said}")

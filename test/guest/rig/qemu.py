"""The emulators to choose from, and the arguments that differ between their releases."""

import functools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from .cache import cached, output_of, private_apt, unpack_packages

NEWER_VERSION = (10, 1)
NEWER_SUITES = ("trixie", "trixie-backports")


@dataclass(frozen=True)
class Qemu:
    command: tuple[str, ...]
    kvm: bool = False
    """For benchmarks only: where /dev/kvm has no hardware behind it, the guest hangs."""

    @functools.cached_property
    def version(self) -> tuple[int, int]:
        found = re.search(r"version (\d+)\.(\d+)", output_of(*self.command, "--version"))
        assert found
        return int(found[1]), int(found[2])

    def vhost_user(
        self, kind: str, socket: Path, *, reconnect: bool = False, **properties: object
    ) -> list[str]:
        """Arguments for a "blk" or "scsi" device, whose id is the socket's name.

        num_queues=2, packed=True gives num-queues=2,packed=on.
        """
        chardev = f"socket,id={socket.name}-socket,path={socket}"
        if reconnect:
            chardev += ",reconnect-ms=100" if self.version >= (9, 2) else ",reconnect=1"
        device = f"vhost-user-{kind}-pci,id={socket.name},chardev={socket.name}-socket"
        for name, value in properties.items():
            text = ("on" if value else "off") if isinstance(value, bool) else value
            # QEMU spells this one property of its SCSI device with an underscore.
            as_it_is = (kind, name) == ("scsi", "num_queues")
            device += f",{name if as_it_is else name.replace('_', '-')}={text}"
        return ["-chardev", chardev, "-device", device]

    @staticmethod
    def vfio_user(socket: Path) -> list[str]:
        address = {"type": "unix", "path": str(socket)}
        return ["-device", json.dumps({"driver": "vfio-user-pci", "socket": address})]


@functools.cache
def system_qemu() -> Qemu:
    """The distribution's own: 7.2 on Debian 12."""
    return Qemu(("qemu-system-x86_64",))


@functools.cache
def newer_qemu() -> Qemu:
    """One that has vfio-user-pci and reconnects vhost-user-scsi: 11, from Debian's backports."""
    if system_qemu().version >= NEWER_VERSION:
        return system_qemu()
    usr = cached("qemu-1", _download) / "root/usr"
    lib = usr / "lib/x86_64-linux-gnu"
    return Qemu((
        "env", f"QEMU_MODULE_DIR={lib}/qemu",
        f"{lib}/ld-linux-x86-64.so.2", "--library-path", str(lib),
        f"{usr}/bin/qemu-system-x86_64", "-L", f"{usr}/share/qemu", "-L", f"{usr}/share/seabios",
    ))  # fmt: skip


def _download(folder: Path) -> None:
    """Has apt fetch QEMU and all that it needs, as if for a machine with nothing installed."""
    mirrors = output_of(
        "apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"
    ).split()
    mirror = mirrors[0] if mirrors else "http://deb.debian.org/debian"
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    state = folder / "apt"
    sources = [f"deb [signed-by={keyring}] {mirror} {suite} main" for suite in NEWER_SUITES]
    apt = private_apt(state, sources)
    output_of(
        *apt, "install", "--download-only", "--no-install-recommends",
        "--target-release", NEWER_SUITES[-1], "qemu-system-x86",
    )  # fmt: skip
    unpack_packages(state / "archives", folder / "root")
    shutil.rmtree(state)

"""A libvirt daemon of the test's own, with its own folders and socket, and no network.

It runs without privileges, as `nobody` where the test is root, and so changes nothing on the host.
"""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from harness.wait import wait_until

from .cache import output_of
from .guest import Guest
from .vm import TIMEOUT_S, GuestError

USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())


class Libvirt:
    def __init__(self) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="plv"))
        (self.dir / "config/libvirt").mkdir(parents=True)
        (self.dir / "config/libvirt/qemu.conf").write_text(
            'stdio_handler = "file"\nsecurity_driver = "none"\nmax_core = 0\n'
        )
        # The others would look at the host's networks and devices.
        (driver,) = Path("/usr/lib").glob("*/libvirt/connection-driver/libvirt_driver_qemu.so")
        (self.dir / "drivers").mkdir()
        shutil.copy(driver, self.dir / "drivers")
        output_of("chown", "--recursive", str(USER.pw_uid), self.dir)
        become = [f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
        as_user = [
            "setpriv", *(become if os.geteuid() == 0 else ()), "--pdeathsig=KILL",
            "env", "--ignore-environment", "PATH=/usr/sbin:/usr/bin", f"HOME={self.dir}",
            f"XDG_RUNTIME_DIR={self.dir}", f"XDG_CONFIG_HOME={self.dir}/config",
            f"LIBVIRT_DRIVER_DIR={self.dir}/drivers", "LIBVIRT_AUTOSTART=0",
            *(f"DBUS_{bus}_BUS_ADDRESS=unix:path={self.dir}/none" for bus in ("SYSTEM", "SESSION")),
        ]  # fmt: skip
        control = self.dir / "libvirt/libvirt-sock"
        self.virsh_command = [*as_user, "virsh", "-c", f"qemu+unix:///session?socket={control}"]
        with (self.dir / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [*as_user, "libvirtd"], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_until(lambda: control.exists() or self._process.poll() is not None, "libvirtd")

    def virsh(self, *words: str | Path) -> str:
        return output_of(*self.virsh_command, *words, cwd=self.dir)

    def emulated(self, domain_xml: str) -> ElementTree.Element:
        """The domain under software emulation, with its first serial port in the file `console`."""
        domain = ElementTree.fromstring(domain_xml)
        domain.set("type", "qemu")
        domain.find("devices").append(
            ElementTree.fromstring(
                f"<serial type='file'><source path='{self.dir}/console'/></serial>"
            )
        )
        return domain

    @property
    def console(self) -> str:
        file = self.dir / "console"
        return file.read_text(errors="replace") if file.exists() else ""

    def close(self) -> None:
        try:
            if self._process.poll() is None:
                for name in self.virsh("list", "--name").split():
                    self.virsh("destroy", name)
        finally:
            self._process.terminate()
            self._process.wait()
            print(f"--- libvirtd\n{(self.dir / 'log').read_text()}")
            shutil.rmtree(self.dir)


class _Domain:
    """As much of a Vm as a Guest needs to run commands."""

    def __init__(self, libvirt: Libvirt) -> None:
        self._libvirt = libvirt
        self.agent_path = libvirt.dir / "agent"
        self._listener = socket.create_server(str(self.agent_path), family=socket.AF_UNIX)
        self._listener.settimeout(TIMEOUT_S)
        os.chown(self.agent_path, USER.pw_uid, -1)
        self.serial = socket.socket(socket.AF_UNIX)

    def accept(self) -> None:
        self.serial.close()
        self.serial = self._listener.accept()[0]

    def error(self, what: str) -> GuestError:
        return GuestError(f"{what}\n--- console\n{self._libvirt.console[-8000:]}")

    def close(self) -> None:
        self.serial.close()
        self._listener.close()


class LibvirtGuest(Guest):
    """Defines the domain anew, so that it boots the rig's Linux, and starts it."""

    def __init__(self, libvirt: Libvirt, domain: ElementTree.Element, **options) -> None:
        self._libvirt, self._domain = libvirt, domain
        super().__init__(share_root=False, **options)

    def _new_vm(self) -> _Domain:
        vm, folder = _Domain(self._libvirt), self._libvirt.dir
        boot = dict(zip(self._boot_arguments[::2], self._boot_arguments[1::2], strict=True))
        system = self._domain.find("os")
        for tag in ("kernel", "initrd"):
            copy = shutil.copyfile(boot[f"-{tag}"], folder / tag)
            ElementTree.SubElement(system, tag).text = str(copy)
        ElementTree.SubElement(system, "cmdline").text = boot["-append"]
        agent = f"<serial type='unix'><source mode='connect' path='{vm.agent_path}'/></serial>"
        self._domain.find("devices").append(ElementTree.fromstring(agent))
        ElementTree.ElementTree(self._domain).write(folder / "linux.xml")
        self._libvirt.virsh("define", folder / "linux.xml")
        self._libvirt.virsh("start", self._domain.findtext("name"))
        vm.accept()
        return vm

    def follow_restart(self) -> None:
        """After `virsh destroy` and `virsh start`."""
        self.vm.accept()
        self._reply(TIMEOUT_S)

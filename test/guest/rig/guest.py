"""A Linux guest that runs commands. The other end of the conversation is init.sh.

One thread at a time may use a guest. Once a request has timed out, every later one fails at once.
"""

import itertools
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .initramfs import write_initramfs
from .kernel import Kernel
from .qemu import Qemu, system_qemu
from .vm import TIMEOUT_S, GuestError, Vm

# A kernel that fails ends QEMU.
KERNEL_ARGUMENTS = "console=ttyS0 loglevel=5 panic=-1 oops=panic"
# Checks that a busy host would trip.
KERNEL_ARGUMENTS += " no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1"
# Work that is slow to emulate, and that no test needs.
KERNEL_ARGUMENTS += " mitigations=off cryptomgr.notests init_on_alloc=0 audit=0 lsm=capability"
KERNEL_ARGUMENTS += " rodata=off initcall_blacklist=tracer_init_tracefs,trace_eval_init"
KERNEL_ARGUMENTS += ",init_blk_tracer,crypto_kdf108_init,slab_sysfs_init,cubictcp_register"
# At the same addresses each time, a program's code is translated only once.
KERNEL_ARGUMENTS += " norandmaps"

SHARE_MODULES = ("9pnet_virtio", "9p", "overlay")
SHARE_ARGUMENTS = (
    "-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap",
    "-device", "virtio-9p-pci,fsdev=host,mount_tag=host,addr=0x1e",
)  # fmt: skip


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    """Standard output and standard error, as they came."""


def _counter_khz() -> int:
    """The host's, which a guest shares. One that times it on a busy host can be far out."""
    (bogomips, *_) = re.findall(r"^bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text(), re.M)
    return round(float(bogomips) * 500)


class CommandError(AssertionError):
    """A command in the guest ended with a status other than 0."""


class Job:
    """A command that runs in the guest while the test goes on. It survives a migration."""

    def __init__(self, guest: "Guest", number: int, command: str) -> None:
        self._guest = guest
        self._number = number
        self._command = command
        self._result: Result | None = None
        escaped = "".join(
            chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\0{byte:03o}"
            for byte in command.encode()
        )
        self.pid, _ = guest.request(f"start {number} '{escaped}'")

    @property
    def running(self) -> bool:
        return not self._result and self._guest.request(f"running {self.pid}")[0] == 1

    @property
    def output(self) -> str:
        """What it has written so far."""
        return self._guest.request(f"output {self._number} 0")[1]

    def signal(self, number: int = signal.SIGTERM) -> None:
        """Signals the command and its children. To get a program's own status, `exec` it."""
        self._guest.request(f"signal {self.pid} {int(number)}")

    def wait(self, *, check: bool = True, timeout_s: float = TIMEOUT_S) -> Result:
        if not self._result:
            try:
                reply = self._guest.request(f"finish {self._number} {self.pid}", timeout_s)
            except GuestError as error:
                raise GuestError(f"{self._command}\n{error}") from None
            self._result = Result(*reply)
        if check and self._result.status:
            raise CommandError(
                f"status {self._result.status} from: {self._command}\n{self._result.output}"
            )
        return self._result


class Guest:
    """Boots when it is made.

    arguments: more for QEMU. Disks get their names (vda, vdb) in this order.
    modules: loaded at boot, with what they depend on.
    share_root: the guest's root is the host's, with the guest's changes kept in its memory. It
        may not see what the host changes later. Without it the guest has busybox and `programs`,
        and can migrate.
    programs: copied into the initramfs with their libraries, where share_root is off.
    """

    def __init__(
        self,
        *arguments: str | Path,
        modules: Iterable[str] = (),
        share_root: bool = True,
        programs: Iterable[str | Path] = (),
        qemu: Qemu | None = None,
        cpus: int = 2,
        memory_mib: int = 1024,
        numa_nodes: int = 1,
        kernel_arguments: str = "",
    ) -> None:
        kernel = Kernel()
        self.qemu = qemu or system_qemu()
        self._size = (cpus, memory_mib, numa_nodes)
        self._numbers = itertools.count()
        self._failure: str | None = None
        self._initramfs = tempfile.NamedTemporaryFile(prefix="initramfs")  # noqa: SIM115
        write_initramfs(
            Path(self._initramfs.name),
            kernel.modules(["virtio_pci", *(SHARE_MODULES if share_root else ()), *modules]),
            () if share_root else ("bash", *programs),
        )
        for_init = (
            f"share_root={share_root:d} kernel_modules={kernel.module_folder}"
            f" bash={shutil.which('bash')}"
        )
        # With -icount, the counter counts instructions.
        clock = "" if "-icount" in arguments else f"tsc_early_khz={_counter_khz()}"
        self._boot_arguments = (
            "-kernel", kernel.image, "-initrd", self._initramfs.name,
            "-append", f"{KERNEL_ARGUMENTS} {clock} {for_init} {kernel_arguments}",
            *(SHARE_ARGUMENTS if share_root else ()),
        )  # fmt: skip
        self.vm = self._new_vm(*arguments)
        try:
            self._reply(TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def _new_vm(self, *arguments: str | Path) -> Vm:
        # The test's own come first, because an IOMMU must precede every other PCI device.
        return Vm(self.qemu, (*arguments, *self._boot_arguments), *self._size)

    def __enter__(self) -> "Guest":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.vm.close()
        self._initramfs.close()

    def run(self, command: str, *, check: bool = True, timeout_s: float = TIMEOUT_S) -> Result:
        """Runs a script as root, with bash -e -o pipefail. With check, a failure raises."""
        return self.start(command).wait(check=check, timeout_s=timeout_s)

    def output(self, command: str) -> str:
        """What a command that must succeed prints, without the white space around it."""
        return self.run(command).output.strip()

    def start(self, command: str) -> Job:
        """Like run(), in the background."""
        return Job(self, next(self._numbers), command)

    def wait_until(self, condition: str) -> None:
        """Waits for a shell command to succeed."""
        self.run(f"until {condition}; do sleep 0.1; done")

    def qmp(self, command: str, /, **arguments: Any) -> Any:
        return self.vm.qmp(command, **arguments)

    def reboot(self) -> None:
        """The kernel shuts its devices down and starts afresh, in the same QEMU."""
        self.qmp("set-action", reboot="reset")
        self.request("reboot -f")
        self.qmp("set-action", reboot="shutdown")

    def migrate(self, *arguments: str | Path, meanwhile: Callable[[], None] | None = None) -> None:
        """Moves to a new QEMU that has these arguments instead, and ends the old one.

        meanwhile() is called again and again during the copy, to tune it through qmp(), say.
        """
        target = self._new_vm(*arguments, "-incoming", "defer")
        try:
            uri = f"unix:{target.dir}/migration"
            target.qmp("migrate-incoming", uri=uri)
            self.qmp("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
            self.qmp("migrate", uri=uri)
            deadline = time.monotonic() + TIMEOUT_S
            while (progress := self.qmp("query-migrate")).get("status") != "completed":
                if progress.get("status") in ("failed", "cancelled") or time.monotonic() > deadline:
                    raise self.vm.error(f"no migration: {progress}\n--- target\n{target.log}")
                if meanwhile:
                    meanwhile()
                time.sleep(0.05)
            target.wait_event("RESUME")
            self.vm, target = target, self.vm
        finally:
            target.close()

    def request(self, line: str, timeout_s: float = TIMEOUT_S) -> tuple[int, str]:
        """Has init.sh evaluate one line, and returns its reply."""
        if self._failure:
            raise GuestError(f"the guest failed earlier: {self._failure}")
        return self._reply(timeout_s, line.encode() + b"\n")

    def _reply(self, timeout_s: float, request: bytes = b"") -> tuple[int, str]:
        self.vm.serial.settimeout(timeout_s)
        try:
            self.vm.serial.sendall(request)
            with self.vm.serial.makefile("rb") as serial:
                header = serial.readline()
                if not header.endswith(b"\n"):
                    raise ConnectionResetError("QEMU exited")
                # A kernel that probes the port, as after a reboot, may send stray bytes first.
                number, length = map(int, header.lstrip(b"\0\xff").split())
                data = serial.read(length)
                if len(data) < length:
                    raise ConnectionResetError("QEMU exited")
        except OSError as cause:
            self._failure = str(cause)
            raise self.vm.error(f"no reply from the guest: {cause}") from None
        return number, data.decode(errors="replace")

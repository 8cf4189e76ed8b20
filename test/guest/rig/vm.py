"""One QEMU process: its monitor, its console and its second serial port. It knows no guest."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .qemu import Qemu

# Only a failing test waits this long.
TIMEOUT_S = float(os.environ.get("PENSTOCK_GUEST_TIMEOUT_S", "600"))


class GuestError(Exception):
    """QEMU or its guest ended, or stopped answering."""


class QmpError(Exception):
    """QEMU refused a monitor command."""


def _memory(memory_mib: int, numa_nodes: int) -> list[str]:
    """With several nodes, each has one CPU and a share of the memory."""
    backend = f"memory-backend-memfd,size={memory_mib // numa_nodes}M,share=on,id=mem"
    if numa_nodes == 1:
        return ["-object", backend, "-machine", "memory-backend=mem"]
    words = ["-smp", f"sockets={numa_nodes}"]
    for node in range(numa_nodes):
        words += ["-object", f"{backend}{node}", "-numa", f"node,cpus={node},memdev=mem{node}"]
    return words


class Vm:
    def __init__(
        self,
        qemu: Qemu,
        arguments: Iterable[str | Path],
        cpus: int = 1,
        memory_mib: int = 128,
        numa_nodes: int = 1,
    ) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="pvm"))
        self._events: list[dict[str, Any]] = []
        self._monitor, monitor_peer = socket.socketpair()
        self.serial, serial_peer = socket.socketpair()
        self._monitor.settimeout(TIMEOUT_S)
        self._replies = self._monitor.makefile("rb")
        (self.dir / "console").touch()
        # Nehalem is the least that DPDK runs on, and later instruction sets are slow to emulate.
        accelerator, cpu = ("kvm", "host") if qemu.kvm else ("tcg", "Nehalem,+rdtscp")
        command = [
            "setpriv", "--pdeathsig=KILL", *qemu.command,
            "-nodefaults", "-no-user-config", "-display", "none", "-action", "reboot=shutdown",
            "-accel", accelerator, "-cpu", cpu, "-smp", str(cpus), "-m", f"{memory_mib}M",
            *_memory(memory_mib, numa_nodes),
            "-machine", "q35,sata=off,smbus=off,i8042=off,smm=off",
            "-chardev", f"socket,id=monitor,fd={monitor_peer.fileno()}",
            "-qmp", "chardev:monitor",
            "-chardev", f"socket,id=agent,fd={serial_peer.fileno()}",
            "-serial", f"file:{self.dir}/console", "-serial", "chardev:agent",
            *map(str, arguments),
        ]  # fmt: skip
        with monitor_peer, serial_peer, (self.dir / "log").open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(monitor_peer.fileno(), serial_peer.fileno()),
            )
        try:
            self._receive()
            self.qmp("qmp_capabilities")
        except BaseException:
            self.close()
            raise

    @property
    def console(self) -> str:
        """What the guest wrote to its first serial port."""
        return (self.dir / "console").read_text(errors="replace")

    @property
    def log(self) -> str:
        """What QEMU itself printed."""
        return (self.dir / "log").read_text(errors="replace")

    def error(self, what: str) -> GuestError:
        return GuestError(f"{what}\n--- QEMU\n{self.log}--- console\n{self.console[-8000:]}")

    def _receive(self) -> dict[str, Any]:
        try:
            line = self._replies.readline()
        except OSError as cause:
            raise self.error(f"QEMU's monitor: {cause}") from None
        if not line:
            raise self.error("QEMU exited")
        return json.loads(line)

    def qmp(self, command: str, /, **arguments: Any) -> Any:
        """Returns a monitor command's result. Pass names with dashes as **{"qom-type": ...}."""
        try:
            self._monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        except OSError as cause:
            raise self.error(f"QEMU's monitor: {cause}") from None
        while "event" in (reply := self._receive()):
            self._events.append(reply)
        if "error" in reply:
            raise QmpError(f"{command}: {reply['error']['desc']}")
        return reply["return"]

    def wait_event(self, name: str, **data: Any) -> dict[str, Any]:
        """Takes the oldest such event, which may have come already, and returns its data."""
        while True:
            for event in self._events:
                if event["event"] == name and data.items() <= event.get("data", {}).items():
                    self._events.remove(event)
                    return event.get("data", {})
            self._events.append(self._receive())

    def wait_console(self, text: str) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while text not in self.console:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.error(f"the console never showed {text!r}")
            time.sleep(0.02)

    def close(self) -> None:
        """Pulls the plug: a QEMU that waits for a stuck back end would not act on SIGTERM."""
        self.process.kill()
        self.process.wait()
        for channel in (self._replies, self._monitor, self.serial):
            channel.close()
        shutil.rmtree(self.dir, ignore_errors=True)

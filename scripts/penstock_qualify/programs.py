"""Running the daemon and penstock-perf on the drive."""

from __future__ import annotations

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock_rpc.client import Client, Params

from .drive import PATIENCE_S, Drive, QualifyError, wait_for

CONTROLLER = "Drive"

Call = tuple[str, Params]


def attach_call(drive: Drive) -> Call:
    where = {"trtype": "PCIe", "traddr": drive.address}
    return "bdev_nvme_attach_controller", {"name": CONTROLLER, **where}


def bdev_name(drive: Drive) -> str:
    return f"{CONTROLLER}n{drive.nsid}"


@dataclass
class Programs:
    """They all write to one log, and have their sockets beside it."""

    bin: Path
    scratch: Path

    @property
    def log(self) -> Path:
        return self.scratch / "log"

    def start(self, name: str, *arguments: object) -> subprocess.Popen[bytes]:
        words = [str(word) for word in (self.bin / name, "--silence-noticelog", *arguments)]
        with self.log.open("ab") as log:
            return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=log)

    def measure(self, call: Call, bdev: str, *arguments: object) -> Any:
        config, results = self.scratch / "perf.json", self.scratch / "results.json"
        calls = [{"method": call[0], "params": call[1]}]
        config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
        perf = self.start(
            "penstock-perf", "-c", config, "-T", bdev, "-S", 0, "--output-json", results, *arguments
        )
        try:
            if perf.wait():
                raise QualifyError(f"penstock-perf failed on {bdev}; see the log")
        finally:
            end(perf)
        return json.loads(results.read_text())["total"]


def end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class Daemon:
    def __init__(self, programs: Programs) -> None:
        socket = programs.scratch / "rpc"
        socket.unlink(missing_ok=True)
        self.process = programs.start("penstock", "-r", socket, "-S", programs.scratch)
        self.client = Client(str(socket), timeout_s=5 * PATIENCE_S, retries=50)
        self._socket = socket

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            if self.process.poll() is not None:
                raise QualifyError("the daemon did not start; see the log")
            return self._socket.exists()

        wait_for(is_ready, "the daemon")
        self.client.call("framework_wait_init")

    def close(self) -> None:
        self.client.close()
        end(self.process)

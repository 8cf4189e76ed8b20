"""Tests that run inside a guest, where the daemon can have devices of its own.

Python is slow to start under emulation, so one process there runs all of a module's scenarios. A
scenario is a function. If it yields, the host gets that value and does its part, such as pulling
a drive out, before the scenario goes on.
"""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.daemon import BUILD, ROOT
from harness.wait import TIMEOUT_S

if TYPE_CHECKING:
    from guest.rig import Guest

REQUESTS, REPLIES = Path("/run/inside.requests"), Path("/run/inside.replies")


class Inside:
    """The host's end."""

    def __init__(self, guest: "Guest", module: str) -> None:
        self.guest = guest
        guest.run(f"mkfifo {REQUESTS} {REPLIES}")
        # If it dies, whoever waits for a reply gets its last words.
        guest.start(
            f"export PYTHONPATH={ROOT}/test PENSTOCK_BUILD={BUILD}\n"
            f"export PENSTOCK_TEST_TIMEOUT_S={4 * TIMEOUT_S}\n"
            f"{sys.executable} -S -c 'import guest.inside as i; i.serve(\"{module}\")' "
            "2> /run/inside.log || true\n"
            f"while cat {REQUESTS}; do cat /run/inside.log > {REPLIES}; done"
        )

    def steps(self, scenario: str, *arguments: Any) -> Iterator[Any]:
        """What the scenario yields."""
        request = json.dumps([scenario, *arguments])
        while True:
            reply = self.guest.output(f"echo '{request}' > {REQUESTS}; cat {REPLIES}")
            assert reply.startswith("["), reply
            if not json.loads(reply):
                return
            yield json.loads(reply)[0]
            request = "null"

    def run(self, scenario: str, *arguments: Any) -> list[Any]:
        return list(self.steps(scenario, *arguments))


def serve(module: str) -> None:
    """The guest's end."""
    scenarios = importlib.import_module(module)
    os.chdir("/tmp")
    running: Iterator[Any] = iter(())
    while True:
        request = json.loads(REQUESTS.read_text())
        try:
            if request:
                running = iter(())  # closes one that the host has given up on
                running = getattr(scenarios, request[0])(*request[1:]) or running
            reply = json.dumps([next(running)])
        except StopIteration:
            reply = "[]"
        except Exception:
            reply = traceback.format_exc()
        REPLIES.write_text(reply)


def count_interrupts(address: str) -> int:
    """In the guest: the MSI-X interrupts that VFIO has had from a device since it was opened."""
    lines = Path("/proc/interrupts").read_text().splitlines()
    rows = [line.split()[1:] for line in lines if "vfio-msix" in line and address in line]
    return sum(int(count) for row in rows for count in takewhile(str.isdigit, row))

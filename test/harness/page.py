"""Running the commands on a page of the manual, as they are printed.

    page = Page("move.md", daemon, paths={"/srv/images": tmp_path})
    page.run("Moving a disk")  # that section's `sh` blocks; returns what they print
    ...
    page.check_all_run()

The blocks run in bash, in the daemon's folder, and stop at the first command that fails. Variables
last from one block to the next. `penstock-rpc` and `penstock-top` talk to the test's own daemon.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.daemon import BUILD, ROOT, Daemon
from harness.wait import TIMEOUT_S

CLIENTS = {"penstock-rpc": ROOT / "scripts/rpc.py", "penstock-top": ROOT / "scripts/top.py"}
HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)$|^( *)```(\w*)\n(.*?)^\2```$", re.M | re.S)


@dataclass
class Block:
    heading: str
    text: str
    has_run: bool = False


def _blocks(markdown: str) -> list[Block]:
    blocks, heading = [], ""
    for title, indent, language, text in HEADING_OR_BLOCK.findall(markdown):
        heading = title or heading
        if language == "sh":
            blocks.append(Block(heading, re.sub(f"(?m)^{indent}", "", text)))
    return blocks


class Page:
    """`paths` maps each place that the page names to one of the test's; nothing else is changed.

    `programs` has shell commands that stand in for others, such as `systemctl`. They get the
    arguments as "$@".
    """

    def __init__(
        self,
        name: str,
        daemon: Daemon,
        paths: Mapping[str, str | Path] | None = None,
        programs: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.blocks = _blocks((ROOT / "doc" / name).read_text())
        self._folder = daemon.dir
        self._paths = {printed: str(ours) for printed, ours in (paths or {}).items()}

        tools = daemon.dir / "page-bin"
        tools.mkdir(exist_ok=True)
        clients = {
            program: shlex.join([sys.executable, str(script), "-s", str(daemon.rpc_socket)])
            for program, script in CLIENTS.items()
        }
        commands = {program: f'exec {words} "$@"' for program, words in clients.items()}
        for program, command in {**commands, **(programs or {})}.items():
            (tools / program).write_text(f"#!/bin/bash\n{command}\n")
            (tools / program).chmod(0o755)
        self.variables = {**os.environ, "PATH": f"{tools}:{BUILD / 'bin'}:{os.environ['PATH']}"}

    def run(self, heading: str, number: int | None = None) -> str:
        """Runs the blocks under that heading, or the one of that number, counted from 0."""
        blocks = [block for block in self.blocks if block.heading == heading]
        assert blocks, f"doc/{self.name} has no commands under '{heading}'"
        return "".join(map(self._run, blocks if number is None else [blocks[number]]))

    def run_all(self) -> str:
        """Runs the blocks that have not run yet, in order."""
        return "".join(self._run(block) for block in self.blocks if not block.has_run)

    def check_all_run(self) -> None:
        left = [block.heading for block in self.blocks if not block.has_run]
        assert not left, f"no test runs the commands of doc/{self.name} under {left}"

    def _run(self, block: Block) -> str:
        text = block.text
        if self._paths:
            longest_first = sorted(self._paths, key=len, reverse=True)
            printed = "|".join(map(re.escape, longest_first))
            text = re.sub(printed, lambda found: self._paths[found[0]], text)
        kept = self._folder / "page-variables"
        done = subprocess.run(
            ["bash", "-aeu", "-o", "pipefail", "-c", f"{text}\nwait\nenv -0 > {kept}"],
            cwd=self._folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )
        assert done.returncode == 0, (
            f"doc/{self.name}, '{block.heading}': status {done.returncode}\n"
            f"{text}\n{done.stdout}{done.stderr}"
        )
        self.variables = dict(item.split("=", 1) for item in kept.read_text().split("\0")[:-1])
        block.has_run = True
        return done.stdout

#!/usr/bin/env python3
"""Tests the simulation: takes out each of the store's precautions, and expects a failure.

Works on a copy of the tree, and takes a few minutes. Usage: mutate.py [SEED [POWER_CUTS]]
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SIMULATION = "build/test/lvsim"

MUTATIONS = [
    (r"store_flush_wait\(store, \w+\)", "0"),
    (r"submit\(mapper, .*BDEV_FLUSH\}\)", "write_block(mapper)"),
    (r"(?<=flushes.first \? )BDEV_IO_FUA", "0"),
    (r"bdev_children_submit\(piece, flush_done\)", "flush_done(piece)"),
    (r"store_drain_wait\(store\)", "(void)0"),
    (r"(?<=\t)space_soil\(store, [\w>.-]+\)", "(void)0"),
    (r"(?<=\t)take_back_uncommitted\(store\)", "(void)0"),
    (r"(?<=\t)feed_note_space\(store, cluster\)(?=;\n\t+bit_clear)", "(void)0"),
    (r"(?<=needs_flush = )!is_zeroed", "false"),
    (r"(?<=SOURCE_NONE\) \? )SOURCE_ZERO", "SOURCE_NONE"),
    (r"layout_granules_in\(&ours, SOURCE_NONE\)", "~ours.stored"),
]


def mutants(tree: Path) -> Iterator[str]:
    """Changes one place at a time, and says which."""
    for path in sorted(tree.glob("lib/lvstore/*.c")):
        text = path.read_text()
        for pattern, replacement in MUTATIONS:
            for match in re.finditer(pattern, text):
                path.write_text(text[: match.start()] + replacement + text[match.end() :])
                line = text.count("\n", 0, match.start()) + 1
                yield f"{path.name}:{line} without {match[0]}"
                path.write_text(text)


def failure(tree: Path, seed: str = "1", power_cuts: str = "10000") -> str | None:
    subprocess.run(["make", "-s", SIMULATION], cwd=tree, check=True, stdout=subprocess.DEVNULL)
    run = subprocess.run([tree / SIMULATION, seed, power_cuts], capture_output=True, text=True)
    return (run.stdout or run.stderr).strip().splitlines()[-1] if run.returncode else None


def main() -> None:
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "build-*"))
        subprocess.run(["./configure", "--enable-debug"], cwd=tree, check=True)
        if reason := failure(tree, *sys.argv[1:]):
            sys.exit(f"the simulation fails as it is: {reason}")
        for mutant in mutants(tree):
            reason = failure(tree, *sys.argv[1:])
            survivors += not reason
            print(f"{mutant}: {reason or 'NOT NOTICED'}", flush=True)
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main()

"""Configuration files for the tools, which load one into their own process."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Call = tuple[str, dict[str, Any]]


def malloc(name: str, mib: int) -> Call:
    return "bdev_malloc_create", {"name": name, "num_blocks": mib * 2048, "block_size": 512}


def write_config(path: Path, calls: Iterable[Call]) -> Path:
    config = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path

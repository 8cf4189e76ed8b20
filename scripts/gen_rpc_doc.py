#!/usr/bin/env python3
"""Writes doc/rpc.md from the method table of a daemon that has been built."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from penstock_rpc.program import exit_status

ROOT = Path(__file__).resolve().parents[1]
Entry = dict[str, Any]

INTRODUCTION = """\
# RPC methods

<!-- Made from the tables in the C source by scripts/gen_rpc_doc.py. Do not edit. -->

[Configuration](configuration.md) describes the protocol, its errors and its limits. A method can
be called once start-up is over, unless its entry says otherwise. `penstock --rpc-schema` prints
this reference as JSON."""


def literal(value: object) -> str:
    return f"`{json.dumps(value)}`"


def names(entries: list[Entry]) -> str:
    return ", ".join(f"`{entry['name']}`" for entry in entries)


def row(param: Entry) -> str:
    meaning = param["help"].rstrip(".")
    if "choices" in param:
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in param["choices"])
    if "range" in param:
        low, high = param["range"]
        meaning += f". At least {low}" if high == 2**63 - 1 else f". From {low} to {high}"
    default = literal(param["default"]) if "default" in param else ""
    if param["use"] == "required":
        default = "required"
    cells = [f"`{param['name']}`", param["type"], default, meaning.replace("|", "\\|")]
    return "| " + " | ".join(cells) + " |"


def describe_params(params: list[Entry]) -> list[str]:
    paragraphs = []
    if rows := [row(param) for param in params if param["use"] in ("required", "optional")]:
        heading = ["| Parameter | Type | Default | Meaning |", "|---|---|---|---|"]
        paragraphs.append("\n".join(heading + rows))
    if saved := [param for param in params if param["use"] == "saved"]:
        paragraphs.append(f"The [state file](state.md) adds {names(saved)}.")
    if ignored := [param for param in params if param["use"] == "ignored"]:
        paragraphs.append(f"Accepted and ignored: {names(ignored)}.")
    unsupported = [param for param in params if param["use"] == "unsupported"]
    if neutral := [param for param in unsupported if "neutral" in param]:
        values = (f"`{param['name']}` {literal(param['neutral'])}" for param in neutral)
        paragraphs.append(f"Accepted only at these values: {', '.join(values)}.")
    if refused := [param for param in unsupported if "neutral" not in param]:
        paragraphs.append(f"Not supported: {names(refused)}.")
    return paragraphs


def describe(method: Entry) -> list[str]:
    summary = method["help"]
    if method["startup"]:
        summary += " Also during start-up." if method["runtime"] else " Only during start-up."
    paragraphs = [f"## {method['name']}", summary]
    if "like" in method and method["params"]:
        return [*paragraphs, f"Takes the parameters of [{method['like']}](#{method['like']})."]
    return paragraphs + describe_params(method["params"])


def render(methods: list[Entry]) -> str:
    paragraphs = [INTRODUCTION]
    for method in methods:
        if not method["ignored"]:
            paragraphs += describe(method)
    ignored = [method for method in methods if method["ignored"]]
    paragraphs += [
        "## Methods that only tune SPDK",
        "These take any parameters, do nothing, and answer `true`.",
        "\n".join(
            f"- `{method['name']}`" + ("" if method["runtime"] else " (only during start-up)")
            for method in ignored
        ),
    ]
    return "\n\n".join(paragraphs) + "\n"


def main() -> int:
    binary = ROOT / os.environ.get("PENSTOCK_BUILD", "build") / "bin" / "penstock"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "doc" / "rpc.md")
    args = parser.parse_args()
    if not binary.exists():
        parser.error(f"{binary} does not exist; run make first")
    schema = json.loads(subprocess.check_output([binary, "--rpc-schema"]))
    args.output.write_text(render(schema["methods"]))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

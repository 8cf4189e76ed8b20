"""The vocabulary in which commands/*.py declare their commands.

    Command(
        "bdev_split_create",
        "Split a bdev into equal parts.",
        arg("base_bdev", "the bdev to split"),
        arg("split_count", "the number of parts", int),
        opt("-s --split-size-mb", "the size of each part in MiB", int),
        show=as_words,
    )

A command calls the method of its own name. Each argument becomes the parameter named after its last
spelling, with underscores, unless `param` names another; "a.b" is member b of the object a. What
the user leaves out is not sent, so defaults and validation live in the daemon alone.
"""

from __future__ import annotations

import argparse
import json
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .client import Client, Params
from .sizes import MIB, count_of, suffixed_bytes
from .text import printable

Parse = Callable[[str], Any]


class Parser(argparse.ArgumentParser):
    """Its complaints quote words, which may have come from a file or from another command."""

    def error(self, message: str) -> NoReturn:
        if sys.stderr.isatty():
            self.exit(2, f"{self.prog.replace(' [options]', '')}: {printable(message)}\n")
        super().error(printable(message))


class Argument:
    """One argument of a command. `settings` go to argparse."""

    def __init__(self, spellings: str, text: str, param: str | None, **settings: Any) -> None:
        self.spellings = spellings.split()
        self.word = self.spellings[-1].lstrip("-").replace("-", "_")
        self.param = param or self.word
        self.settings = {"help": text.replace("%", "%%"), **settings}

    @property
    def is_positional(self) -> bool:
        return not self.spellings[0].startswith("-")

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        settings = dict(self.settings)
        if "type" in settings and (self.is_positional or not settings.get("choices")):
            metavar = (self.word if len(self.word) > 1 else self.param).upper()
            settings["metavar"] = self.word if self.is_positional else metavar
        if self.is_positional:
            parser.add_argument(self.param, **settings)
        else:
            parser.add_argument(*self.spellings, dest=self.param, **settings)


def arg(
    name: str,
    text: str,
    parse: Parse = str,
    *,
    param: str | None = None,
    optional: bool = False,
    repeat: bool = False,
    choices: Sequence[Any] | None = None,
) -> Argument:
    """A positional argument. With `repeat`, one or more words make a list."""
    if choices:
        text += ": " + ", ".join(map(str, choices))
    nargs = "+" if repeat else "?" if optional else None
    return Argument(name, text, param, type=parse, choices=choices, nargs=nargs)


def opt(
    spellings: str,
    text: str,
    parse: Parse = str,
    *,
    param: str | None = None,
    required: bool = False,
    repeat: bool = False,
    choices: Sequence[Any] | None = None,
    default: Any = None,
) -> Argument:
    """An option with a value, as in "-b --name". With `repeat`, its uses make a list."""
    return Argument(
        spellings,
        text,
        param,
        type=parse,
        action="append" if repeat else "store",
        required=required,
        choices=choices,
        default=default,
    )


def flag(spellings: str, text: str, *, param: str | None = None, value: Any = True) -> Argument:
    """An option without a value: it sends `value`."""
    return Argument(spellings, text, param, action="store_const", const=value)


def toggle(
    spellings: str, text: str, *, param: str | None = None, required: bool = False
) -> Argument:
    """A pair of options: --x sends true and --no-x sends false."""
    action = argparse.BooleanOptionalAction
    return Argument(spellings, text, param, action=action, required=required)


def force(text: str) -> Argument:
    """--force, for a call that would otherwise be refused. `text` says what it then does."""
    return flag("--force", text)


# Ways to parse a value, beside int and str. A ValueError becomes a usage message.


def positive_int(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"must be greater than 0, not {text}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) * MIB < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number greater than 0, not {text}")
    return float(text)


def byte_count(text: str) -> int:
    return count_of(text, 1, "bytes")


def positive_byte_count(text: str) -> int:
    return positive_int(str(byte_count(text)))


def mebibytes(text: str) -> int:
    return count_of(text, MIB, "MiB")


def fractional_mebibytes(text: str) -> float:
    size = suffixed_bytes(text)
    return positive_number(text if size is None else str(float(size / MIB)))


def comma_list(text: str) -> list[str]:
    return text.split(",")


_SIZE_PARSERS = (byte_count, positive_byte_count, mebibytes, fractional_mebibytes)

WAIT = flag("--wait", "show the job's progress until it is ready or has ended; Ctrl-C cancels it")
JOB_RATE = opt("-m --mbytes-per-sec", "the most to copy in a second, in MiB", mebibytes)


# Ways to show a result. A command without one prints nothing.


def as_json(result: Any) -> str:
    return json.dumps(result, indent=2)


def as_text(result: Any) -> str:
    """A name without its quotes, for $(...)."""
    return printable(result) if isinstance(result, str) else as_json(result)


def as_words(result: Any) -> str:
    """A list of names on one line, quoted for a shell."""
    return shlex.join(printable(str(name)) for name in result)


# Conversions from what the user typed to what the method takes.


def total_size_to_blocks(params: Params) -> None:
    """Replaces total_size, in MiB, with num_blocks."""
    params["num_blocks"] = int(params.pop("total_size") * MIB // params["block_size"])


class Command:
    """One command: its words, the request that they make, and how its result is shown.

    `convert` edits the parameters in place before they are sent; it raises ValueError for words
    that make no sense together. `method` is for a command named otherwise than its method. `run`
    replaces the one call, for a command that is no method: it gets the client and the parameters.
    With `is_job`, a terminal shows the call's progress, and Ctrl-C cancels it. A method that
    `begins_job` answers with the job's id, and its command takes --wait to do the same.
    """

    def __init__(
        self,
        name: str,
        text: str,
        *arguments: Argument,
        show: Callable[[Any], str] | None = None,
        convert: Callable[[Params], None] | None = None,
        method: str | None = None,
        run: Callable[[Client, Params], None] | None = None,
        is_job: bool = False,
        begins_job: bool = False,
    ) -> None:
        self.name = name
        self.text = text
        self.arguments = arguments
        self.show = show
        self.convert = convert
        self.method = method or name
        self.run = run
        self.is_job = is_job
        self.begins_job = begins_job

    def parser(self) -> argparse.ArgumentParser:
        parser = Parser(description=self.text)
        if any(argument.settings.get("type") in _SIZE_PARSERS for argument in self.arguments):
            parser.epilog = "A size may have a suffix in place of its unit: 64K, 20G or 1.5T."
        parser.prog += f" [options] {self.name}"
        for argument in self.arguments:
            argument.add_to(parser)
        if self.begins_job:
            WAIT.add_to(parser)
        return parser

    def parse(self, words: Sequence[str]) -> Params:
        """Returns the parameters that the words stand for. Wrong words exit with status 2."""
        parser = self.parser()
        given = vars(parser.parse_args(words))
        params = _nest({name: value for name, value in given.items() if value is not None})
        if self.convert:
            try:
                self.convert(params)
            except ValueError as error:
                parser.error(str(error))
        return params


class IgnoredCommand(Command):
    """A command for a method that the daemon ignores: it takes any words, and sends none."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "Accepted and ignored.")

    def parse(self, words: Sequence[str]) -> Params:
        self.parser().parse_known_args(words)
        return {}


def _nest(flat: Params) -> Params:
    nested: Params = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        target = nested
        for parent in parents:
            target = target.setdefault(parent, {})
        target[name] = value
    return nested

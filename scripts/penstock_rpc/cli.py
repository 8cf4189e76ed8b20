"""The command line: global options, then one command, or a script of commands on standard input.

The exit status is 0 for success, 1 for a failure and 2 for wrong words. The daemon's error replies
go to standard output, where scripts written for SPDK look for them; other complaints go to
standard error. On a terminal, each is one line.
"""

from __future__ import annotations

import argparse
import difflib
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import commands, completion
from .client import (
    DEFAULT_ADDRESS,
    DEFAULT_PORT,
    DEFAULT_TIMEOUT_S,
    RETRY_PAUSE_S,
    Client,
    ClientError,
    Params,
    RpcError,
)
from .program import exit_status
from .progress import await_own_job, call_as_job
from .table import WAIT, Command, Parser, as_json, positive_number
from .text import printable, printable_lines

# A socket's timeout must fit a time_t; this much is as good as for ever.
MAX_TIMEOUT_S = 1e9


def main(words: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    return exit_status(lambda: _run(words))


def _run(words: Sequence[str], *, serving: bool = False) -> int:
    parser = _global_parser()
    if words and words[0] == "--complete":
        sys.stdout.writelines(f"{word}\n" for word in completion.candidates(parser, words[1:]))
        return 0
    try:
        options = parser.parse_args(words)
        if options.plugin:
            parser.error("--plugin: SPDK's plug-ins are not supported; add a table to commands/")
        if serving and (options.server or not (options.words or options.help)):
            parser.error("each line of --server's input needs a command")
        if options.help or (not options.words and not options.server and sys.stdin.isatty()):
            print(parser.format_help() + _command_list())
            return 0 if options.help else 2
        if options.server:
            return _serve()
        _Session(parser, options).run()
    except SystemExit as request:
        # This is how argparse ends after a usage message.
        return 2 if request.code else 0
    except ClientError as error:
        _complain(error)
        return 1
    return 0


def _complain(error: ClientError) -> None:
    stream = sys.stdout if isinstance(error, RpcError) else sys.stderr
    text = printable(error.one_line()) if stream.isatty() else printable_lines(str(error))
    print(text, file=stream)


def _global_parser() -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s [options] command [arguments]",
        description="Controls a running Penstock daemon. With no command, runs each line of "
        "standard input as one. 'COMMAND --help' describes a command.",
        add_help=False,
    )
    add = parser.add_argument
    add("-h", "--help", action="store_true", help="show this help")
    add(
        "-s",
        dest="address",
        default=DEFAULT_ADDRESS,
        help="the daemon's RPC socket, or the IP address of a relay (default: %(default)s)",
    )
    add("-p", dest="port", type=_port, default=DEFAULT_PORT, help="the relay's TCP port")
    add(
        "-t",
        dest="timeout",
        type=positive_number,
        default=DEFAULT_TIMEOUT_S,
        help="seconds to wait for each reply (default: %(default)g)",
    )
    add(
        "-r",
        dest="retries",
        type=int,
        default=0,
        help=f"times to retry the connection, {RETRY_PAUSE_S} s apart (default: 0)",
    )
    add("-v", dest="verbose", action="store_const", const="INFO", help="show requests and replies")
    add("--verbose", choices=("DEBUG", "INFO", "ERROR"), help="DEBUG and INFO are the same as -v")
    add("--dry-run", "--dry_run", action="store_true", help="print the request, and send nothing")
    add(
        "--server",
        action="store_true",
        help="run each line of standard input as a whole command line, with its own options, "
        "and end its output with **STATUS=0 or **STATUS=1",
    )
    add(
        "-b",
        "--batch-mode",
        action=argparse.BooleanOptionalAction,
        help="send the commands on standard input as one JSON-RPC batch",
    )
    add("--go-client", action="store_true", help=argparse.SUPPRESS)
    add("--plugin", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 16:
        raise argparse.ArgumentTypeError(f"must be from 1 to 65535, not {text}")
    return int(text)


def _command_list() -> str:
    lines = []
    for area, table in commands.by_area().items():
        lines += ["", f"{area} commands:"]
        lines += [f"  {command.name:<36} {command.text}" for command in table]
    return "\n".join(lines)


def _input_lines() -> Iterator[str]:
    """The lines of standard input, each as soon as it arrives."""
    return (line.strip() for line in sys.stdin if line.strip())


def _split(line: str) -> list[str]:
    try:
        return [] if line.startswith("#") else shlex.split(line)
    except ValueError as error:
        raise ClientError(f"{error}: {line}") from None


def _serve() -> int:
    for line in _input_lines():
        try:
            failed = _run(_split(line), serving=True) != 0
        except ClientError as error:
            _complain(error)
            failed = True
        print(f"**STATUS={int(failed)}", flush=True)
    return 0


def _trace(kind: str, message: Any) -> None:
    print(f"INFO: {kind}:\n{as_json(message)}", file=sys.stderr)


class _Session:
    """The commands that share one set of global options and one connection."""

    def __init__(self, parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
        self._parser = parser
        self._options = options
        self._client = Client(
            options.address,
            port=options.port,
            timeout_s=min(options.timeout, MAX_TIMEOUT_S),
            retries=options.retries,
            trace=_trace if options.verbose in ("DEBUG", "INFO") else None,
        )

    def run(self) -> None:
        with self._client:
            if self._options.words:
                self._execute(*self._parse(self._options.words))
            elif self._options.batch_mode and not self._options.dry_run:
                self._run_batch()
            else:
                self._run_script()

    def _parse(self, words: Sequence[str]) -> tuple[Command, Params]:
        known = commands.by_name()
        if words[0] not in known:
            close = difflib.get_close_matches(words[0], known)
            advice = f"did you mean {' or '.join(close)}?" if close else "--help lists them"
            self._parser.error(f"there is no command '{words[0]}'; {advice}")
        command = known[words[0]]
        return command, command.parse(words[1:])

    def _execute(self, command: Command, params: Params) -> None:
        waits = command.begins_job and params.pop(WAIT.param, False)
        if self._options.dry_run:
            print("Request:\n" + as_json({"method": self._method_of(command), "params": params}))
        elif command.run:
            command.run(self._client, params)
        else:
            call = call_as_job if command.is_job else Client.call
            result = call(self._client, command.method, params)
            if command.show:
                print(printable_lines(command.show(result)), flush=True)
            if waits:
                await_own_job(self._client, result)

    def _method_of(self, command: Command) -> str:
        if command.run:
            self._parser.error(f"{command.name} is not one request: drop --dry-run or --batch-mode")
        return command.method

    def _run_script(self) -> None:
        """Stops at the first failure, and shows how far it came."""
        done = []
        for line in _input_lines():
            done.append(line)
            try:
                if words := _split(line):
                    self._execute(*self._parse(words))
            except RpcError:
                if sys.stdout.isatty():
                    print(f"'{printable(line)}': ", end="")
                else:
                    print("Exception:", *map(printable, done), sep="\n", end=" <<<\n")
                raise

    def _run_batch(self) -> None:
        parsed = [self._parse(words) for words in map(_split, _input_lines()) if words]
        calls = [(self._method_of(command), params) for command, params in parsed]
        for result in self._client.call_batch(calls):
            print(as_json(result))

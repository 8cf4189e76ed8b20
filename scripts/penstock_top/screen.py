"""Shows a running Penstock daemon's reactors, disks and guests, live."""

from __future__ import annotations

import argparse
import contextlib
import curses
import sys
import time
from collections.abc import Sequence

from penstock_rpc.client import DEFAULT_ADDRESS, Client, ClientError
from penstock_rpc.program import exit_status
from penstock_rpc.table import positive_number
from penstock_rpc.text import printable_lines

from .readings import Reading, read
from .tables import Interval, Table

KEYS = "q quit  a all  d disks  g guests  s sort  up/down scroll"
VIEWS = {"a": "", "d": "DISK", "g": "GUEST"}  # the first heading of the one table to show
FIRST_INTERVAL_S = 0.2
TIMEOUT_S = 5.0


def share_out(wants: Sequence[int], room: int) -> list[int]:
    """Gives each what it wants, or an equal part of what the smaller ones leave."""
    shares = [0] * len(wants)
    for done, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = max(0, min(wants[index], room // (len(wants) - done)))
        room -= shares[index]
    return shares


class Top:
    def __init__(self, client: Client, address: str, first: Reading) -> None:
        self._client, self._address = client, address
        self._last: Reading | None = first
        self._tables: list[Table] = []
        self._problem = ""
        self._view = VIEWS["a"]
        self._by_name = False
        self._scroll = 0

    def _update(self) -> None:
        """A daemon that restarts is waited for."""
        try:
            new = read(self._client)
        except ClientError as error:
            self._last, self._tables, self._problem = None, [], str(error)
            return
        self._tables = Interval(self._last or new, new).tables()
        self._last, self._problem = new, ""

    def _lines(self, height: int) -> list[tuple[str, int]]:
        lines = [(f"penstock-top  {self._address}", curses.A_BOLD), (KEYS, curses.A_DIM)]
        if not self._tables:
            return lines + [(line, curses.A_NORMAL) for line in ["", *self._problem.splitlines()]]
        tables = [t.lines(self._by_name) for t in self._tables if self._view in ("", t.headings[0])]
        shares = share_out([len(t) - 1 for t in tables], height - len(lines) - 2 * len(tables))
        hidden = [len(table) - 1 - share for table, share in zip(tables, shares)]
        self._scroll = max(0, min(self._scroll, max(hidden)))
        for (heading, *rows), share, most in zip(tables, shares, hidden):
            first = min(self._scroll, most)
            count = f"{first + 1}-{first + share} of {len(rows)}:" if most else ""
            lines += [(count, curses.A_DIM), (heading, curses.A_REVERSE)]
            lines += [(row, curses.A_NORMAL) for row in rows[first : first + share]]
        return lines

    def _draw(self, screen: curses.window) -> None:
        height, width = screen.getmaxyx()
        screen.erase()
        for row, (text, style) in enumerate(self._lines(height)[:height]):
            # curses reports an error for the last cell of the screen, after drawing it.
            with contextlib.suppress(curses.error):
                screen.addnstr(row, 0, text, width, style)
        screen.refresh()

    def _press(self, key: int, page: int) -> None:
        steps = {
            curses.KEY_UP: -1,
            curses.KEY_DOWN: 1,
            curses.KEY_PPAGE: -page,
            curses.KEY_NPAGE: page,
        }
        self._scroll += steps.get(key, 0)
        self._by_name ^= key == ord("s")
        if key > 0 and chr(key) in VIEWS:
            self._view, self._scroll = VIEWS[chr(key)], 0

    def run(self, screen: curses.window, interval_s: float) -> None:
        with contextlib.suppress(curses.error):
            curses.use_default_colors()
            curses.curs_set(0)
        due = time.monotonic() + FIRST_INTERVAL_S
        while True:
            self._draw(screen)
            screen.timeout(max(0, min(round((due - time.monotonic()) * 1000), 60_000)))
            key = screen.getch()
            if key == ord("q"):
                return
            self._press(key, screen.getmaxyx()[0] // 2)
            if time.monotonic() >= due:
                self._update()
                due = time.monotonic() + interval_s


def main(words: Sequence[str]) -> int:
    return exit_status(lambda: _run(words))


def _run(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Keys: {KEYS}.")
    parser.add_argument(
        "-s", dest="socket", default=DEFAULT_ADDRESS, help="the daemon's RPC socket"
    )
    parser.add_argument(
        "-d", dest="seconds", type=positive_number, default=1.0, help="between updates (default: 1)"
    )
    parser.add_argument(
        "--once", action="store_true", help="print one update, as it does without a terminal"
    )
    args = parser.parse_args(words)
    try:
        with Client(args.socket, timeout_s=TIMEOUT_S) as client:
            first = read(client)
            if args.once or not (sys.stdin.isatty() and sys.stdout.isatty()):
                time.sleep(args.seconds)
                tables = Interval(first, read(client)).tables()
                print("\n\n".join("\n".join(table.lines(by_name=False)) for table in tables))
            else:
                curses.wrapper(Top(client, args.socket, first).run, args.seconds)
    except ClientError as error:
        print(printable_lines(str(error)), file=sys.stderr)
        return 1
    except curses.error as error:
        print(f"This terminal cannot be used ({error}); try --once.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0

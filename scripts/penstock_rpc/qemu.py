"""Runs qemu-img and qemu-io, which do all the reading and writing of image formats.

Left to itself, QEMU guesses an image's format, opens whatever files the image names, and takes a
name like "nbd:x" for a protocol. So it is given no name of the user's: each file is one that we
have opened, with its format and its backing image spelled out.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from .client import ClientError, Params
from .progress import Bar
from .sizes import KIB, MIB

_PACKAGES = {"qemu-img": "qemu-utils", "qemu-io": "qemu-utils", "setpriv": "util-linux"}
_LONGEST_READ = 2 * MIB
_LONGEST_ZEROING = 1024 * MIB
_CHECK_FOUND_LEAKS = 3

_PERCENTAGE = re.compile(r"\(([0-9.]+)/100%\)")
_TRANSFER = re.compile(r"(?:read|wrote) ([0-9]+)/\1 bytes at offset [0-9]+")
_TRANSFER_RATE = re.compile(r".* ops; .*")
_OUR_WORDS = re.compile(r"^qemu-i\w+: |'?json:\{.*\}'?|'?/proc/self/fd/[0-9]+'?")


class ToolError(ClientError):
    """A tool has failed, and the text is its own complaint."""

    def __init__(self, complaint: str, status: int | None = None) -> None:
        super().__init__(_OUR_WORDS.sub(lambda m: "" if m[0][0] == "q" else "the file", complaint))
        self.status = status


@dataclass(frozen=True)
class Image:
    options: Params
    fds: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "json:" + json.dumps(self.options)


def _path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def _file(fd: int) -> Params:
    is_device = stat.S_ISBLK(os.fstat(fd).st_mode)
    return {"driver": "host_device" if is_device else "file", "filename": _path(fd)}


def raw_image(fd: int) -> Image:
    return Image({"driver": "raw", "file": _file(fd)}, (fd,))


def qcow2_image(fd: int, backing: Image | None = None) -> Image:
    """Whatever backing file its header names is not opened."""
    # It is gone through once, in order, and each layer of a long chain has a cache of its own.
    options = {"driver": "qcow2", "file": _file(fd), "l2-cache-size": MIB}
    if backing:
        return Image({**options, "backing": backing.options}, (fd, *backing.fds))
    return Image({**options, "backing": None}, (fd,))


def nbd_image(socket: str, export: str) -> Image:
    server = {"driver": "nbd", "server": {"type": "unix", "path": socket}, "export": export}
    return Image({"driver": "raw", "file": server})


def require_tools() -> None:
    for tool, package in _PACKAGES.items():
        if not shutil.which(tool):
            raise ClientError(f"this command needs {tool}; install the package {package}")


@contextlib.contextmanager
def _running(*words: object, fds: Iterable[int], stdin: int | None = None) -> Iterator[IO[str]]:
    """Gives the lines of both its outputs. It ends with us, even if we are killed."""
    with subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", *map(str, words)],
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=tuple(fds),
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            yield process.stdout
        except BaseException:
            process.kill()
            process.wait()
            raise
    if process.returncode:
        raise ToolError(f"{words[0]} ended with status {process.returncode}", process.returncode)


def _output(*words: object, fds: Iterable[int]) -> str:
    kept = ""
    try:
        with _running("qemu-img", *words, fds=fds) as lines:
            for line in lines:  # a damaged image can draw a complaint for each cluster
                kept += line if len(kept) < MIB and not _is_warning(line) else ""
    except ToolError as error:
        raise ToolError(kept.partition("\n")[0] or str(error), error.status) from None
    return kept


def _is_warning(line: str) -> bool:
    """Before it says why it could not create a file, qemu-img tries to delete our descriptor."""
    return bool(re.match(r"(qemu-i\w+: )?(warning: |Error when deleting file /proc/)", line))


def _reports(lines: IO[str], expected: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """Any other line is a failure: a tool that cannot close its file says so, but ends well."""
    for line in lines:
        text = line.replace("qemu-io>", "").strip()
        if match := expected.fullmatch(text):
            yield match
        elif text and not _is_warning(text) and not _TRANSFER_RATE.fullmatch(text):
            raise ToolError(text)


def _query(command: str, image: Image, *options: str) -> Any:
    text = _output(command, "--output=json", *options, image, fds=image.fds)
    try:
        return json.loads(text)
    except ValueError:
        raise ToolError(text.partition("\n")[0]) from None


def info(image: Image) -> Params:
    return dict(_query("info", image))


def check(image: Image) -> None:
    """QEMU reads the lost end of a qcow2 file as zeros; only this finds that it is missing."""
    try:
        _output("check", "-q", image, fds=image.fds)
    except ToolError as error:
        if error.status != _CHECK_FOUND_LEAKS:
            raise


def data_bytes(image: Image, size: int, unit: int = 64 * KIB) -> int:
    """How much of the image is not known to be zeros, in whole units as far as qcow2 has them."""
    unit = min(max(unit, 64 * KIB), 2 * MIB)
    sizes = _query("measure", image, "-O", "qcow2", "-o", f"cluster_size={unit}")
    holes = sizes["fully-allocated"] - sizes["required"]
    return int(size + -size % unit - holes)


def _convert(words: Iterable[object], fds: Iterable[int], bar: Bar, total: int) -> None:
    bar.show(0, total)
    with _running("qemu-img", "convert", "-p", *words, fds=fds) as lines:
        for report in _reports(lines, _PERCENTAGE):
            bar.show(int(float(report[1]) / 100 * total), total)


def copy_to_volume(source: Image, volume: Image, bar: Bar, total: int) -> None:
    """The volume reads as zeros. Each write has FUA, since qemu-img ignores a failed last flush."""
    options = ["-n", "--target-is-zero", "-S", "64k", "-W", "-m", "16", "-t", "writethrough"]
    _convert([*options, source, volume], source.fds, bar, total)


def write_whole(source: Image, fd: int, bar: Bar, total: int) -> None:
    """Makes the file a qcow2 image with the source's contents. The caller syncs it."""
    _convert(["-O", "qcow2", source, _path(fd)], [fd], bar, total)


def create_overlay(fd: int, size: int, cluster_size: int) -> None:
    options = ["-f", "qcow2", "-o", f"compat=1.1,cluster_size={cluster_size}"]
    _output("create", "-q", *options, _path(fd), size, fds=[fd])


def set_backing_name(fd: int, name: str) -> None:
    _output("rebase", "-u", "-b", name, "-F", "qcow2", qcow2_image(fd), fds=[fd])


def fill_overlay(
    fd: int, source: Image, extents: Iterable[tuple[int, int, bool]], bar: Bar
) -> None:
    """Gives an overlay these extents of the source: each a start, an end, and whether it has data.

    The source stands in for the overlay's backing file, and what is read is copied up. The caller
    syncs the file.
    """
    done = total = 0
    with open(os.memfd_create("commands"), "w+", encoding="ascii") as script:
        for start, end, has_data in extents:
            command, step = ("read", _LONGEST_READ) if has_data else ("write -zq", _LONGEST_ZEROING)
            for at in range(start, end, step):
                script.write(f"{command} {at} {min(step, end - at)}\n")
            total += end - start if has_data else 0
        script.write("flush\n")
        script.seek(0)
        bar.show(0, total)
        words = ["--copy-on-read", "--cache=unsafe", qcow2_image(fd, source)]
        with _running("qemu-io", *words, fds=[fd], stdin=script.fileno()) as lines:
            for report in _reports(lines, _TRANSFER):
                done += int(report[1])
                bar.show(done, total)
    if done != total:
        raise ToolError(f"qemu-io copied {done} of {total} bytes")

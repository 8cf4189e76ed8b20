"""One volume's backups on disk. doc/backup.md describes the files.

A backup is written under a hidden name. Then comes its record, and last the rename that makes it
a backup. The record ties the file's checksum to the snapshot that it holds and to its parent's
checksum, so a file that was replaced, changed or cut short is never built on or restored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .client import ClientError
from .image_file import ImageFile
from .progress import Bar
from .sizes import MIB

MAX_CHAIN = 100  # QEMU opens every file of a chain at once, and recurses through them
MAX_JSON_BYTES = MIB

_STEM = r"[0-9]{4,18}-[0-9]{8}T[0-9]{6}Z"
_SNAPSHOTS = ".snapshots"
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Record:
    file: str
    volume_uuid: str
    snapshot_uuid: str
    generation: int
    size: int
    block_size: int
    parent: str  # this and the next are empty for a whole backup
    parent_sha256: str
    sha256: str = ""
    file_size: int = 0
    mtime_ns: int = 0


@dataclass(frozen=True)
class Layer:
    record: Record
    image: ImageFile


def number_of(file: str) -> int:
    return int(file.partition("-")[0])


def next_file(folders: Sequence[Folder]) -> str:
    """One name for all. The number gives the order, whatever the clock has done."""
    number = max((number_of(file) for folder in folders for file in folder.files()), default=0) + 1
    return f"{number:04}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.qcow2"


def make_folder(top: Path, *names: str) -> Folder:
    """The folder above `top` is never made: it may be a disk that is not mounted."""
    paths = [top]
    for name in names:
        paths.append(paths[-1] / re.sub(r"^\.", "%2E", urllib.parse.quote(name, safe="")))
    for path in paths:
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
            _sync(path.parent)
    return Folder(paths[-1])


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _create(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _sha256(fd: int, bar: Bar) -> str:
    digest, done, total = hashlib.sha256(), 0, os.fstat(fd).st_size
    while data := os.pread(fd, 4 * MIB, done):
        digest.update(data)
        done += len(data)
        bar.show(done, total)
    return digest.hexdigest()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    # Reading, which needs no lock.

    def files(self) -> list[str]:
        """The backups, oldest first, with those of which only the record is left."""
        matches = (
            re.fullmatch(rf"({_STEM})\.(qcow2|json)", name) for name in os.listdir(self.path)
        )
        return sorted({f"{match[1]}.qcow2" for match in matches if match}, key=number_of)

    def _record_path(self, file: str) -> Path:
        return (self.path / file).with_suffix(".json")

    def _open(self, path: Path) -> ImageFile:
        if path.is_symlink():
            raise ClientError(f"{path} is a symbolic link, which is not followed")
        try:
            return ImageFile(path, follow_link=False)
        except FileNotFoundError:
            raise ClientError(f"{path} is missing") from None
        except OSError as error:
            raise ClientError(f"{path} cannot be opened: {error.strerror}") from None

    def _read_json(self, path: Path) -> Any:
        with contextlib.closing(self._open(path)) as opened:
            try:
                return json.loads(os.read(opened.fd, MAX_JSON_BYTES))
            except (OSError, ValueError, RecursionError):
                raise ClientError(f"{path} is damaged") from None

    def record(self, file: str) -> Record:
        if not re.fullmatch(rf"{_STEM}\.qcow2", file):
            raise ClientError(f"'{file}' is not the name of a backup")
        found = self._read_json(self._record_path(file))
        types = {field.name: field.type for field in dataclasses.fields(Record)}
        if (
            not isinstance(found, dict)
            or any(type(found.get(name)).__name__ != kind for name, kind in types.items())
            or found["file"] != file
        ):
            raise ClientError(f"{self._record_path(file)} is not the record of {file}")
        return Record(**{name: found[name] for name in types})

    def sound_records(self) -> Iterator[Record]:
        for file in self.files():
            with contextlib.suppress(ClientError):
                yield self.record(file)

    @contextlib.contextmanager
    def chain(self, file: str) -> Iterator[list[Layer]]:
        """Opens a backup and all that it builds on, the whole one first."""
        with contextlib.ExitStack() as opened:
            layers: list[Layer] = []
            while file:
                if len(layers) == MAX_CHAIN:
                    raise ClientError(f"the records in {self.path} lead to no whole backup")
                record = self.record(file)
                if layers and layers[-1].record.parent_sha256 != record.sha256:
                    raise ClientError(f"{file} is not what {layers[-1].record.file} was built on")
                image = opened.enter_context(contextlib.closing(self._open(self.path / file)))
                layers.append(Layer(record, image))
                file = record.parent
            yield layers[::-1]

    def verify(self, layer: Layer) -> None:
        record, image = layer.record, layer.image
        with Bar(f"checking {record.file}") as bar:
            if image.status.st_size != record.file_size or _sha256(image.fd, bar) != record.sha256:
                raise ClientError(f"{image.path} has changed since it was written")

    # Writing, with the lock.

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        fd = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ClientError(f"another backup is being written to {self.path}") from None
            yield
        finally:
            os.close(fd)

    def _partial_path(self, name: str) -> Path:
        return self.path / f".{name}{_PARTIAL}"

    def _write_json(self, path: Path, value: Any) -> None:
        partial = self._partial_path(path.name)
        with open(_create(partial), "w", encoding="ascii") as stream:
            print(json.dumps(value, indent=2), file=stream, flush=True)
            os.fsync(stream.fileno())
        partial.rename(path)
        _sync(self.path)

    def _write_record(self, record: Record) -> None:
        self._write_json(self._record_path(record.file), dataclasses.asdict(record))

    def verify_if_touched(self, layer: Layer) -> None:
        """Reads a file only if it has been written to or copied since it was last known good."""
        record, status = layer.record, layer.image.status
        if (status.st_size, status.st_mtime_ns) != (record.file_size, record.mtime_ns):
            self.verify(layer)
            self._write_record(dataclasses.replace(record, mtime_ns=status.st_mtime_ns))

    def snapshots(self) -> list[str]:
        """The names of the snapshots that may have been taken for this folder and still exist."""
        try:
            names = self._read_json(self.path / _SNAPSHOTS)
        except ClientError:
            return []
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    def set_snapshots(self, names: list[str]) -> None:
        self._write_json(self.path / _SNAPSHOTS, names)

    def remove_partial_files(self) -> None:
        for partial in self.path.glob(f".*{_PARTIAL}"):
            file = partial.name[1:].removesuffix(_PARTIAL)
            if re.fullmatch(rf"{_STEM}\.qcow2", file) and not (self.path / file).exists():
                self._record_path(file).unlink(missing_ok=True)
            partial.unlink()

    @contextlib.contextmanager
    def writing(self, file: str) -> Iterator[int]:
        """Gives the descriptor of a new backup, which stays hidden until publish()."""
        fd = _create(self._partial_path(file))
        try:
            yield fd
        finally:
            os.close(fd)

    def seal(self, record: Record, fd: int) -> Record:
        """Makes the file durable, and returns the completed record."""
        with contextlib.suppress(PermissionError):  # FAT and some shares have no modes
            os.fchmod(fd, 0o400)
        os.fsync(fd)
        with Bar(f"checksum of {record.file}") as bar:
            sha256, status = _sha256(fd, bar), os.fstat(fd)
        return dataclasses.replace(
            record, sha256=sha256, file_size=status.st_size, mtime_ns=status.st_mtime_ns
        )

    def publish(self, record: Record) -> None:
        self._write_record(record)
        self._partial_path(record.file).rename(self.path / record.file)
        _sync(self.path)

    def prune(self, volume_uuid: str, keep: int) -> None:
        """Deletes the volume's backups that its newest `keep` do not build on."""
        records = [record for record in self.sound_records() if record.volume_uuid == volume_uuid]
        present = [record for record in records if (self.path / record.file).exists()]
        wholes = [
            record for record in present[: max(len(present) - keep + 1, 0)] if not record.parent
        ]
        # The newest first, so that none is ever left without its parent.
        for record in reversed(records[: records.index(wholes[-1])] if wholes else []):
            with contextlib.suppress(FileNotFoundError):
                (self.path / record.file).rename(self._partial_path(record.file))
            self._record_path(record.file).unlink()
            self._partial_path(record.file).unlink(missing_ok=True)

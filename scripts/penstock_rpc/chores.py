"""The commands volume_import, volume_backup and volume_restore. doc/backup.md describes them."""

from __future__ import annotations

import contextlib
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import qemu
from .backup import back_up
from .backup_folder import Folder
from .client import Client, ClientError, Params
from .image_file import ImageFile
from .progress import Bar, note
from .text import printable
from .volumes import NewVolume, finishing_with


@contextlib.contextmanager
def _chore(what: str) -> Iterator[None]:
    """Names the chore in any error, and lets it clean up after SIGTERM and SIGHUP too."""
    caught = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, signal.default_int_handler)
    try:
        qemu.require_tools()
        yield
    except ClientError as error:
        raise ClientError(f"cannot {what}: {error.one_line()}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise ClientError(f"cannot {what}: {where}{error.strerror}") from None
    except UnicodeEncodeError:
        raise ClientError(f"cannot {what}: a name is not UTF-8 text") from None
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def import_image(client: Client, params: Params) -> None:
    path, name = Path(params["image"]), params["volume"]
    with (
        _chore(f"import {path}"),
        NewVolume(client, name).reserved() as volume,
        contextlib.closing(ImageFile(path, follow_link=True)) as file,
    ):
        if (params.get("format") or file.guess_format()) == "qcow2":
            size, source = file.inspect_qcow2(), qemu.qcow2_image(file.fd)
        else:
            size, source = file.inspect_raw(), qemu.raw_image(file.fd)
        if not size:
            raise ClientError("it is empty")
        with Bar(f"importing {name}") as bar:
            uuid = volume.fill(source, size, bar, "force" in params)
        file.check_unchanged()
        volume.publish(uuid)
    print(uuid, flush=True)


def _run_shell(command: str | None) -> None:
    if command and subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=2):
        raise ClientError(f"the command '{command}' has failed")


@contextlib.contextmanager
def _frozen(freeze: str | None, thaw: str | None) -> Iterator[None]:
    """A freeze that fails may have frozen some file systems, so it is followed by a thaw too."""
    with finishing_with(lambda: _run_shell(thaw)):
        _run_shell(freeze)
        yield


def backup(client: Client, params: Params) -> None:
    names, folder = params["volumes"], Path(params["folder"])
    with _chore(f"back up {', '.join(names)} to {folder}"):
        frozen = _frozen(params.get("freeze"), params.get("thaw"))
        files = back_up(client, folder, names, frozen, "full" in params, params.get("keep"))
    print(*(printable(str(file)) for file in files), sep="\n", flush=True)


def restore(client: Client, params: Params) -> None:
    path, name = Path(params["backup"]), params["volume"]
    folder = Folder(path.parent)
    with (
        _chore(f"restore {path}"),
        NewVolume(client, name).reserved() as volume,
        folder.chain(path.name) as layers,
    ):
        source = None
        for layer in layers:
            folder.verify(layer)
            size = layer.image.inspect_qcow2(layer.record.parent or None)
            source = qemu.qcow2_image(layer.image.fd, source)
        assert source
        with Bar(f"restoring {name}") as bar:
            uuid = volume.fill(source, size, bar, "force" in params)
        for layer in layers:
            layer.image.check_unchanged()
        volume.publish(uuid)
    before, now = layers[-1].record.block_size, volume.store["block_size"]
    if before != now:
        advice = "; serve it through bdev_512e_create" if before == 512 else ""
        note(f"{name} has blocks of {now} bytes, but its guest knew blocks of {before}{advice}")
    print(uuid, flush=True)

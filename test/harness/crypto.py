"""Shorthand for tests of encrypted disks, and AES-XTS as another library has it."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from harness.blk import BlkDisk, attach_blk
from harness.daemon import Daemon
from harness.nbd import tool
from harness.serving import serve_blk

KEY, OTHER_KEY = (random.Random(seed).randbytes(64) for seed in (1619, 1620))
PASSPHRASE = b"correct horse battery"
QUICK = {"pbkdf": "pbkdf2", "pbkdf_iterations": 1000}
QUICK_WORDS = ("--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000")


def decrypted(data: bytes, key: bytes = KEY, block_bytes: int = 512) -> bytes:
    """SPDK's format, from the start of a disk: the tweak is eight zeros and the block's number."""
    return b"".join(
        Cipher(algorithms.AES(key), modes.XTS(bytes(8) + number.to_bytes(8, "little")))
        .decryptor()
        .update(data[at : at + block_bytes])
        for number, at in enumerate(range(0, len(data), block_bytes))
    )


def halves(key: bytes = KEY) -> dict[str, str]:
    middle = len(key) // 2
    return {"cipher": "AES_XTS", "key": key[:middle].hex(), "key2": key[middle:].hex()}


def secret_file(daemon: Daemon, contents: bytes, name: str = "secret") -> str:
    """It appears whole, since the daemon may be looking for it."""
    draft = daemon.dir / "draft"
    draft.touch(0o600)
    draft.write_bytes(contents)
    return str(draft.rename(daemon.dir / name))


def encrypt(daemon: Daemon, base: str, name: str = "Crypto0", key: bytes = KEY, **more: Any) -> str:
    """In SPDK's format, with a key of its own name."""
    daemon.rpc("accel_crypto_key_create", name=name, **halves(key))
    daemon.rpc("bdev_crypto_create", base_bdev_name=base, name=name, key_name=name, **more)
    return name


def format_luks(daemon: Daemon, base: str, **more: Any) -> str:
    params = {"key_file": secret_file(daemon, PASSPHRASE), **QUICK, **more}
    return str(daemon.rpc("bdev_luks_format", base_bdev_name=base, **params))


def open_luks(daemon: Daemon, base: str, name: str = "Luks0", **more: Any) -> str:
    params = {"key_file": str(daemon.dir / "secret"), **more}
    return str(daemon.rpc("bdev_luks_open", base_bdev_name=base, name=name, **params))


def cryptsetup(*words: str | Path) -> str:
    return tool("/sbin/cryptsetup", "--batch-mode", *words).decode()


def bdev_names(daemon: Daemon) -> list[str]:
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


@contextmanager
def guest_on(daemon: Daemon, bdev: str) -> Iterator[BlkDisk]:
    with attach_blk(serve_blk(daemon, bdev, "visitor")) as disk:
        yield disk
    daemon.rpc("vhost_delete_controller", ctrlr="visitor")


def found_in_memory(daemon: Daemon, secrets: dict[str, bytes]) -> set[str]:
    """Those of which 12 bytes or more lie in any writable page of the daemon's."""
    parts = {
        name: [s[at : at + 12] for at in range(0, len(s) - 11, 4)] for name, s in secrets.items()
    }
    found: set[str] = set()
    with daemon.frozen(), open(f"/proc/{daemon.pid}/mem", "rb", 0) as memory:
        maps = Path(f"/proc/{daemon.pid}/smaps").read_text()
        for start, end in re.findall(r"^(\w+)-(\w+) rw-p.*\n(?:.*\n){3}Rss: +[1-9]", maps, re.M):
            pages = os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16))
            pages = pages.replace(bytes(4096), b"")
            found |= {name for name in parts if any(part in pages for part in parts[name])}
    return found

"""The study of encrypted disks: AES-256-XTS on a RAM disk, on one core."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from penstock_rpc.client import Client

from .loads import Perf
from .model import MIB, Bench, BenchError, Contender, Layout, Load, Measure, Sample
from .process import PATIENCE_S, output_of, server
from .race import Entry, Field, Stand
from .report import Section
from .targets import Call, Served, answers, null_bdev

LARGE_BYTES = 128 << 10
MIXES = {"reads": 100, "writes": 0}
BLOCK_SIZES = (512, 4096)
HEADER_MIB = {512: 2, 4096: 16}  # of LUKS1, which is all that QEMU has, and of LUKS2


@dataclass(frozen=True)
class Library:
    """A cipher library by itself, on one buffer that stays in the cache, or on a disk's worth."""

    bench: Bench
    name: str
    block_bytes: int
    over_disk: bool = False

    def _measure(self, load: Load) -> Sample:
        bench, program = self.bench, self.bench.build / "test/xtsrate"
        if not program.exists():
            raise BenchError(f"{program} is missing; run make tests")
        sizes = [self.block_bytes, load.size, bench.disk_mib * MIB if self.over_disk else load.size]
        direction, seconds = "decrypt" if load.read_percent else "encrypt", bench.setting.seconds
        command = [program, self.name, *sizes, direction, seconds]
        rate = float(output_of(command, bench.cores[:1], seconds))
        return Sample(rate, rate, 0)

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        yield self._measure

    def close(self) -> None:
        """Nothing outlasts a turn."""


def _passphrase(folder: Path) -> Path:
    path = folder / "passphrase"
    path.touch(0o600)
    path.write_text("benchmark")
    return path


@contextmanager
def _file_in_ram(mib: int) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as image:
        image.writelines([bytes(MIB)] * mib)
        image.flush()
        yield image.name


def _ram_disk(bench: Bench, block: int) -> Call:
    blocks = (bench.disk_mib + HEADER_MIB[block]) * MIB // block
    return "bdev_malloc_create", {"name": "Base", "block_size": block, "num_blocks": blocks}


def _luks_calls(folder: Path, block: int) -> list[Call]:
    volume = {"base_bdev_name": "Base", "key_file": str(_passphrase(folder))}
    costs = {"pbkdf": "pbkdf2", "pbkdf_iterations": 1000}
    return [
        ("bdev_luks_format", {**volume, **costs, "version": 1 if block == 512 else 2}),
        ("bdev_luks_open", {**volume, "name": "Luks"}),
    ]


@dataclass(frozen=True)
class Luks:
    """A LUKS1 volume that Penstock formats, and that it or qemu-storage-daemon then serves."""

    name: str
    in_file: bool

    def takes(self, bench: Bench, layout: Layout) -> bool:
        return True

    @contextmanager
    def _ours(self, bench: Bench, folder: Path, image: str) -> Iterator[Served]:
        core, program = bench.cores[:1], bench.build / "bin/penstock"
        command: list[object] = [program, "-r", folder / "rpc", "-S", folder, "-m", f"[{core[0]}]"]
        file = "bdev_uring_create", {"name": "Base", "block_size": 512, "filename": image}
        with (
            Client(str(folder / "rpc"), timeout_s=PATIENCE_S) as client,
            server(command, core, folder, lambda: answers(client)) as process,
        ):
            for call in [
                file if self.in_file else _ram_disk(bench, 512),
                *_luks_calls(folder, 512),
            ]:
                client.call(*call)
            client.call("vhost_create_blk_controller", {"ctrlr": "d0", "dev_name": "Luks"})
            yield Served(process, [folder / "d0"])

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        mib = (bench.disk_mib + HEADER_MIB[512]) * self.in_file
        with _file_in_ram(mib) as image:
            with self._ours(bench, folder, image) as served:
                if self.name == "Penstock":
                    yield served
                    return
            socket, ready = folder / "qemu", folder / "pid"
            command: list[object] = [
                self.name, "--pidfile", ready, "--object", "iothread,id=t",
                "--object", f"secret,id=s,file={_passphrase(folder)}",
                "--blockdev", f"file,node-name=f,filename={image},aio=io_uring,locking=off",
                "--blockdev", "luks,node-name=d,file=f,key-secret=s",
                "--export", "vhost-user-blk,id=e,node-name=d,writable=on,iothread=t,"
                f"addr.type=unix,addr.path={socket}",
            ]  # fmt: skip
            with server(command, bench.cores[:1], folder, ready.exists) as process:
                yield Served(process, [socket])


def _libraries(bench: Bench, section: Section) -> None:
    grid, load = section.grid(bench.setting), Load(1, LARGE_BYTES, 0)
    entries = [
        Entry(f"Blocks of {block}", name, Library(bench, name, block), load)
        for block in BLOCK_SIZES
        for name in ("libgcrypt", "OpenSSL")
    ]
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Encrypting 128 KiB", "a second")


def _large_requests(bench: Bench, section: Section) -> None:
    """In one process, since a second busy core would slow only our side."""
    grid, entries = section.grid(bench.setting), []
    disks = {
        f"RAM disk, blocks of {block}": (
            block,
            [_ram_disk(bench, block), *_luks_calls(bench.scratch, block)],
        )
        for block in BLOCK_SIZES
    }
    key = {"cipher": "AES_XTS", "key": "1" * 64, "key2": "2" * 64, "block_size": 4096}
    crypto = "bdev_crypto_create", {"name": "Crypto", "base_bdev_name": "Base", **key}
    disks["Null disk, blocks of 4096"] = 4096, [null_bdev("Base", bench.disk_mib), crypto]
    for disk, (block, calls) in disks.items():
        contenders: dict[str, Contender] = {
            "Penstock": Perf(bench, calls, bench.cores[:1]),
            "libgcrypt in cache": Library(bench, "libgcrypt", block),
        }
        if disk.startswith("RAM"):
            contenders["libgcrypt in RAM"] = Library(bench, "libgcrypt", block, over_disk=True)
        for mix, percent in MIXES.items():
            load = Load(1, LARGE_BYTES, percent)
            entries += [Entry(f"{disk}, {mix}", *each, load) for each in contenders.items()]
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "128 KiB")


def _small_requests(bench: Bench, section: Section) -> None:
    grid, qemu = section.grid(bench.setting), "qemu-storage-daemon"
    entries, theirs = [], Stand(bench, Luks(qemu, in_file=True), Layout(store="luks"))
    for place, in_file in {"RAM disk": False, "File in RAM": True}.items():
        ours = Stand(bench, Luks("Penstock", in_file), Layout(store="luks"))
        for mix, percent in MIXES.items():
            row, load = f"{place}, {mix}", Load(32, read_percent=percent)
            entries += [Entry(row, "Penstock", ours, load), Entry(row, qemu, theirs, load)]
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "4 KiB at depth 32")


def encryption(field: Field, section: Section) -> None:
    for part in (_libraries, _large_requests, _small_requests):
        part(field.bench, section)

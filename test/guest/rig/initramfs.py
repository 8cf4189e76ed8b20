"""Writes a guest's initramfs: busybox, init.sh, and the modules and programs that it asked for."""

import re
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from .cache import PATH, output_of


def _find(program: str | Path) -> Path:
    found = shutil.which(program, path=PATH)
    if not found:
        raise FileNotFoundError(f"the guest needs {program}; scripts/test.sh installs the tools")
    return Path(found).absolute()


def _libraries(program: Path) -> list[str]:
    with program.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return []
    if "INTERP" not in output_of("readelf", "--program-headers", program):
        return []
    return re.findall(r"(/\S+) \(0x", output_of("ldd", program))


def _write_entry(archive: BinaryIO, name: str, mode: int, data: bytes = b"") -> None:
    """One member in cpio's "newc" format."""
    encoded = name.encode() + b"\0"
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(encoded), 0)
    for part in (b"070701" + b"%08x" * len(fields) % fields + encoded, data):
        archive.write(part)
        archive.write(bytes(-len(part) % 4))


def write_initramfs(path: Path, modules: list[Path], programs: Iterable[str | Path]) -> None:
    """Programs keep the paths that they have on the host."""
    files = {"/init": Path(__file__).with_name("init.sh"), "/rig/busybox": _find("busybox")}
    files |= {f"/rig/modules/{i:03}-{module.name}": module for i, module in enumerate(modules)}
    files |= {library: Path(library) for library in _libraries(files["/rig/busybox"])}
    for program in map(_find, programs):
        files |= {str(file): Path(file) for file in (program, *_libraries(program))}
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents}
    with path.open("wb") as archive:
        for folder in sorted(folders - {"/"}):
            _write_entry(archive, folder, stat.S_IFDIR | 0o755)
        for name, source in files.items():
            _write_entry(archive, name, stat.S_IFREG | 0o755, source.read_bytes())
        _write_entry(archive, "TRAILER!!!", 0)

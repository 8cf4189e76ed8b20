"""The distribution's kernel and its modules, in the form that boots fastest under emulation."""

import re
import shutil
import struct
import subprocess
from pathlib import Path

from .cache import cached, output_of, unpack_packages

# Ubuntu's and Debian's. Debian's cloud kernel would be smaller, but has no 9p.
METAPACKAGES = ("linux-image-virtual", "linux-image-amd64")
UNUSED_MODULES = ("sound", "drivers/gpu", "drivers/media", "drivers/net", "drivers/staging")
DECOMPRESSORS = {b"\xfd7": "xz", b"\x28\xb5": "zstd", b"\x1f\x8b": "gzip"}


class Kernel:
    def __init__(self) -> None:
        self._root = cached("kernel-1", _prepare)
        self.image = self._root / "vmlinux"
        (self.module_folder,) = (self._root / "lib/modules").iterdir()
        self.version = self.module_folder.name

    def modules(self, names: list[str]) -> list[Path]:
        """The files to load for these modules, in order. A built-in module needs none."""
        plan = output_of(
            "modprobe", "--config=/dev/null", "--dirname", self._root,
            "--set-version", self.version, "--show-depends", "--all", *names,
        )  # fmt: skip
        files = dict.fromkeys(re.findall(r"^insmod (.+\.ko\S*)", plan, re.MULTILINE))
        return [self._stripped(Path(file)) for file in files]

    def vfio_with_no_iommu_mode(self) -> Path:
        """A vfio.ko that has it. Debian leaves it out, so there it is built from the source."""
        stock = self.modules(["vfio"])[-1]
        if b"enable_unsafe_noiommu_mode" in stock.read_bytes():
            return stock
        return cached(f"{self._root.name}/no-iommu", self._build_vfio) / "vfio.ko"

    def _build_vfio(self, folder: Path) -> None:
        work, headers = folder / "work", f"linux-headers-{self.version}"
        work.mkdir()
        facts = output_of("apt-cache", "show", "--no-all-versions", headers)
        (release,) = re.findall(r"^Version: (.+)", facts, re.MULTILINE)
        source = "linux-source-" + ".".join(self.version.split(".")[:2])
        needs = re.findall(r"linux-(?:headers|kbuild)-[^\s,]+", facts.partition("\nDepends:")[2])
        packages = [f"{name}={release}" for name in (headers, source, *needs[:2])]
        output_of("apt-get", "download", *packages, cwd=work)
        unpack_packages(work, work)
        tree, vfio = work / "usr/src" / headers, f"{source}/drivers/vfio"
        (common,) = tree.parent.glob("linux-headers-*-common")
        (tree / "Makefile").write_text(f"include {common}/Makefile\n")
        archive = f"usr/src/{source}.tar.xz"
        output_of("tar", "--extract", "--occurrence", "--file", archive, vfio, cwd=work)
        output_of(
            "make", "-C", tree, f"M={work / vfio}", "KCFLAGS=-DCONFIG_VFIO_NOIOMMU -g0",
            "CONFIG_DEBUG_INFO_BTF_MODULES=", "vfio.ko",
        )  # fmt: skip
        (work / vfio / "vfio.ko").rename(folder / "vfio.ko")
        shutil.rmtree(work)

    def _stripped(self, module: Path) -> Path:
        """Without its signature and type information, whose checks cost the guest seconds."""
        name = module.name.partition(".")[0] + ".ko"

        def strip(folder: Path) -> None:
            (folder / name).write_bytes(_decompress(module.read_bytes()))
            output_of("objcopy", "--remove-section=.BTF", folder / name)

        return cached(f"{self._root.name}/stripped/{name}", strip) / name


def _decompress(data: bytes) -> bytes:
    if data.startswith(b"\x7fELF"):
        return data
    command = [DECOMPRESSORS[data[:2]], "--decompress"]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def _elf_image(bzimage: bytes) -> bytes:
    """QEMU starts the ELF file at its PVH entry, so the guest need not decompress it."""
    setup_bytes = (bzimage[0x1F1] + 1) * 512
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    payload = bzimage[setup_bytes + offset :][:length]
    # The kernel's build appends the plain size, except to gzip, which ends with it already.
    return _decompress(payload if DECOMPRESSORS[payload[:2]] == "gzip" else payload[:-4])


def _kernel_packages(package: str) -> set[str]:
    """The packages under this one that hold a kernel or its modules."""
    listing = output_of("apt-cache", "depends", package)
    direct = set(re.findall(r"Depends: (linux-(?:image|binary|modules)-\d\S+)", listing))
    return direct.union(*map(_kernel_packages, direct))


def _prepare(folder: Path) -> None:
    known = output_of("apt-cache", "pkgnames", "linux-image-").split()
    metapackage = next((name for name in METAPACKAGES if name in known), None)
    if not metapackage:
        raise RuntimeError(f"apt knows none of {', '.join(METAPACKAGES)}; run apt-get update")
    unpacked = folder / "unpacked"
    output_of("apt-get", "download", *_kernel_packages(metapackage), cwd=folder)
    unpack_packages(folder, unpacked)

    bzimage = next(path for path in unpacked.rglob("vmlinuz*") if path.is_file())
    (folder / "vmlinux").write_bytes(_elf_image(bzimage.read_bytes()))
    (modules,) = unpacked.glob("**/lib/modules/*")
    for unused in UNUSED_MODULES:
        shutil.rmtree(modules / "kernel" / unused, ignore_errors=True)
    (folder / "lib/modules").mkdir(parents=True)
    modules.rename(folder / "lib/modules" / modules.name)
    shutil.rmtree(unpacked)
    output_of("depmod", "--basedir", folder, modules.name)

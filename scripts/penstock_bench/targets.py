"""The programs that serve disks. Each is set up afresh for a layout, in a folder of its own."""

from __future__ import annotations

import json
import mmap
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from penstock_rpc.client import Client, ClientError, RpcError

from .model import MIB, Bench, BenchError, Layout, core_list, is_pci_address
from .process import PATIENCE_S, server

Call = tuple[str, dict[str, Any]]

BLOCK_BYTES = 512
# Room in a store for its own records.
STORE_SPARE_MIB = 64
# SPDK's default pools of buffers run out with more bdevs than this.
SPDK_FEW_DISKS = 16
SPDK_LARGER_POOLS = {"small_pool_count": 32768, "large_pool_count": 4096}


@dataclass
class Served:
    """Each disk is a socket or, for a target that only a guest can reach, a device of QEMU's."""

    process: subprocess.Popen[bytes] | None = None
    sockets: list[Path] = field(default_factory=list)
    bdevs: list[str] = field(default_factory=list)  # behind those, where it has bdevs
    devices: list[dict[str, Any]] = field(default_factory=list)
    qemu_arguments: dict[int, list[str]] = field(default_factory=dict)  # by guest


class Target(Protocol):
    @property
    def name(self) -> str: ...

    def takes(self, bench: Bench, layout: Layout) -> bool: ...

    def serve(
        self, bench: Bench, layout: Layout, folder: Path
    ) -> AbstractContextManager[Served]: ...


def write_config(path: Path, **subsystems: list[Call]) -> Path:
    sections = [
        {"subsystem": name, "config": [{"method": m, "params": params} for m, params in calls]}
        for name, calls in subsystems.items()
    ]
    path.write_text(json.dumps({"subsystems": sections}))
    return path


def null_bdev(name: str, mib: int) -> Call:
    blocks = mib * MIB // BLOCK_BYTES
    return "bdev_null_create", {"name": name, "num_blocks": blocks, "block_size": BLOCK_BYTES}


def _bases(client: Client, bench: Bench, layout: Layout) -> list[str]:
    """The bdevs that are shared out among the disks."""
    if not bench.drives:
        # Not a null bdev, since SPDK's volume store reads back what it has written.
        _, geometry = null_bdev("Base", layout.disks * bench.disk_mib + STORE_SPARE_MIB)
        return [client.call("bdev_malloc_create", geometry)]
    names = []
    for index, drive in enumerate(bench.drives[: layout.disks]):
        if is_pci_address(drive):
            params = {"name": f"Nvme{index}", "trtype": "PCIe", "traddr": drive}
            names.append(client.call("bdev_nvme_attach_controller", params)[0])
        else:
            names.append(client.call("bdev_aio_create", {"name": f"Aio{index}", "filename": drive}))
    return names


def _parts(
    client: Client, bench: Bench, store: str, base: str, count: int, overwrite: dict[str, bool]
) -> list[str]:
    if store != "lvol":
        params = {"base_bdev": base, "split_count": count, "split_size_mb": bench.disk_mib}
        parts: list[str] = client.call("bdev_split_create", params)
        if len(parts) < count:
            raise BenchError(f"a drive is too small for {count} disks; lower --disk-mib")
        return parts
    lvs = {"lvs_name": f"lvs{base}"}
    store_params = {"bdev_name": base, "clear_method": "none", **lvs, **overwrite}
    client.call("bdev_lvol_create_lvstore", store_params)
    volume = {"size_in_mib": bench.disk_mib, "thin_provision": True, **lvs}
    return [client.call("bdev_lvol_create", {"lvol_name": f"v{i}", **volume}) for i in range(count)]


def _mirror(client: Client, bench: Bench, name: str) -> str:
    legs = [client.call(*null_bdev(f"{name}{side}", bench.disk_mib)) for side in "ab"]
    client.call("bdev_raid_create", {"name": name, "raid_level": "raid1", "base_bdevs": legs})
    return name


def _create_bdevs(client: Client, bench: Bench, layout: Layout, is_spdk: bool) -> list[str]:
    disks = range(layout.disks)
    if layout.store == "raid1":
        return [_mirror(client, bench, f"Mirror{disk}") for disk in disks]
    if layout.store == "whole" and not bench.drives:
        return [client.call(*null_bdev(f"Null{disk}", bench.disk_mib)) for disk in disks]
    bases = _bases(client, bench, layout)
    # Only Penstock has to be told that it may replace the store of an earlier round.
    overwrite = {} if is_spdk else {"force": True}
    parts = [
        _parts(client, bench, layout.store, base, len(disks[index :: len(bases)]), overwrite)
        for index, base in enumerate(bases)
    ]
    return [parts[disk % len(bases)][disk // len(bases)] for disk in disks]


def _export(client: Client, layout: Layout, bdev: str, socket: Path, cores: Sequence[int]) -> None:
    controller = {"ctrlr": socket.name, "cpumask": hex(sum(1 << core for core in cores))}
    if layout.export == "blk":
        disk = {"dev_name": bdev, "packed_ring": layout.packed}
        client.call("vhost_create_blk_controller", {**controller, **disk})
    elif layout.export == "scsi":
        client.call("vhost_create_scsi_controller", controller)
        disk = {"ctrlr": socket.name, "scsi_target_num": 0, "bdev_name": bdev}
        client.call("vhost_scsi_controller_add_target", disk)
    else:
        socket.mkdir()
        nqn = {"nqn": f"nqn.2024-01.org.example:{socket.name}"}
        address = {"trtype": "VFIOUSER", "traddr": str(socket), "trsvcid": "0"}
        client.call("nvmf_create_subsystem", {**nqn, "allow_any_host": True})
        client.call("nvmf_subsystem_add_ns", {**nqn, "namespace": {"bdev_name": bdev}})
        client.call("nvmf_subsystem_add_listener", {**nqn, "listen_address": address})


def answers(client: Client) -> bool:
    try:
        client.call("framework_wait_init")
    except ClientError:
        return False
    return True


@dataclass(frozen=True)
class RpcTarget:
    """Penstock, or one of SPDK's targets. They take the same flags and calls."""

    name: str
    program: Path
    exports: tuple[str, ...]
    is_spdk: bool = False

    def takes(self, bench: Bench, layout: Layout) -> bool:
        return layout.export in self.exports

    def _command(self, bench: Bench, layout: Layout, folder: Path) -> list[object]:
        # What an earlier round left on a drive must not be loaded.
        config: dict[str, list[Call]] = {
            "bdev": [("bdev_set_options", {"bdev_auto_examine": False})]
        }
        if self.is_spdk and layout.disks > SPDK_FEW_DISKS:
            config["iobuf"] = [("iobuf_set_options", SPDK_LARGER_POOLS)]
        return [
            self.program, "--disable-cpumask-locks", "-r", folder / "rpc",
            "-m", f"[{core_list(bench.cores[: layout.cores])}]",
            "-c", write_config(folder / "config.json", **config),
            *(["-S", folder] if layout.export != "nvme" else []),
            *([] if any(map(is_pci_address, bench.drives)) else ["-u"]),
        ]  # fmt: skip

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        cores = bench.cores[: layout.cores]
        sockets = [folder / f"d{disk}" for disk in range(layout.disks)]
        command = self._command(bench, layout, folder)
        with ExitStack() as stack:
            client = stack.enter_context(Client(str(folder / "rpc"), timeout_s=PATIENCE_S))
            process = stack.enter_context(server(command, cores, folder, lambda: answers(client)))
            try:
                if layout.export == "nvme":
                    client.call("nvmf_create_transport", {"trtype": "VFIOUSER"})
                bdevs = _create_bdevs(client, bench, layout, self.is_spdk)
                for disk, bdev in enumerate(bdevs):
                    if layout.iops_limit:
                        limit = {"name": bdev, "rw_ios_per_sec": layout.iops_limit}
                        client.call("bdev_set_qos_limit", limit)
                    own = cores if layout.queues > 1 else [cores[disk % len(cores)]]
                    _export(client, layout, bdev, sockets[disk], own)
            except ClientError as error:
                reason = error.message if isinstance(error, RpcError) else error
                raise BenchError(f"it could not be set up: {reason}") from None
            yield Served(process, sockets, bdevs)


def qemu_drive(drive: str) -> str:
    driver = "host_device" if Path(drive).is_block_device() else "file"
    path = drive.replace(",", ",,")
    return f"driver={driver},filename={path},cache.direct=on,aio=native,locking=off"


def _qemu_disk(bench: Bench, layout: Layout, disk: int) -> list[str]:
    """Arguments that make the block node dN."""
    size = bench.disk_mib * MIB
    if bench.drives:
        place, drive = divmod(disk, len(bench.drives))
        node, offset = qemu_drive(bench.drives[drive]), place * size
    else:
        # It has no RAM disk. The nearest thing fills what is read, and drops what is written.
        fills = "on" if layout.store == "split" else "off"
        node, offset = f"driver=null-co,size={size},read-zeroes={fills}", 0
    nodes, objects = [node], []
    if bench.drives or layout.store == "split":
        nodes.append(f"driver=raw,file=d{disk}-0,offset={offset},size={size}")
    if layout.iops_limit:
        objects = ["--object", f"throttle-group,id=g{disk},x-iops-total={layout.iops_limit}"]
        nodes.append(f"driver=throttle,throttle-group=g{disk},file=d{disk}-{len(nodes) - 1}")
    names = [f"d{disk}-{level}" for level in range(len(nodes) - 1)] + [f"d{disk}"]
    return objects + [
        word
        for node, name in zip(nodes, names)
        for word in ("--blockdev", f"{node},node-name={name}")
    ]


def _qemu_takes(bench: Bench, layout: Layout) -> bool:
    has_pci_drive = any(map(is_pci_address, bench.drives))
    return layout.export == "blk" and layout.store in ("whole", "split") and not has_pci_drive


@dataclass(frozen=True)
class StorageDaemon:
    program: str
    name: str = "qemu-storage-daemon"

    def takes(self, bench: Bench, layout: Layout) -> bool:
        return _qemu_takes(bench, layout) and not layout.packed

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        sockets = [folder / f"d{disk}" for disk in range(layout.disks)]
        ready = folder / "pid"
        command: list[object] = [self.program, "--pidfile", ready]
        for core in range(layout.cores):
            command += ["--object", f"iothread,id=t{core}"]
        for disk, socket in enumerate(sockets):
            export = (
                f"type=vhost-user-blk,id=e{disk},node-name=d{disk},writable=on,"
                f"iothread=t{disk % layout.cores},addr.type=unix,addr.path={socket}"
            )
            command += [*_qemu_disk(bench, layout, disk), "--export", export]
        with server(command, bench.cores[: layout.cores], folder, ready.exists) as process:
            yield Served(process, sockets)


class QemuIothread:
    """QEMU's own virtio-blk, with an iothread for each guest."""

    name = "QEMU iothread"

    def takes(self, bench: Bench, layout: Layout) -> bool:
        return _qemu_takes(bench, layout)

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        served = Served()
        for disk in range(layout.disks):
            guest = disk // layout.disks_per_guest
            arguments = served.qemu_arguments.setdefault(guest, ["-object", "iothread,id=t"])
            arguments += _qemu_disk(bench, layout, disk)
            served.devices.append(
                {"driver": "virtio-blk-pci", "drive": f"d{disk}", "iothread": "t"}
            )
        yield served


class KernelScsi:
    """The kernel's vhost-scsi, over its own RAM disks."""

    name = "kernel vhost-scsi"
    CONFIGFS = Path("/sys/kernel/config/target")

    @classmethod
    def is_available(cls) -> bool:
        return all(os.access(path, os.W_OK) for path in ("/dev/vhost-scsi", cls.CONFIGFS))

    def takes(self, bench: Bench, layout: Layout) -> bool:
        plain = layout.store in ("whole", "split") and not layout.iops_limit and not bench.drives
        return layout.export == "scsi" and plain

    @contextmanager
    def serve(self, bench: Bench, layout: Layout, folder: Path) -> Iterator[Served]:
        served = Served()
        with ExitStack() as undo:

            def make(path: Path) -> Path:
                path.mkdir()
                undo.callback(path.rmdir)
                return path

            # The fabric's folder is everyone's. The rest is named so that it is only ours.
            (self.CONFIGFS / "vhost").mkdir(exist_ok=True)
            adapter = make(self.CONFIGFS / f"core/rd_mcp_{int.from_bytes(os.urandom(3), 'big')}")
            for disk in range(layout.disks):
                store = make(adapter / f"d{disk}")
                pages, is_null = bench.disk_mib * MIB // mmap.PAGESIZE, layout.store == "whole"
                (store / "control").write_text(f"rd_pages={pages},rd_nullio={is_null:d}")
                (store / "enable").write_text("1")
                wwpn, initiator = (f"naa.5001405{os.urandom(5).hex()[:9]}" for _ in range(2))
                group = make(make(self.CONFIGFS / "vhost" / wwpn) / "tpgt_0")
                (group / "nexus").write_text(initiator)
                link = make(group / "lun/lun_0") / "store"
                link.symlink_to(store)
                undo.callback(link.unlink)
                served.devices.append({"driver": "vhost-scsi-pci", "wwpn": wwpn})
            yield served

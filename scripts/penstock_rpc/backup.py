"""Backs volumes up: a snapshot of each, copied whole or as its changes since the last one.

Each folder keeps one snapshot in the store, that of its newest backup, to compare the next with.
It notes a snapshot's name before that is taken, and so can delete what an interrupted try left.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import qemu, volumes
from .backup_folder import MAX_CHAIN, Folder, Record, make_folder, next_file, number_of
from .client import Client, ClientError, RpcError
from .progress import Bar, note
from .sizes import KIB
from .volumes import Volume

RANGES_PER_CALL = 4096

# A store's default granule, so that a small write costs a backup no more than it costs the store.
OVERLAY_CLUSTER = 16 * KIB
MAX_L1_ENTRIES = 4 << 20  # QEMU's limit, by which those clusters reach 128 TiB

_OUR_SNAPSHOT = re.compile(r".*\.backup-[0-9]+-[0-9a-f]{8}", re.DOTALL)

Range = tuple[int, int]  # a start and an end


def back_up(
    client: Client,
    top: Path,
    names: Sequence[str],
    frozen: contextlib.AbstractContextManager[None],
    full: bool,
    keep: int | None,
) -> list[Path]:
    """Returns the new files. The snapshots are taken within `frozen`."""
    chosen = list({v.uuid: v for v in (volumes.get(client, name) for name in names)}.values())
    if len({volume.store for volume in chosen}) > 1:
        raise ClientError(
            "only one store's volumes can be backed up at one instant; give each store a command"
        )
    with contextlib.ExitStack() as stack:
        backups = [_Backup(client, v, make_folder(top, v.store, v.name)) for v in chosen]
        for backup in backups:
            stack.enter_context(backup.folder.locked())
            backup.tidy()
            stack.enter_context(volumes.finishing_with(backup.tidy))
        file = next_file([backup.folder for backup in backups])
        for backup in backups:
            backup.name_snapshot(file)
        with frozen:
            _take_snapshots(client, backups)
        records = [
            backup.write(file, full, min(keep or MAX_CHAIN, MAX_CHAIN)) for backup in backups
        ]
        for backup, record in zip(backups, records):
            backup.folder.publish(record)
        for backup in backups:
            backup.tidy()
            backup.folder.set_snapshots([*backup.refusals, backup.snapshot_name])
            for name, why in backup.refusals.items():
                note(f"{backup.volume.store}/{name} is left for a later backup to delete: {why}")
            if keep:
                backup.folder.prune(backup.volume.uuid, keep)
    return [backup.folder.path / file for backup in backups]


def _take_snapshots(client: Client, backups: Sequence[_Backup]) -> None:
    """A read-only volume stands for its own snapshot."""
    writable = [backup for backup in backups if backup.volume.is_writable]
    wanted = [{"lvol_name": b.volume.uuid, "snapshot_name": b.snapshot_name} for b in writable]
    if wanted:
        volumes.call_patiently(client, "bdev_lvol_snapshot_group", {"snapshots": wanted})
    for backup in writable:
        if not backup.volume.is_thin:
            note(f"{backup.volume} is thin from now on, as after any snapshot")


class _Backup:
    def __init__(self, client: Client, volume: Volume, folder: Folder) -> None:
        self._client, self.volume, self.folder = client, volume, folder
        self.snapshot_name = ""
        self.refusals: dict[str, str] = {}  # why the last tidy() could not delete these snapshots

    def _find(self, name: str) -> Volume | None:
        return volumes.find(self._client, f"{self.volume.store}/{name}")

    def name_snapshot(self, file: str) -> None:
        suffix = f".backup-{number_of(file)}-{secrets.token_hex(4)}"
        self.snapshot_name = volumes.with_suffix(self.volume.name, suffix)
        self.folder.set_snapshots([*self.folder.snapshots(), self.snapshot_name])

    def tidy(self) -> None:
        """Leaves only whole backups, and the newest one's snapshot."""
        self.folder.remove_partial_files()
        self.refusals.clear()
        needed = [record.snapshot_uuid for record in self.folder.sound_records()][-1:]
        for name in filter(_OUR_SNAPSHOT.fullmatch, self.folder.snapshots()):
            volumes.end_export(self._client, name)
            snapshot = self._find(name)
            if snapshot and snapshot.is_snapshot and snapshot.uuid not in needed:
                try:
                    volumes.delete(self._client, snapshot.uuid)
                except RpcError as error:  # one that is in use must not put an end to backups
                    self.refusals[name] = error.one_line()

    def write(self, file: str, full: bool, longest_chain: int) -> Record:
        snapshot = self.volume
        if self.volume.is_writable:
            snapshot = volumes.get(self._client, f"{self.volume.store}/{self.snapshot_name}")
        base = None if full else self._choose_base(snapshot, longest_chain)
        record = Record(
            file=file,
            volume_uuid=self.volume.uuid,
            snapshot_uuid=snapshot.uuid,
            generation=snapshot.generation,
            size=snapshot.size,
            block_size=snapshot.block_size,
            parent=base.file if base else "",
            parent_sha256=base.sha256 if base else "",
        )
        with self.folder.writing(file) as fd:
            with volumes.exported(self._client, self.snapshot_name, snapshot.uuid) as source:
                self._copy(source, snapshot, base, fd)
            self._check_unchanged(snapshot.uuid, snapshot.generation)
            if base:
                self._check_unchanged(base.snapshot_uuid, base.generation)
            qemu.check(qemu.qcow2_image(fd))
            return self.folder.seal(record, fd)

    def _check_unchanged(self, uuid: str, generation: int) -> None:
        snapshot = volumes.get(self._client, uuid)
        if snapshot.generation != generation:
            raise ClientError(f"{snapshot} has been given another parent since it was taken")

    def _copy(self, source: qemu.Image, snapshot: Volume, base: Record | None, fd: int) -> None:
        with Bar(f"backing up {self.volume}") as bar:
            if not base:
                qemu.write_whole(source, fd, bar, qemu.data_bytes(source, snapshot.size))
                return
            cluster = OVERLAY_CLUSTER
            while snapshot.size > MAX_L1_ENTRIES * (cluster // 8) * cluster:
                cluster *= 2
            qemu.create_overlay(fd, snapshot.size, cluster)
            changed = _Ranges(self._client, snapshot, base.snapshot_uuid, cluster)
            allocated = _Ranges(self._client, snapshot, None, cluster)
            qemu.fill_overlay(fd, source, _extents(changed, allocated), bar)
            qemu.set_backing_name(fd, base.file)

    def _choose_base(self, snapshot: Volume, longest_chain: int) -> Record | None:
        files = self.folder.files()
        if not files:
            return None
        try:
            with self.folder.chain(files[-1]) as layers:
                base = layers[-1].record
                self._check_base(base, snapshot)
                if len(layers) >= longest_chain:
                    raise ClientError(f"a chain holds {longest_chain} at most")
                for layer in layers:
                    self.folder.verify_if_touched(layer)
        except (ClientError, OSError) as reason:
            note(f"{self.volume}: taking a whole backup, because {reason}")
            return None
        return base

    def _check_base(self, base: Record, snapshot: Volume) -> None:
        if base.volume_uuid != self.volume.uuid:
            raise ClientError(f"{base.file} is of another volume that had this name")
        earlier = volumes.find(self._client, base.snapshot_uuid)
        if not earlier or earlier.uuid != base.snapshot_uuid or earlier.is_writable:
            raise ClientError(f"the snapshot that {base.file} holds has been deleted")
        if base.generation == volumes.CHANGEABLE:
            raise ClientError(f"the store could take no snapshot for {base.file}")
        self._check_unchanged(earlier.uuid, base.generation)
        if snapshot.size != base.size:
            raise ClientError(f"it has been resized since {base.file}")
        ancestor: Volume | None = snapshot
        while ancestor and ancestor.uuid != earlier.uuid:
            ancestor = self._find(ancestor.parent) if ancestor.parent else None
        if not ancestor:
            raise ClientError(f"it has been reverted, inflated or decoupled since {base.file}")


class _Ranges:
    """Where a snapshot may differ from another, or from zeros, widened to whole clusters."""

    def __init__(self, client: Client, snapshot: Volume, since: str | None, cluster: int) -> None:
        self._client, self._cluster, self.size = client, cluster, snapshot.size
        self._params = {"name": snapshot.uuid, "since": since, "max_ranges": RANGES_PER_CALL}
        self._ahead: list[Range] = []  # the last first
        self._has_more = True

    def first_from(self, offset: int) -> Range:
        """Empty at the volume's end if there is none. `offset` never goes back."""
        while self._ahead and self._ahead[-1][1] <= offset:
            self._ahead.pop()
        if not self._ahead and self._has_more and offset < self.size:
            params = {**self._params, "offset": offset}
            reply = volumes.call_patiently(self._client, "bdev_lvol_get_changed_ranges", params)
            self._has_more = "next_offset" in reply
            self._ahead = [self._widen(**each) for each in reversed(reply["ranges"])]
        start, end = self._ahead[-1] if self._ahead else (self.size, self.size)
        return max(start, offset), end

    def _widen(self, offset: int, length: int) -> Range:
        end = offset + length
        return offset - offset % self._cluster, min(end + -end % self._cluster, self.size)


def _extents(changed: _Ranges, allocated: _Ranges) -> Iterator[tuple[int, int, bool]]:
    """The changes, each with whether it has data. The others are zeros, and need no reading."""
    at = 0
    while True:
        at, end = changed.first_from(at)
        if at == end:
            return
        data_start, data_end = allocated.first_from(at)
        has_data = data_start == at
        end = min(end, data_end if has_data else data_start)
        yield at, end, has_data
        at = end

"""What importing, backing up and restoring ask of the daemon.

Whatever they make for a while has a name by which the next try finds it and clears it away, so a
command may be killed at any point.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import qemu
from .client import Client, ClientError, Params, RpcError
from .progress import Bar
from .sizes import MIB, readable_size

MAX_NAME_BYTES = 63
CHANGEABLE = -1
NBD_SOCKET = "penstock-rpc.nbd"  # in the daemon's socket folder


@dataclass(frozen=True)
class Volume:
    uuid: str
    store: str
    name: str
    size: int
    block_size: int
    is_thin: bool
    is_snapshot: bool
    is_writable: bool
    parent: str | None
    generation: int  # with the UUID it names the contents, unless it is CHANGEABLE

    def __str__(self) -> str:
        return f"{self.store}/{self.name}"


def call_patiently(client: Client, method: str, params: Params) -> Any:
    """With no timeout, for a call that may have to wait for a job."""
    return client.call(method, params, meanwhile=lambda: True)


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        if error.code != -errno.ENODEV:
            raise


def find(client: Client, name: str) -> Volume | None:
    """By UUID or store/volume."""
    bdev: Params = {}
    with _unless_missing():
        [bdev] = client.call("bdev_get_bdevs", {"name": name})
    details = bdev.get("driver_specific", {}).get("lvol")
    if not details:
        return None
    [store] = client.call("bdev_lvol_get_lvstores", {"uuid": details["lvol_store_uuid"]})
    return Volume(
        uuid=bdev["uuid"],
        store=store["name"],
        name=bdev["aliases"][0].removeprefix(store["name"] + "/"),
        size=bdev["num_blocks"] * bdev["block_size"],
        block_size=bdev["block_size"],
        is_thin=details["thin_provision"],
        is_snapshot=details["snapshot"],
        is_writable=bdev["supported_io_types"]["write"],
        parent=details.get("base_snapshot"),
        generation=details.get("generation", CHANGEABLE),
    )


def get(client: Client, name: str) -> Volume:
    if volume := find(client, name):
        return volume
    raise ClientError(f"there is no volume '{name}'; volume_list shows them")


def delete(client: Client, name: str) -> None:
    with _unless_missing():
        call_patiently(client, "bdev_lvol_delete", {"name": name})


def with_suffix(name: str, suffix: str) -> str:
    """A volume's name, cut short where that is needed to make room."""
    return name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


@contextlib.contextmanager
def finishing_with(clean_up: Callable[[], None]) -> Iterator[None]:
    """After a failure, that of the clean-up is not reported: the daemon may have gone."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(ClientError, OSError):
            clean_up()
        raise
    clean_up()


def end_export(client: Client, name: str) -> None:
    with _unless_missing():
        client.call("nbd_delete_export", {"name": name})


@contextlib.contextmanager
def exported(client: Client, name: str, uuid: str, writable: bool = False) -> Iterator[qemu.Image]:
    params = {"name": name, "bdev_name": uuid, "socket": NBD_SOCKET, "writable": writable}
    with finishing_with(lambda: end_export(client, name)):
        client.call("nbd_create_export", params)
        [export] = client.call("nbd_get_exports", {"name": name})
        if not os.access(export["socket"], os.W_OK):
            raise ClientError(
                f"cannot reach the daemon's socket {export['socket']}; run this command on the "
                "daemon's host, as root or as the daemon's user"
            )
        yield qemu.nbd_image(export["socket"], name)


class NewVolume:
    """A volume that gets its name only when it is whole and durable."""

    def __init__(self, client: Client, name: str) -> None:
        stores = client.call("bdev_lvol_get_lvstores")
        owners = [store for store in stores if name.startswith(store["name"] + "/")]
        if not owners:
            known = ", ".join(store["name"] for store in stores) or "none"
            raise ClientError(f"'{name}' is not store/volume with a known store (stores: {known})")
        self.store = owners[0]
        self._client, self._full_name = client, name
        self._name = name.removeprefix(self.store["name"] + "/")
        if not 0 < len(self._name.encode()) <= MAX_NAME_BYTES:
            raise ClientError(f"the name '{self._name}' must have 1 to {MAX_NAME_BYTES} bytes")
        self._tag = hashlib.sha256(f"{self.store['uuid']}/{self._name}".encode()).hexdigest()[:12]
        self._interim_name = with_suffix(self._name, f".unfinished-{self._tag}")

    @contextlib.contextmanager
    def reserved(self) -> Iterator[NewVolume]:
        # An abstract socket is a lock that needs no folder, and ends with its process.
        with socket.socket(socket.AF_UNIX) as lock:
            try:
                lock.bind(f"\0penstock-new-volume-{self._tag}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                raise ClientError(f"another command is making {self._full_name}") from None
            self._discard()
            if find(self._client, self._full_name):
                raise ClientError(f"the volume {self._full_name} already exists; give a new name")
            with finishing_with(self._discard):
                yield self

    def _discard(self) -> None:
        end_export(self._client, self._interim_name)
        delete(self._client, f"{self.store['name']}/{self._interim_name}")

    def fill(self, source: qemu.Image, size: int, bar: Bar, force: bool) -> str:
        """Returns its UUID."""
        params = {"lvol_name": self._interim_name, "size_in_mib": -(-size // MIB)}
        params |= {"uuid": self.store["uuid"], "thin_provision": True}
        uuid = str(call_patiently(self._client, "bdev_lvol_create", params))
        needed = qemu.data_bytes(source, size, self.store["cluster_size"])
        if not force:
            self._check_room(needed)
        with exported(self._client, self._interim_name, uuid, writable=True) as volume:
            qemu.copy_to_volume(source, volume, bar, needed)
        return uuid

    def _check_room(self, needed: int) -> None:
        """Filling the store would fail its guests' writes too."""
        [store] = self._client.call("bdev_lvol_get_lvstores", {"uuid": self.store["uuid"]})
        free = store["free_clusters"] * store["cluster_size"]
        if needed > free:
            raise ClientError(
                f"it holds {readable_size(needed)}, and store {store['name']} has "
                f"{readable_size(free)} free; make room, or give --force if much of it is zeros"
            )

    def publish(self, uuid: str) -> None:
        call_patiently(self._client, "bdev_lvol_rename", {"old_name": uuid, "new_name": self._name})

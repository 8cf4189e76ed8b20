"""The table of stores, volumes and snapshots that volume_list prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from .client import Client, Params
from .sizes import readable_size
from .text import printable

STORE_HEADINGS = ("STORE", "BASE", "SIZE", "USED", "FREE", "USE%", "PROMISED", "STATE")
VOLUME_HEADINGS = ("VOLUME", "KIND", "SIZE", "OWN", "SHARED", "PARENT", "GUESTS")
FIGURES = {"SIZE", "USED", "FREE", "USE%", "PROMISED", "OWN", "SHARED"}


def volume_table(client: Client, store_name: str | None) -> str:
    only = {"lvs_name": store_name} if store_name else {}
    stores = client.call("bdev_lvol_get_lvstores", only)
    if not stores:
        return "There is no volume store; bdev_lvol_create_lvstore makes one."
    volumes = client.call("bdev_lvol_get_lvols", only)
    bdevs = {bdev["name"]: bdev for bdev in client.call("bdev_get_bdevs")}
    guests = defaultdict(list)
    for controller in client.call("metrics_get_controllers"):
        for disk in controller["disks"]:
            for name in disk.get("volumes", [disk["bdev_name"]]):
                guests[name].append(f"{controller['ctrlr']} ({controller['state']})")
    store_rows, volume_rows = [], []
    for store in sorted(stores, key=lambda store: store["name"]):
        promised = 0
        own = [volume for volume in volumes if volume["lvs"]["uuid"] == store["uuid"]]
        for volume in sorted(own, key=lambda volume: volume["name"]):
            bdev = bdevs.get(volume["uuid"])
            volume_rows.append(_volume_row(store, volume, bdev, guests[volume["uuid"]]))
            promised += _size(bdev) if bdev and not volume["is_snapshot"] else 0
        store_rows.append(_store_row(store, promised))
    lines = [*_lines(STORE_HEADINGS, store_rows), "", *_lines(VOLUME_HEADINGS, volume_rows)]
    return "\n".join(lines)


def store_state(store: Params) -> str:
    if store.get("damaged") or store.get("read_only"):
        return "damaged" if store.get("damaged") else "read-only"
    if store.get("space_state", "ok") != "ok":
        return "full"
    return "filling" if store.get("fill_warning") else "ok"


def _size(bdev: Params) -> int:
    return int(bdev["num_blocks"] * bdev["block_size"])


def _store_row(store: Params, promised: int) -> list[str]:
    total, free = store["total_data_clusters"], store["free_clusters"]
    space = [readable_size(count * store["cluster_size"]) for count in (total, total - free, free)]
    share = f"{(total - free) * 100 // max(total, 1)}%"
    return [
        store["name"],
        store["base_bdev"],
        *space,
        share,
        readable_size(promised),
        store_state(store),
    ]


def _volume_row(store: Params, volume: Params, bdev: Params | None, guests: list[str]) -> list[str]:
    """A clone whose external snapshot is missing has no bdev."""
    details = bdev["driver_specific"]["lvol"] if bdev else {}
    if not bdev:
        kind = "degraded"
    elif volume["is_snapshot"]:
        kind = "snapshot"
    elif not bdev["supported_io_types"]["write"]:
        kind = "read-only"
    else:
        kind = "thin" if volume["is_thin_provisioned"] else "thick"
    return [
        volume["alias"],
        kind,
        readable_size(_size(bdev)) if bdev else "-",
        readable_size(volume["num_own_clusters"] * store["cluster_size"]),
        readable_size(volume["num_shared_clusters"] * store["cluster_size"]),
        details.get("base_snapshot") or details.get("external_snapshot_name") or "-",
        ", ".join(guests) or ("(another bdev)" if bdev and bdev["claimed"] else "-"),
    ]


def _lines(headings: Sequence[str], rows: list[list[str]]) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligns = [str.rjust if heading in FIGURES else str.ljust for heading in headings]
    for row in cells:
        yield "  ".join(align(c, width) for align, c, width in zip(aligns, row, widths)).rstrip()

"""NBD exports as qemu-img, nbdcopy, nbdinfo and libnbd see them."""

import json
import random

import pytest

from harness.lvol import clone, create_store, create_volume, snapshot, used_clusters
from harness.memory import KIB, MIB
from harness.nbd import (
    ALLOCATION,
    CHANGED,
    HOLE,
    REQ_ONE,
    Client,
    Command,
    export,
    export_info,
    ranges_in,
    tool,
    uri,
)
from harness.serving import BDEV, create_bdev, image_path, iostat
from harness.survival import STATE_FILE, crash

GIB = 1 << 30

# Requests of any alignment, many at a time, against a copy in memory.
LIBNBD_MODEL = """
import random
chance, model = random.Random(1), bytearray(h.pread(1 << 20, 0))
for _ in range(25):
    cuts = sorted(cut for step in (1, 4096) for cut in chance.sample(range(0, len(model), step), 5))
    pending = []
    for start, end in zip(cuts, cuts[1:]):
        if start == end:
            continue
        flags = chance.choice([0, nbd.CMD_FLAG_FUA])
        if chance.random() < 0.7:
            model[start:end] = data = bytearray(chance.randbytes(end - start))
            pending.append(h.aio_pwrite(nbd.Buffer.from_bytearray(data), start, flags=flags))
        else:
            model[start:end] = bytes(end - start)
            flags |= chance.choice([0, nbd.CMD_FLAG_NO_HOLE])
            pending.append(h.aio_zero(end - start, start, flags=flags))
    while h.aio_in_flight():
        h.poll(-1)
    assert all(map(h.aio_command_completed, pending))
    assert h.pread(len(model), 0) == model
    assert h.pread(cuts[-1] - cuts[0], cuts[0]) == model[cuts[0] : cuts[-1]]
    h.trim(cuts[3] - cuts[0], cuts[0])
    model[cuts[0] : cuts[3]] = h.pread(cuts[3] - cuts[0], cuts[0])
    h.flush()
"""


def sparse_file(path, size):
    """Neither its data nor, perhaps, its size is whole blocks."""
    chance = random.Random(size)
    with path.open("wb") as file:
        for offset, length in [(0, 700), (MIB + 512, 3 * MIB), (size - 100, 100)]:
            file.seek(offset)
            file.write(chance.randbytes(length))
    return path


def change(daemon, volume, *writes):
    export(daemon, f"lvs/{volume}", "w", writable=True)
    with Client(daemon).go("w") as client:
        for offset, length in writes:
            client.write(offset, random.randbytes(length))
    daemon.rpc("nbd_delete_export", name="w")


def test_nbdinfo_lists_what_a_socket_offers(daemon):
    export(daemon, create_bdev(daemon, block_bytes=8 * KIB), "rw", writable=True)
    export(daemon, BDEV, "é/ro")
    daemon.rpc("nbd_create_export", name="elsewhere", bdev_name=BDEV, socket="other.sock")
    listing = json.loads(tool("nbdinfo", "--json", "--list", uri(daemon, "")))
    writable, read_only = listing["exports"]
    assert (listing["protocol"], listing["TLS"]) == ("newstyle-fixed", False)
    assert [each["export-name"] for each in listing["exports"]] == ["rw", "é/ro"]
    for feature in ("can_flush", "can_fua", "can_trim", "can_zero"):
        assert (writable[feature], read_only[feature]) == (True, False)
    assert (writable["is_read_only"], read_only["is_read_only"]) == (False, True)
    for each in listing["exports"]:
        assert (each["export-size"], each["contexts"]) == (16 * MIB, [ALLOCATION])
        assert (each["can_multi_conn"], each["block_size_preferred"]) == (True, 8 * KIB)


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.slow
def test_qemu_img_converts_compares_and_maps(daemon, block_bytes):
    create_bdev(daemon, "uring", size=32 * MIB, block_bytes=block_bytes)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    create_volume(daemon, "v", 16)
    address = export(daemon, "lvs/v", writable=True)
    raw = sparse_file(daemon.dir / "in.raw", 16 * MIB - 512)
    image, copy = daemon.dir / "in.qcow2", daemon.dir / "out.qcow2"
    tool("qemu-img", "convert", "-O", "qcow2", "-o", "cluster_size=512", raw, image)
    tool("qemu-img", "convert", "-n", "-W", "-O", "raw", image, address)
    tool("qemu-img", "compare", "-F", "raw", image, address)
    assert used_clusters(daemon) == 6

    extents = json.loads(tool("qemu-img", "map", "--output=json", "-f", "raw", address))
    data = [(each["start"], each["length"]) for each in extents if each["data"]]
    assert data == [(0, 16 * KIB), (MIB, 3 * MIB + 16 * KIB), (16 * MIB - 16 * KIB, 16 * KIB)]
    assert data == ranges_in(address, ALLOCATION, 0)
    tool("qemu-img", "convert", "-f", "raw", "-O", "qcow2", address, copy)
    tool("qemu-img", "compare", raw, copy)


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.slow
def test_nbdcopy_copies_in_and_out(daemon, block_bytes):
    address = export(daemon, create_bdev(daemon, "aio", block_bytes=block_bytes), writable=True)
    source, copy = sparse_file(daemon.dir / "in.raw", 9 * MIB + 77), daemon.dir / "out.raw"
    expected = source.read_bytes() + b"o" * (7 * MIB - 77)
    tool("nbdcopy", "-", address, stdin=b"o" * 16 * MIB)
    tool("nbdcopy", "--flush", "--threads=4", "--connections=4", source, address)
    assert image_path(daemon).read_bytes() == expected
    assert ranges_in(address, ALLOCATION, HOLE)
    tool("nbdcopy", address, copy)
    assert copy.read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["", "h.set_request_structured_replies(False)", "h.set_handshake_flags(0)"],
    ids=["structured", "simple", "export_name"],
)
def test_libnbd_finds_what_it_wrote_at_any_alignment(daemon, setting):
    address = export(daemon, create_bdev(daemon, "uring", block_bytes=4096), writable=True)
    script = f"{setting}\nh.connect_uri({address!r})\n{LIBNBD_MODEL}"
    tool("/usr/bin/python3", "-m", "nbd", "-c", script)


def test_the_bitmap_has_what_changed_and_qemu_img_can_use_it(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 8)
    change(daemon, "v", (0, 2 * MIB))
    snapshot(daemon, "v", "old")
    change(daemon, "v", (MIB + 1, 2), (5 * MIB, 64 * KIB))
    export(daemon, "lvs/v", "w", writable=True)
    with Client(daemon).go("w") as client:
        client.call(Command.TRIM, 0, 32 * KIB)
    snapshot(daemon, "v", "new")
    address = export(daemon, "lvs/new", changed_since="lvs/old")
    expected = [(0, 32 * KIB), (MIB, 16 * KIB), (5 * MIB, 64 * KIB)]
    assert ranges_in(address, CHANGED, 1) == expected

    server = f"server.type=unix,server.path={export_info(daemon)['socket']}"
    options = f"driver=nbd,{server},export=e,x-dirty-bitmap={CHANGED}"
    extents = json.loads(tool("qemu-img", "map", "--output=json", "--image-opts", options))
    assert [(each["start"], each["length"]) for each in extents if not each["data"]] == expected

    with Client(daemon).go("e", ALLOCATION, CHANGED) as client:
        assert client.status(100, MIB, REQ_ONE) == [[(32 * KIB - 100, HOLE)], [(32 * KIB - 100, 1)]]
        assert client.status(MIB - 1, 3) == [[(3, 0)], [(1, 0), (2, 1)]]


def assert_bitmap_covers_every_difference(daemon, old, new):
    before = tool("nbdcopy", export(daemon, f"lvs/{old}", "old"), "-")
    address = export(daemon, f"lvs/{new}", "new", changed_since=f"lvs/{old}")
    after = tool("nbdcopy", address, "-")
    rebuilt = bytearray(before.ljust(len(after), b"\0")[: len(after)])
    for offset, length in ranges_in(address, CHANGED, 1):
        rebuilt[offset : offset + length] = after[offset : offset + length]
    assert rebuilt == after
    assert ranges_in(address, CHANGED, 0)
    for name in ("old", "new"):
        daemon.rpc("nbd_delete_export", name=name)


@pytest.mark.slow
def test_the_bitmap_is_right_between_any_two_snapshots(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 4)
    change(daemon, "v", (0, MIB), (3 * MIB, 100))
    snapshot(daemon, "v", "first")
    daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=2)
    change(daemon, "v", (5000, 40_000))
    snapshot(daemon, "v", "shrunk")
    daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=6)
    change(daemon, "v", (5 * MIB, 100))
    snapshot(daemon, "v", "grown")
    clone(daemon, "first", "c")
    change(daemon, "c", (MIB - 9, 20))
    snapshot(daemon, "c", "cousin")
    create_volume(daemon, "x", 3)
    change(daemon, "x", (0, 9))
    snapshot(daemon, "x", "stranger")
    for old, new in [
        *[("first", "shrunk"), ("first", "grown"), ("shrunk", "grown"), ("grown", "first")],
        *[("cousin", "grown"), ("stranger", "grown"), ("first", "stranger")],
    ]:
        assert_bitmap_covers_every_difference(daemon, old, new)


@pytest.mark.slow
def test_the_bitmap_keeps_to_its_snapshot_and_is_full_without_it(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_store(daemon)
    create_volume(daemon, "v", 4)
    snapshot(daemon, "v", "old")
    change(daemon, "v", (MIB, 16 * KIB))
    snapshot(daemon, "v", "new")
    address = export(daemon, "lvs/new", changed_since="lvs/old")
    daemon.rpc("bdev_lvol_rename", old_name="lvs/old", new_name="renamed")
    snapshot(daemon, "v", "old")  # which is the same as the new one
    for _ in range(2):
        assert ranges_in(address, CHANGED, 1) == [(MIB, 16 * KIB)]
        crash(daemon)
    with Client(daemon).go("e", CHANGED) as client:
        daemon.rpc("bdev_lvol_delete", name="lvs/renamed")
        assert client.status(0, 4 * MIB) == [[(4 * MIB, 1)]]
    crash(daemon)
    assert ranges_in(address, CHANGED, 1) == [(0, 4 * MIB)]


@pytest.mark.slow
def test_a_huge_volume_is_mapped_without_being_read(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 1024 * 1024)
    change(daemon, "v", (7 * GIB, 16 * KIB))
    snapshot(daemon, "v", "old")
    change(daemon, "v", (1000 * GIB, 16 * KIB))
    new = snapshot(daemon, "v", "new")
    address = export(daemon, new, changed_since="lvs/old")
    assert ranges_in(address, CHANGED, 1) == [(1000 * GIB, 16 * KIB)]
    assert ranges_in(address, ALLOCATION, 0) == [(7 * GIB, 16 * KIB), (1000 * GIB, 16 * KIB)]
    assert iostat(daemon, new)["bytes_read"] == 0


@pytest.mark.slow
def test_more_extents_than_one_reply_holds(daemon):
    create_store(daemon, cluster_sz=64 * KIB)
    create_volume(daemon, "v", 24)
    writes = [(offset, 4 * KIB) for offset in range(0, 20 * MIB, 8 * KIB)]
    change(daemon, "v", *writes)
    address = export(daemon, "lvs/v")
    with Client(daemon).go("e", ALLOCATION) as client:
        assert len(client.status(0, 24 * MIB)[0]) < 2 * len(writes)
    assert ranges_in(address, ALLOCATION, 0) == writes

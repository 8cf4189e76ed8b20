"""What is on the base of an encrypted bdev, and what the rest of the daemon makes of one."""

import hashlib
import os
import random
from contextlib import suppress

import pytest

from harness.blk import RANGE_MAY_UNMAP, attach_blk
from harness.crowd import Crowd
from harness.crypto import (
    KEY,
    PASSPHRASE,
    QUICK_WORDS,
    cryptsetup,
    decrypted,
    encrypt,
    format_luks,
    guest_on,
    halves,
    open_luks,
    secret_file,
)
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.host import own_memory_bytes
from harness.layout import Layout, pieces_of
from harness.load import Load
from harness.lvol import create_store, create_volume, read_all, snapshot, used_clusters
from harness.memory import KIB, MIB
from harness.move import create_faulty, create_file, inject, move, served_bdev
from harness.nbd import export, ranges_in, tool
from harness.raid import arrays
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, crash, delay
from harness.wait import wait_until

DATA = random.Random(38).randbytes(MIB)

# IEEE 1619-2007, annex B: the keys, the data unit's number, and both ends of its ciphertext.
E_DIGITS = "2718281828459045235360287471352662497757247093699959574966967627"
PI_DIGITS = "3141592653589793238462643383279502884197169399375105820974944592"
VECTOR_PLAINTEXT = bytes(range(256)) * 2
VECTORS = {
    4: (
        E_DIGITS[:32] + PI_DIGITS[:32],
        0,
        "27a7479befa1d476489f308cd4cfa6e2a96e4bbe3208ff25287dd3819616e89c",
        "eb4a427d1923ce3ff262735779a418f20a282df920147beabe421ee5319d0568",
    ),
    10: (
        E_DIGITS + PI_DIGITS,
        0xFF,
        "1c3b3a102f770386e4836c99e370cf9bea00803f5e482357a4ae12d414a3e63b",
        "c4f36ffda9fcea70b9c6e693e148c151",
    ),
}


# What SPDK v26.05's software path, with ISA-L, stored for a block of the bytes 0 to 255 over and
# over: the bytes of KEY that it had, the block's size and number, and the ciphertext's SHA-256.
SPDK_BLOCKS = [
    (64, 512, 258, "5bda6ba570bbd04b8118bd181c3b68bfd199ef5c0e1de32ca3c7efae0c91eb86"),
    (64, 512, 4_294_969_343, "ee1f39b20053ca88e956b8d137d0ade2254949a50523fa2409786f242b2128d8"),
    (32, 512, 258, "442b6595c4a2eba20d9e84197ff3ddafbe7df2e51f6a26b1ed9062a7eaa524cf"),
    (32, 512, 4_294_969_343, "8f089709c0b8a89d2ae9833cc8a4271337cf5af4b6bd6fc90024c9189d592d8c"),
    (64, 4096, 258, "0bdaa153b725371121bca83a58eb2b45f3f82dca001a886d1961c032d3d07fe8"),
    (32, 4096, 258, "99ca99a2808a85d47034b064e29f270533b9ca4078c12412cd0591f732112f2e"),
]


@pytest.mark.parametrize(("key_bytes", "block_bytes", "number", "digest"), SPDK_BLOCKS)
def test_a_block_is_stored_as_spdk_stored_it(daemon, key_bytes, block_bytes, number, digest):
    start, plain = number * block_bytes, bytes(range(256)) * (block_bytes // 256)
    base = create_bdev(daemon, "uring", size=start + block_bytes, block_bytes=block_bytes)
    with guest_on(daemon, encrypt(daemon, base, key=KEY[:key_bytes])) as disk:
        disk.write(start, plain)
        assert disk.read(start, block_bytes) == plain
    with image_path(daemon).open("rb") as image:
        image.seek(start)
        assert hashlib.sha256(image.read()).hexdigest() == digest


@pytest.mark.parametrize(("number", "form"), [(4, "spdk"), (4, "luks"), (10, "luks")])
def test_the_published_vectors(daemon, number, form):
    """SPDK's tweak is the standard's only in block 0."""
    digits, unit, head, tail = VECTORS[number]
    key, base, start = bytes.fromhex(digits), create_file(daemon, BDEV), unit * 512
    if form == "luks":
        cryptsetup(
            "luksFormat", "--type=luks1", *QUICK_WORDS, "--offset=4096", "-s", str(8 * len(key)),
            "--volume-key-file", secret_file(daemon, key, "key"),
            image_path(daemon), secret_file(daemon, b"word"),
        )  # fmt: skip
        start += 2 * MIB
    bdev = open_luks(daemon, base) if form == "luks" else encrypt(daemon, base, key=key)
    with guest_on(daemon, bdev) as disk:
        disk.write(unit * 512, VECTOR_PLAINTEXT)
        assert disk.read(unit * 512, 512) == VECTOR_PLAINTEXT
    stored = image_path(daemon).read_bytes()[start : start + 512].hex()
    assert (stored[: len(head)], stored[-len(tail) :]) == (head, tail)


@pytest.mark.parametrize(("key_bytes", "block_bytes"), [(32, 512), (64, 512), (64, 4096)])
def test_a_disk_in_spdks_format_is_read_and_written_as_it_is(daemon, key_bytes, block_bytes):
    """Where nothing was ever written, too."""
    key, before = KEY[:key_bytes], DATA[: 256 * KIB] + bytes(256 * KIB)
    base = create_file(daemon, BDEV, len(before), before, block_bytes=block_bytes)
    daemon.rpc("bdev_crypto_create", base_bdev_name=base, name="old", **halves(key))
    with guest_on(daemon, "old") as disk:
        assert disk.block_bytes == block_bytes
        assert disk.read(0, len(before)) == decrypted(before, key, block_bytes)
        disk.write(0, DATA[-len(before) :])
    assert decrypted(image_path(daemon).read_bytes(), key, block_bytes) == DATA[-len(before) :]


def stripe(daemon):
    legs = [create_file(daemon, name, 2 * MIB) for name in "ab"]
    daemon.rpc("bdev_raid_create", name="r", raid_level="0", strip_size_kb=4, base_bdevs=legs)
    return "r"


def thin_volume(daemon):
    create_store(daemon, cluster_sz=64 * KIB)
    return create_volume(daemon, "v", 4)


@pytest.mark.slow
@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.parametrize("make_base", [stripe, thin_volume])
def test_large_writes_in_odd_segments(start_daemon, make_base, block_bytes):
    daemon = start_daemon(*TWO_REACTORS)
    base = make_base(daemon)
    bdev = encrypt(daemon, base, block_size=block_bytes)
    with attach_blk(serve_blk(daemon, bdev), queue_count=2) as disk:
        for at, size in enumerate([1001, 4099, 65537, 200_003]):
            layout = Layout(pieces_of(size), skew_bytes=at + 1, indirect=True)
            data = DATA[at:][: min(900 * KIB, 100 * size) // block_bytes * block_bytes]
            disk.write(block_bytes, data, layout=layout)
            assert disk.read(block_bytes, len(data), layout=layout) == data
        with Load(disk, size=2 * MIB, depth=8, max_request_bytes=512 * KIB) as load:
            load.wait_for_progress(150)
    stored = tool("nbdcopy", export(daemon, base), "-")[: 2 * MIB]
    assert decrypted(stored, KEY, block_bytes) == load.model


def test_a_guests_buffer_is_left_alone_and_read_once(daemon):
    """The write is on its way to a mirror, one leg of which is slow, when the guest changes it."""
    legs = [create_file(daemon, "a", MIB), delay(daemon, create_file(daemon, "b", MIB), 0, 0)]
    daemon.rpc("bdev_raid_create", name="r", raid_level="1", base_bdevs=legs)
    slow = {"delay_bdev_name": legs[1], "latency_type": "avg_write"}
    with attach_blk(serve_blk(daemon, encrypt(daemon, "r"))) as disk:
        memory = disk.front_end.memory
        address = memory.allocate(8 * KIB)
        daemon.rpc("bdev_delay_update_latency", **slow, latency_us=10**9)
        request = disk.submit_write(0, DATA[: 8 * KIB], layout=Layout(data_address=address))
        wait_until(lambda: any(image_path(daemon, "a").read_bytes()), "the quick leg")
        assert memory.read(address, 8 * KIB) == DATA[: 8 * KIB]
        memory.write(address, bytes(8 * KIB))
        daemon.rpc("bdev_delay_update_latency", **slow, latency_us=0)
        disk.result(request)
    for leg in "ab":
        assert decrypted(image_path(daemon, leg).read_bytes()[: 8 * KIB]) == DATA[: 8 * KIB]


def test_the_bases_errors_reach_the_guest(daemon):
    base = create_faulty(daemon, "f")
    with guest_on(daemon, encrypt(daemon, base)) as disk:
        requests = {
            "read": lambda: disk.read(0, 256 * KIB),
            "write": lambda: disk.write(0, DATA[: 256 * KIB]),
            "flush": disk.flush,
        }
        for kind, request in requests.items():
            inject(daemon, base, kind, "failure")
            with pytest.raises(DiskError):
                request()
            request()


@pytest.mark.parametrize("method", ["bdev_crypto_delete", "bdev_delay_delete"])
def test_it_is_deleted_or_loses_its_base_with_writes_under_way(start_daemon, method):
    """Each write is whole on the base, or has failed."""
    daemon = start_daemon(*TWO_REACTORS)
    base = delay(daemon, create_file(daemon, BDEV, MIB), 0, 0)
    slow = {"delay_bdev_name": base, "latency_type": "avg_write", "latency_us": 100_000}
    daemon.rpc("bdev_delay_update_latency", **slow)
    size = 256 * KIB
    with attach_blk(serve_blk(daemon, bdev := encrypt(daemon, base))) as disk:
        writes = {at: disk.submit_write(at, DATA[at : at + size]) for at in range(0, MIB, size)}
        wait_until(lambda: any(image_path(daemon).read_bytes()), "the first write")
        daemon.rpc(method, name=bdev if method == "bdev_crypto_delete" else base)
        daemon.rpc("accel_crypto_key_destroy", key_name=bdev)
        stored, done = decrypted(image_path(daemon).read_bytes()), 0
        for at, request in writes.items():
            with suppress(DiskError):
                disk.result(request)
                assert stored[at : at + size] == DATA[at : at + size]
                done += 1
    assert done


def test_zeros_are_ciphertext_and_a_hole_is_not_reported(daemon):
    bdev = encrypt(daemon, create_file(daemon, BDEV, MIB))
    with guest_on(daemon, bdev) as disk:
        disk.write_zeroes(0, 512 * KIB, RANGE_MAY_UNMAP)
        seen = disk.read(0, MIB)
    assert seen[: 512 * KIB] == bytes(512 * KIB)
    assert decrypted(image_path(daemon).read_bytes()) == seen
    address = export(daemon, bdev)
    assert ranges_in(address, "base:allocation", 0) == [(0, MIB)]
    assert tool("nbdcopy", address, "-") == seen


@pytest.mark.parametrize("unmap", [True, False])
def test_an_unmap_frees_space_unless_that_is_turned_off(daemon, unmap):
    """In LUKS, so that it must pass the header by."""
    create_store(daemon, cluster_sz=MIB)
    format_luks(daemon, base := create_volume(daemon, "v", 6), version=1)
    bdev = open_luks(daemon, base, unmap=unmap)
    assert daemon.rpc("bdev_get_bdevs", name=bdev)[0]["supported_io_types"]["unmap"] is unmap
    with guest_on(daemon, bdev) as disk:
        disk.write(0, DATA)
        disk.write(MIB, DATA)
    used = used_clusters(daemon)
    if unmap:
        with guest_on(daemon, bdev) as disk:
            disk.discard(0, MIB)
        wait_until(lambda: used_clusters(daemon) == used - 1, "the cluster to be freed")
    assert iostat(daemon, base)["num_unmap_ops"] == unmap
    daemon.rpc("bdev_luks_close", name=bdev)
    with guest_on(daemon, open_luks(daemon, base)) as disk:
        assert disk.read(MIB, MIB) == DATA


def test_it_grows_with_its_base_and_is_snapshotted_from_below(daemon):
    create_store(daemon)
    format_luks(daemon, create_volume(daemon, "v", 20))
    with attach_blk(serve_blk(daemon, open_luks(daemon, "lvs/v"))) as disk:
        assert disk.size_bytes == 4 * MIB
        disk.write(0, DATA)
        snapshot(daemon, "v", "s")
        daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=24)
        wait_until(lambda: disk.wait_for_config_change() or disk.size_bytes == 8 * MIB, "growth")
        for offset in (0, 7 * MIB):
            disk.write(offset, DATA[::-1])
            assert disk.read(offset, MIB) == DATA[::-1]
    with guest_on(daemon, open_luks(daemon, "lvs/s", "Past")) as disk:
        assert disk.read(0, MIB) == DATA
        with pytest.raises(DiskError):
            disk.write(0, DATA)


@pytest.mark.slow
def test_a_move_encrypts_a_disk_under_its_guest(start_daemon):
    """The source is half a hole, which must be zeros afterwards, and not noise."""
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    socket = serve_blk(daemon, create_file(daemon, "plain", 2 * MIB, DATA))
    first = encrypt(daemon, create_file(daemon, "first", 2 * MIB))
    format_luks(daemon, create_file(daemon, "second", 18 * MIB))
    steps = [
        ("plain", first),
        ("first", create_file(daemon, "below", 2 * MIB, b"b")),
        (first, open_luks(daemon, "second")),
    ]
    with attach_blk(socket) as disk, Load(disk, size=MIB) as load:
        for source, destination in steps:
            load.wait_for_progress(30)
            move(daemon, source, destination)
    assert decrypted(image_path(daemon, "below").read_bytes())[MIB:] == bytes(MIB)
    crash(daemon)
    wait_until(lambda: served_bdev(daemon) == "Luks0", "the disk to be unlocked")
    move(daemon, "Luks0", create_file(daemon, "clear", 2 * MIB, b"c"))
    assert image_path(daemon, "clear").read_bytes() == load.model + bytes(MIB)


@pytest.mark.slow
def test_a_mirror_of_a_plain_leg_and_an_encrypted_one_stays_alike(daemon):
    create_file(daemon, "a", 2 * MIB, DATA)
    daemon.rpc("bdev_raid_create", name="r", raid_level="1", base_bdevs=["a", "spare"])
    create_file(daemon, "spare", 2 * MIB, DATA)
    daemon.rpc("bdev_raid_remove_base_bdev", name="spare")
    leg = encrypt(daemon, create_file(daemon, "b", 2 * MIB))
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev="r", base_bdev=leg)
    wait_until(lambda: "process" not in arrays(daemon)[0], "the rebuild")
    with guest_on(daemon, "r") as disk:
        disk.discard(0, 256 * KIB)
        disk.write_zeroes(256 * KIB, 256 * KIB, RANGE_MAY_UNMAP)
        seen = read_all(disk, 2 * MIB)
    assert seen[256 * KIB :] == bytes(256 * KIB) + DATA[512 * KIB :] + bytes(MIB)
    assert image_path(daemon, "a").read_bytes() == seen
    assert decrypted(image_path(daemon, "b").read_bytes()) == seen


@pytest.mark.slow
def test_a_mirror_waits_for_legs_that_are_being_unlocked_and_for_no_others(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    for base, iterations in {"a": 1000, "b": 1_000_000}.items():
        create_file(daemon, base, 5 * MIB)
        format_luks(daemon, base, version=1, key_size=256, pbkdf_iterations=iterations)
        open_luks(daemon, base, base.upper(), key_file=secret_file(daemon, PASSPHRASE, base))
    daemon.rpc("bdev_raid_create", name="r", raid_level="1", base_bdevs=["A", "B"], superblock=True)
    wait_until(lambda: arrays(daemon)[0]["num_base_bdevs_in_sync"] == 2, "the mirror")
    with attach_blk(socket := serve_blk(daemon, "r")) as disk:
        disk.write(0, DATA)
    for legs in (2, 1):
        daemon.restart()
        wait_until(lambda: served_bdev(daemon), "the mirror")
        assert arrays(daemon)[0]["num_base_bdevs_in_sync"] == legs
        assert daemon.rpc("bdev_get_jobs") == []
        with attach_blk(socket) as disk:
            assert disk.read(0, MIB) == DATA
        secret_file(daemon, b"wrong", "b")


def test_protect_keeps_a_crypto_bdev_off_plain_data(start_daemon):
    daemon = start_daemon("--protect")
    base = create_file(daemon, BDEV)
    tool("/sbin/mkfs.ext4", "-q", image_path(daemon))
    params = {"base_bdev_name": base, "name": "c", **halves()}
    with pytest.raises(RpcError, match="a file system"):
        daemon.rpc("bdev_crypto_create", **params)
    daemon.rpc("bdev_crypto_create", **params, force=True)


@pytest.mark.slow
def test_a_store_on_an_encrypted_bdev_shows_zeros_and_is_found_again(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    format_luks(daemon, create_file(daemon, BDEV, 48 * MIB))
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=open_luks(daemon, BDEV), lvs_name="lvs")
    socket = serve_blk(daemon, create_volume(daemon, "v", 4))
    with attach_blk(socket) as disk:
        disk.write(0, DATA)
        disk.discard(0, MIB)
        disk.write(MIB, DATA[:512])
    crash(daemon)
    wait_until(socket.exists, "the volume")
    wait_until(lambda: served_bdev(daemon), "the volume")
    with attach_blk(socket) as disk:
        assert read_all(disk, 2 * MIB) == bytes(MIB) + DATA[:512] + bytes(MIB - 512)


@pytest.mark.slow
@pytest.mark.soak
def test_a_hundred_disks_under_load_take_bounded_memory(daemon):
    """Each needs a buffer for what its guest has under way, and no more as the requests go on."""
    count, depth, size = 100, 4, 128 * KIB
    disks = [
        encrypt(daemon, create_bdev(daemon, "null", f"d{n}"), f"e{n}", random.randbytes(64))
        for n in range(count)
    ]
    sockets = [serve_blk(daemon, disk, f"c{disk}") for disk in disks]
    before = own_memory_bytes(daemon)
    with Crowd(daemon, sockets, "-w", "randrw", "-M", 50, "-o", size, "-q", depth) as crowd:
        crowd.wait_for_requests(200)
        grown = own_memory_bytes(daemon) - before
    print(f"{grown // count // KIB} KiB a disk")
    assert grown < count * (depth * size + 256 * KIB)


@pytest.mark.parametrize("block_bytes", [512, 4096])
def test_long_requests_on_a_ram_disk(daemon, block_bytes):
    """The cipher works on its memory. It must still count, and hold the same as any base."""
    bdev = encrypt(daemon, create_bdev(daemon, size=MIB, block_bytes=block_bytes))
    with guest_on(daemon, bdev) as disk:
        load = Load(disk, max_request_bytes=160 * KIB, depth=4)
        load.run(60)
    assert iostat(daemon)["bytes_written"] == iostat(daemon, bdev)["bytes_written"]
    daemon.rpc("bdev_crypto_delete", name=bdev)
    with guest_on(daemon, BDEV) as base:
        assert decrypted(base.read(0, MIB), block_bytes=block_bytes) == load.model


@pytest.mark.slow
def test_a_ram_disk_never_holds_the_ciphers_unfinished_work(start_daemon):
    """The same data is written again and again, so a reader of the base must see no change.

    libgcrypt uses its output for tweaks and, on some processors, for masked plaintext. Only there
    can this fail, and only where the two reactors meet.
    """
    daemon = start_daemon(*TWO_REACTORS)
    bdev = encrypt(daemon, create_bdev(daemon, size=MIB, block_bytes=4096))
    data, cores = DATA[: 64 * KIB], sorted(os.sched_getaffinity(0))[:2]
    first, second = f"[{cores[0]}]", f"[{cores[-1]}]"
    with (
        attach_blk(serve_blk(daemon, bdev, "writer", cpumask=first)) as disk,
        attach_blk(serve_blk(daemon, BDEV, "reader", cpumask=second, readonly=True)) as base,
    ):
        disk.write(0, data)
        ciphertext = base.read(0, len(data))
        assert decrypted(ciphertext, block_bytes=4096) == data
        for _ in range(40):
            pairs = [(disk.submit_write(0, data), base.submit_read(0, len(data))) for _ in range(8)]
            for written, read in pairs:
                disk.result(written)
                assert base.result(read) == ciphertext

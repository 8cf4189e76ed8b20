"""The RBD bdev against a real Ceph cluster, under a Linux guest and under the test front end."""

import hashlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from guest.checks import MIB, fio_verify
from guest.rig import system_qemu
from harness.blk import attach_blk
from harness.ceph import POOL, Ceph
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.layout import Layout
from harness.load import Load
from harness.memory import GIB, Region
from harness.rings import DESC_INDIRECT, Buffer
from harness.serving import serve_blk, serve_new
from harness.survival import requests_in_flight
from harness.take_over import put_through_take_overs
from harness.wait import TIMEOUT_S, wait_until

DATA = bytes(range(256)) * 16


@pytest.fixture(scope="module")
def ceph():
    with closing(Ceph()) as cluster:
        cluster.start()
        yield cluster


def options(ceph, **others):
    return {"mon_host": ceph.mon_host, "key": ceph.key, **others}


def create(daemon, image, **params):
    return daemon.rpc("bdev_rbd_create", pool_name=POOL, rbd_name=image, block_size=512, **params)


def register(daemon, ceph, **params):
    files = {"config_file": str(ceph.config_file), "key_file": str(ceph.keyring)}
    return daemon.rpc("bdev_rbd_register_cluster", name="Cluster", **files, **params)


def test_a_guest_verifies_its_data_and_sees_resizes(ceph, daemon, boot):
    bdev = create(daemon, ceph.create_image("guest", 16), config=options(ceph))
    device = system_qemu().vhost_user("blk", serve_blk(daemon, bdev), num_queues=2)
    guest = boot(*device, modules=["virtio_blk"])
    fio_verify(guest, "/dev/vda", None)

    in_guest = guest.output("dd if=/dev/vda bs=1M iflag=direct status=none | md5sum")
    assert in_guest.split()[0] == hashlib.md5(ceph.export("guest")).hexdigest()

    daemon.rpc("bdev_rbd_resize", name=bdev, new_size=24)
    guest.wait_until(f"[ $(blockdev --getsize64 /dev/vda) = {24 * MIB} ]")
    ceph.rbd("resize", "--no-progress", "guest", "--size", "32")
    guest.wait_until(f"[ $(blockdev --getsize64 /dev/vda) = {32 * MIB} ]")
    with pytest.raises(RpcError, match="can only grow"):
        daemon.rpc("bdev_rbd_resize", name=bdev, new_size=8)


def test_a_store_grows_with_its_image_which_gets_no_second_bdev(ceph, start_daemon):
    daemon, image = start_daemon("--protect"), ceph.create_image("pool", 16)
    bdev = create(daemon, image, config=options(ceph))
    with pytest.raises(RpcError, match=f"share its data with bdev {bdev}"):
        create(daemon, image, config=options(ceph))
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="lvs")
    ceph.rbd("resize", "--no-progress", image, "--size", "32")
    daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs", must_grow=True)


def test_a_paused_osd_holds_up_only_its_own_requests(ceph, daemon):
    image, other = ceph.create_image("paused", 8), ceph.create_image("other", 8)
    bdev = create(daemon, image, cluster_name=register(daemon, ceph))
    with (
        attach_blk(serve_blk(daemon, bdev, "ceph")) as disk,
        attach_blk(serve_new(daemon)) as neighbour,
        ThreadPoolExecutor() as threads,
    ):
        with ceph.paused_osd():
            write = disk.submit_write(0, DATA)
            opening = threads.submit(create, daemon, other, cluster_name="Cluster")
            Load(neighbour).run(1000)
            assert len(daemon.rpc("bdev_get_iostat")["bdevs"]) == 2
            assert not write.done
            assert not opening.done()
        disk.result(write)
        assert opening.result() == "Ceph1"
    assert ceph.export(image)[: len(DATA)] == DATA


def test_odd_requests_zeroing_and_discard(ceph, daemon):
    image = ceph.create_image("odd", 8)
    with attach_blk(serve_blk(daemon, create(daemon, image, config=options(ceph)))) as disk:
        load = Load(disk, offset=3 * MIB, size=2 * MIB)
        load.run(300)
        disk.write_zeroes(3 * MIB + 512, 1024)
        load.model[512:1536] = bytes(1024)
        assert ceph.export(image)[3 * MIB : 5 * MIB] == load.model
        disk.discard(0, 8 * MIB)
        assert ceph.used_bytes(image) == 0


@pytest.mark.parametrize("noticed", [True, False])
def test_lost_memory_is_not_written_to_the_image(ceph, daemon, noticed):
    image = ceph.create_image(f"lost{noticed}", 8)
    bdev = create(daemon, image, config=options(ceph))
    held = f"EE_{bdev}"
    daemon.rpc("bdev_error_create", base_name=bdev)
    with attach_blk(serve_blk(daemon, held)) as disk:
        disk.write(0, DATA)
        region = disk.front_end.plug(Region(8 * GIB, MIB))
        daemon.rpc("bdev_error_inject_error", name=held, io_type="write", error_type="pending")
        write = disk.submit_write(0, b"w" * 512, layout=Layout(data_address=region.address))
        wait_until(lambda: requests_in_flight(daemon), "the write to be held")
        os.ftruncate(region.fd, 0)
        if noticed:
            disk.queues[0].submit_buffers([Buffer(region.address, 48, DESC_INDIRECT)])
            wait_until(lambda: "error:" in daemon.log, "the loss to be noticed")
        daemon.rpc("bdev_error_resume_pending", name=held)
        with pytest.raises(DiskError):
            disk.result(write)
    assert ceph.export(image)[: len(DATA)] == DATA


def test_a_completed_write_outlives_the_daemon_whatever_the_options(ceph, daemon):
    image = ceph.create_image("cache", 8)
    write_back = options(
        ceph,
        rbd_cache="true",
        rbd_cache_policy="writeback",
        rbd_cache_writethrough_until_flush="false",
    )
    with attach_blk(serve_blk(daemon, create(daemon, image, config=write_back))) as disk:
        disk.write(0, DATA)
        daemon.kill()
    assert ceph.export(image)[: len(DATA)] == DATA

    daemon.start()
    image = ceph.create_image("overridden", 8)
    ceph.run("rbd", "config", "image", "set", f"{POOL}/{image}", "rbd_cache_policy", "writeback")
    with pytest.raises(RpcError, match="has a write-back cache"):
        create(daemon, image, config=write_back)


def test_one_daemon_hands_an_image_to_another(ceph, start_daemon):
    image = ceph.create_image("shared", 8)
    daemons = [start_daemon(), start_daemon()]
    cached = options(ceph, rbd_cache="true")
    sockets = [serve_blk(each, create(each, image, config=cached)) for each in daemons]
    before = bytes(len(DATA))
    for turn in range(4):
        with attach_blk(sockets[turn % 2]) as disk:
            assert disk.read(0, len(DATA)) == before
            before = bytes([turn + 1]) * len(DATA)
            disk.write(0, before)


def test_a_second_writer_waits_for_the_lock_and_is_told_who_has_it(ceph, start_daemon):
    image = ceph.create_image("locked", 8)
    first, second = start_daemon(), start_daemon()
    sockets = [
        serve_blk(each, create(each, image, config=options(ceph))) for each in (first, second)
    ]
    second.rpc("bdev_rbd_resize", name="Ceph0", new_size=12)
    with ExitStack() as stack, ExitStack() as source:
        disk = source.enter_context(attach_blk(sockets[0]))
        disk.write(0, DATA)
        waiting = stack.enter_context(attach_blk(sockets[1]))
        write = waiting.submit_write(0, bytes(len(DATA)))
        wait_until(lambda: write.done or "is locked by" in second.log, "the refusal")
        assert f"{POOL}/{image} is locked by process {first.pid} on host" in second.log
        ceph.rbd("snap", "create", f"{image}@meanwhile")
        assert disk.read(0, len(DATA)) == DATA
        assert not write.done
        source.close()
        waiting.result(write)
    wait_until(lambda: not ceph.lock_holders(image), "the lock to be released")


def test_a_store_holds_the_lock_and_its_successor_breaks_it(ceph, daemon, start_daemon):
    """Ceph alone would keep the dead daemon's watch, and so its lock, for the whole test."""
    image = ceph.create_image("store", 64)
    config = options(ceph, client_notify_timeout="3600")
    daemon.rpc(
        "bdev_lvol_create_lvstore", bdev_name=create(daemon, image, config=config), lvs_name="s"
    )
    daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=4, thin_provision=True)
    with attach_blk(serve_blk(daemon, "s/v")) as disk:
        disk.write(0, DATA)
    with pytest.raises(AssertionError, match="Read-only file system"):
        ceph.rbd("bench", "--io-type=write", "--io-total=4K", image)
    [holder] = ceph.lock_holders(image)
    second = start_daemon()
    create(second, image, config=config)
    assert f"in use by process {daemon.pid}" in second.log
    assert (second.rpc("bdev_lvol_get_lvstores"), ceph.lock_holders(image)) == ([], [holder])
    daemon.kill()
    daemon.start()
    create(daemon, image, config=config)
    with attach_blk(serve_blk(daemon, "s/v")) as disk:
        assert disk.read(0, len(DATA)) == DATA
        disk.write(MIB, DATA)
    assert holder["address"].encode() in ceph.run("ceph", "osd", "blocklist", "ls")


def test_after_a_blocklisting_only_the_image_that_was_taken_fails(ceph, start_daemon):
    daemon, rival = start_daemon(), start_daemon()
    register(daemon, ceph)
    sockets = {}
    for name in ("taken", "busy", "idle", "unused"):
        create(daemon, ceph.create_image(name, 8), cluster_name="Cluster", name=name)
        sockets[name] = serve_blk(daemon, name, name)
    with (
        attach_blk(sockets["taken"]) as taken,
        attach_blk(sockets["busy"]) as busy,
        attach_blk(sockets["idle"]) as idle,
    ):
        for disk in (taken, idle):
            disk.write(0, b"1" * 512)
        [holder] = ceph.lock_holders("taken")
        with Load(busy, size=MIB) as load:
            load.wait_for_progress(20)
            with daemon.frozen():
                ceph.blocklist(holder["address"])
                # It comes and goes, so the lock is free again when the daemon looks.
                with attach_blk(
                    serve_blk(rival, create(rival, "taken", config=options(ceph)))
                ) as disk:
                    disk.write(0, DATA)
                rival.stop()
            load.wait_for_progress(100)
        assert ceph.export("busy")[:MIB] == load.model
        wait_until(lambda: "bdev idle: Ceph has blocklisted us; it goes on" in daemon.log)
        assert ceph.lock_holders("idle")[0]["address"] != holder["address"]
        idle.write(0, DATA)
        with pytest.raises(DiskError):
            taken.write(0, b"2" * 512)
        assert "another writer may have had RBD image disks/taken" in daemon.log
    for name in ("unused", "taken"):
        with attach_blk(sockets[name]) as disk:
            disk.write(MIB, DATA)
    assert ceph.export("taken")[: len(DATA)] == DATA
    create(daemon, ceph.create_image("later", 8), cluster_name="Cluster")


def test_the_lock_follows_take_overs_past_a_writer_that_waits(ceph, start_daemon):
    daemon, rival = start_daemon(), start_daemon()
    register(daemon, ceph)
    for name in ("passed", "beside", "spare"):
        create(daemon, ceph.create_image(name, 64), cluster_name="Cluster", name=name)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="beside", lvs_name="s")
    daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=4, thin_provision=True)
    with ExitStack() as stack:
        disk = stack.enter_context(attach_blk(serve_blk(daemon, "passed", "a")))
        volume = stack.enter_context(attach_blk(serve_blk(daemon, "s/v", "b")))
        disk.write(0, DATA)
        [first] = ceph.lock_holders("passed")
        socket_path = serve_blk(rival, create(rival, "passed", config=options(ceph)))
        write = stack.enter_context(attach_blk(socket_path)).submit_write(2 * MIB, DATA)
        with Load(disk, size=MIB) as load, Load(volume, size=MIB) as other:
            put_through_take_overs(daemon, load, other)
            rival.take_over()
        assert not write.done
        rival.stop()
        [last] = ceph.lock_holders("passed")
    assert ceph.export("passed")[: 3 * MIB] == load.model + bytes(2 * MIB)
    fenced_off = ceph.run("ceph", "osd", "blocklist", "ls").decode()
    assert first["address"] in fenced_off
    assert last["address"] not in fenced_off
    assert ceph.lock_holders("spare") == []
    assert "error" not in daemon.log


def test_a_successor_does_not_write_where_its_predecessor_had_lost_the_lock(ceph, daemon):
    image = ceph.create_image("lost", 8)
    with attach_blk(serve_blk(daemon, create(daemon, image, config=options(ceph)))) as disk:
        disk.write(0, DATA)
        [holder] = ceph.lock_holders(image)
        ceph.rbd("lock", "rm", image, holder["id"], holder["locker"])
        for _ in range(2):
            daemon.take_over()
            with pytest.raises(DiskError):
                disk.write(0, bytes(len(DATA)))
    assert ceph.export(image)[: len(DATA)] == DATA


def test_unreachable_clusters_do_not_hold_up_a_stop(daemon):
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(5) as threads:
        mute.settimeout(TIMEOUT_S)
        config = {
            "mon_host": f"v2:127.0.0.1:{mute.getsockname()[1]}",
            "auth_client_required": "none",
            "client_mount_timeout": "3600",
        }
        for number in range(5):
            threads.submit(create, daemon, "none", config=config, name=f"Far{number}")
        with ExitStack() as connections:
            for _ in range(5):
                connections.enter_context(mute.accept()[0])
            daemon.stop()
    assert daemon.log.count("not waiting any longer for bdev_rbd_create Far") == 5


def test_clusters_are_shared_saved_and_kept_off_the_reactors(ceph, start_daemon):
    reactor_core, *spare_cores = sorted(os.sched_getaffinity(0))
    daemon = start_daemon("-m", f"[{reactor_core}]")
    register(daemon, ceph, config_param={"key": ceph.key})
    create(daemon, ceph.create_image("saved", 8), cluster_name="Cluster", name="A")
    create(daemon, "saved", config=options(ceph), name="B", read_only=True)
    with pytest.raises(RpcError, match="delete its bdevs first"):
        daemon.rpc("bdev_rbd_unregister_cluster", name="Cluster")

    tasks = Path(f"/proc/{daemon.pid}/task").glob("*/comm")
    workers = [int(t.parent.name) for t in tasks if t.read_text().startswith(("msgr", "rbd"))]
    assert workers
    assert all(os.sched_getaffinity(tid) == set(spare_cores or [reactor_core]) for tid in workers)

    def shown():
        return daemon.rpc("bdev_get_bdevs"), daemon.rpc("bdev_rbd_get_clusters_info")

    before = shown()
    assert ceph.key not in json.dumps(before)
    saved = [{"subsystem": "bdev", "config": daemon.rpc("framework_get_config", name="bdev")}]
    (daemon.dir / "saved.json").write_text(json.dumps({"subsystems": saved}))
    daemon.restart("-c", daemon.dir / "saved.json")
    assert shown() == before

    daemon.rpc("bdev_rbd_delete", name="A")
    daemon.rpc("bdev_rbd_unregister_cluster", name="Cluster")
    assert daemon.rpc("bdev_rbd_get_clusters_info") == []


def test_mistakes_are_named_and_keys_are_not(ceph, start_daemon):
    daemon = start_daemon("-L", "all")
    broken_key = ceph.key[:-6] + "!"
    mistakes = [
        ("cannot open RBD image disks/none: No such file", options(ceph)),
        ("cannot connect to Ceph as client.admin", options(ceph, key=broken_key)),
        ("Ceph has no option 'kye'", options(ceph, kye=ceph.key)),
        ("option 'key' must be a string", options(ceph, key=[ceph.key])),
    ]
    for message, config in mistakes:
        with pytest.raises(RpcError, match=message) as refusal:
            create(daemon, "none", config=config)
        assert ceph.key[:20] not in refusal.value.message
    assert ceph.key[:20] not in daemon.log
    assert daemon.rpc("bdev_get_bdevs") == []

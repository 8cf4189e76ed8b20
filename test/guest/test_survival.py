"""A Linux guest that verifies its disks sees no error while its daemon or its host is replaced."""

import hashlib
import itertools
import random

import pytest

from guest.checks import GUEST_PATIENCE_S, MIB, empty_image, fio_jobs, verifying, wait_for_io
from guest.rig import newer_qemu, system_qemu
from harness.serving import iostat
from harness.survival import STATE_FILE, delay, serve
from harness.wait import wait_until

MODULES = {"blk": ["virtio_blk"], "scsi": ["virtio_scsi", "sd_mod"]}
LATENCY_US = 20_000
CACHED_MIB = 32


def create_file(daemon, name, image):
    return daemon.rpc("bdev_uring_create", name=name, filename=str(image))


def create_volumes(daemon, image, names):
    base = create_file(daemon, "store", image)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs", cluster_sz=64 * 1024)
    options = {"lvs_name": "lvs", "size_in_mib": 4, "thin_provision": True}
    for name in names:
        daemon.rpc("bdev_lvol_create", lvol_name=name, **options)
    return [f"lvs/{name}" for name in names]


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_restarts(start_daemon, boot, tmp_path, protocol):
    """Each kind of ring, on a file and on a thin volume. QEMU 7.2 cannot reconnect SCSI."""
    daemon = start_daemon(*STATE_FILE)
    qemu = system_qemu() if protocol == "blk" else newer_qemu()
    files = [create_file(daemon, name, empty_image(tmp_path / name, 4)) for name in ("f0", "f1")]
    volumes = create_volumes(daemon, empty_image(tmp_path / "store", 64), ("v0", "v1"))
    bdevs, arguments = [], []
    for number, base in enumerate(files + volumes):
        bdevs.append(delay(daemon, base, LATENCY_US // 2, LATENCY_US))
        socket = serve(daemon, protocol, bdevs[-1], f"c{number}")
        arguments += qemu.vhost_user(protocol, socket, reconnect=True, packed=number % 2 == 1)
    guest = boot(*arguments, modules=MODULES[protocol], qemu=qemu)
    prefix = "/dev/vd" if protocol == "blk" else "/dev/sd"

    names = (f"s{number}" for number in itertools.count())

    with verifying(guest, [prefix + letter for letter in "abcd"]):
        for end in (daemon.kill, daemon.stop) * 3 + (daemon.kill,) * 2:
            # QEMU 7.2 does not recover from a back end that dies while it reconnects.
            wait_for_io(daemon, bdevs)
            # After a snapshot, writes allocate again.
            for volume in volumes:
                daemon.rpc("bdev_lvol_snapshot", lvol_name=volume, snapshot_name=next(names))
            wait_for_io(daemon, bdevs[-1:])
            end()
            daemon.start()
        wait_for_io(daemon, bdevs)
    controllers = daemon.rpc("vhost_get_controllers")
    assert [each["queues"][-1]["packed"] for each in controllers] == [False, True] * 2
    assert " error: " not in daemon.log


def plug_and_unplug_a_dimm(guest, use):
    blocks = "/sys/devices/system/memory/memory*"
    backend = {"qom-type": "memory-backend-memfd", "size": 128 * MIB, "share": True}
    guest.qmp("object-add", id="more", **backend)
    guest.qmp("device_add", driver="pc-dimm", id="dimm", memdev="more")
    guest.wait_until(f"grep -qx Movable {blocks}/valid_zones")
    use()
    block = guest.output(f"dirname $(grep -lx Movable {blocks}/valid_zones)")
    guest.wait_until(f"echo 0 > {block}/online")
    guest.qmp("device_del", id="dimm")
    guest.vm.wait_event("DEVICE_DELETED", device="dimm")


def test_migration_then_a_dimm_then_a_reboot(start_daemon, boot, tmp_path):
    disks = {"split": "blk", "packed": "blk", "cached": "blk", "scsi": "scsi"}
    content = random.Random(0).randbytes(CACHED_MIB * MIB)
    for name in disks:
        (tmp_path / name).write_bytes(content if name == "cached" else bytes(MIB))
    source, target = start_daemon(), start_daemon()
    busy = ["slow_split", "slow_packed", "slow_scsi"]

    def arguments(daemon):
        words = ["-m", "slots=1,maxmem=2G"]
        for name, protocol in disks.items():
            base = create_file(daemon, name, tmp_path / name)
            bdev = base if name == "cached" else delay(daemon, base, LATENCY_US // 2, LATENCY_US)
            socket = serve(daemon, protocol, bdev, name)
            words += system_qemu().vhost_user(protocol, socket, packed=name == "packed")
        return words

    def assert_reads_right(command, size):
        assert guest.output(f"{command} | md5sum")[:32] == hashlib.md5(content[:size]).hexdigest()

    guest = boot(
        *arguments(source),
        modules=MODULES["blk"] + MODULES["scsi"],
        share_root=False,
        programs=["fio"],
        memory_mib=384,
        kernel_arguments="memhp_default_state=online_movable",
    )
    with verifying(guest, ["/dev/vda", "/dev/vdb", "/dev/sda"]):
        # No CPU writes to the page cache, so only the dirty log says that those pages changed.
        guest.run("echo 0 > /sys/block/vdc/queue/read_ahead_kb")
        guest.start("exec sleep 3600 < /dev/vdc")
        filler = guest.start(
            "exec fio --name=fill --filename=/dev/vdc --rw=read --bs=16k --rate=256k --readonly"
            " --invalidate=0 --fadvise_hint=0 --output-format=json"
        )
        wait_for_io(source, busy)
        wait_until(
            lambda: iostat(source, "cached")["bytes_read"] > MIB // 4, "fio", GUEST_PATIENCE_S
        )
        reads_after_first_pass = []

        def finish_once_copied_pages_were_read_into():
            if guest.qmp("query-migrate").get("ram", {}).get("dirty-sync-count", 0) > 1:
                reads_after_first_pass.append(iostat(source, "cached")["num_read_ops"])
                if reads_after_first_pass[-1] > reads_after_first_pass[0] + 32 or not filling():
                    guest.qmp("migrate-set-parameters", **{"downtime-limit": 60_000})

        def filling():
            return iostat(source, "cached")["bytes_read"] < len(content) - MIB

        guest.qmp("migrate-set-parameters", **{"downtime-limit": 0})
        guest.migrate(*arguments(target), meanwhile=finish_once_copied_pages_were_read_into)
        source.stop()
        wait_for_io(target, busy)
        size = fio_jobs(filler)[0]["read"]["io_bytes"]
        assert_reads_right(f"head -c {size} /dev/vdc", size)
        assert iostat(target, "cached")["bytes_read"] < size

        # A new process gets its pages from the new memory.
        read_direct = "dd if=/dev/vdc bs=1M count=2 iflag=direct 2> /dev/null"
        plug_and_unplug_a_dimm(guest, lambda: assert_reads_right(read_direct, 2 * MIB))
        wait_for_io(target, busy)

    guest.reboot()
    assert_reads_right(read_direct, 2 * MIB)
    assert " error: " not in source.log + target.log

"""Two guests with ext4 share a store that one of them fills."""

import os

from guest.checks import EXT4_MODULES, MIB
from guest.rig import system_qemu
from guest.rig.cache import output_of
from harness.lvol import contents, create_volume, open_base, snapshot, store_info
from harness.scsi import serve_scsi
from harness.serving import BDEV, image_path, iostat, serve_blk
from harness.wait import wait_until

WRITE = "seq {} > /mnt/numbers; sync /mnt/numbers"


def test_neither_sees_an_error_when_the_store_is_grown(start_daemon, boot):
    daemon = start_daemon("--protect")
    open_base(daemon, size=20 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", cluster_sz=65536)
    assert store_info(daemon)["space_wait_timeout_sec"] == 60
    # A machine that is busy with other tests may need longer for what follows.
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=3600)
    for name in ("hog", "neighbour"):
        create_volume(daemon, name, 64)
    qemu = system_qemu()
    blk = qemu.vhost_user("blk", serve_blk(daemon, "lvs/hog", "hog"), num_queues=2)
    scsi = qemu.vhost_user("scsi", serve_scsi(daemon, "lvs/neighbour", controller="neighbour"))
    hog = boot(*blk, modules=["virtio_blk", *EXT4_MODULES])
    neighbour = boot(*scsi, modules=["virtio_scsi", "sd_mod", *EXT4_MODULES])
    for guest, device in ((hog, "/dev/vda"), (neighbour, "/dev/sda")):
        guest.wait_until(f"[ -b {device} ]")
        guest.run(f"""
            mkfs.ext4 -q -F {device} > /dev/null
            mount -t ext4 -o errors=remount-ro {device} /mnt
            echo early > /mnt/early; sync
        """)

    jobs = []
    for guest, name, count in ((hog, "hog", 3_000_000), (neighbour, "neighbour", 200_000)):
        jobs.append(guest.start(WRITE.format(count)))
        wait_until(
            lambda name=name: iostat(daemon, f"lvs/{name}")["num_waiting_for_space"],
            f"writes of {name} that wait",
            timeout_s=600,
        )
    assert store_info(daemon)["space_state"] == "waiting"
    assert neighbour.output("dd if=/mnt/early iflag=direct status=none") == "early"
    hog.qmp("stop")
    hog.qmp("cont")
    assert all(job.running for job in jobs)

    os.truncate(image_path(daemon), 128 * MIB)
    daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs", must_grow=True)
    for job in jobs:
        job.wait()
    for guest, name, count in ((hog, "hog", 3_000_000), (neighbour, "neighbour", 200_000)):
        guest.run("touch /mnt/still-writable; umount /mnt")
        assert not guest.output("dmesg | grep -iE 'I/O error|EXT4-fs (error|warning)' || true")
        snapshot(daemon, name, f"{name}-copy")
        image = daemon.dir / f"{name}.ext4"
        image.write_bytes(contents(daemon, f"{name}-copy"))
        output_of("e2fsck", "-f", "-n", image)
        assert output_of("debugfs", "-R", "cat /numbers", image) == output_of("seq", str(count))

"""A guest's ext4 on a thin volume, snapshotted while it is being written."""

from guest.checks import EXT4_MODULES, MIB
from guest.rig import system_qemu
from guest.rig.cache import output_of
from harness.lvol import clone, contents, create_volume, open_base, snapshot
from harness.serving import BDEV, serve_blk


def test_clones_of_a_live_ext4_are_clean(daemon, boot):
    open_base(daemon, size=128 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    create_volume(daemon, "v", 16)
    device = system_qemu().vhost_user("blk", serve_blk(daemon, "lvs/v"), num_queues=2)
    guest = boot(*device, modules=["virtio_blk", *EXT4_MODULES])
    guest.run("""
        mkfs.ext4 -q -F /dev/vda > /dev/null
        mount -t ext4 -o discard /dev/vda /mnt
        seq 100000 > /mnt/numbers
        sync
    """)
    writer = guest.start("""
        while :; do seq 20000 > /mnt/busy; sync; rm /mnt/busy; touch /mnt/ran; done
    """)
    guest.wait_until("[ -e /mnt/ran ]")
    snapshot(daemon, "v", "live")
    guest.run("fsfreeze -f /mnt")
    snapshot(daemon, "v", "frozen")
    guest.run("fsfreeze -u /mnt; echo later > /mnt/numbers; sync")
    assert writer.running
    writer.signal()

    for name in ("live", "frozen"):
        clone(daemon, name, f"{name}-clone")
        daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
        image = daemon.dir / f"{name}.ext4"
        image.write_bytes(contents(daemon, f"{name}-clone"))
        if name == "live":
            output_of("e2fsck", "-y", "-E", "journal_only", image)
        output_of("e2fsck", "-f", "-n", image)
        numbers = output_of("debugfs", "-R", "cat /numbers", image)
        assert numbers.split() == [str(number) for number in range(1, 100001)]

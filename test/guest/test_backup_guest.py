"""From a qcow2 image to a restored backup, with the command and the daemon killed at each step."""

from guest.rig import boot_firmware, system_qemu, write_boot_disk
from harness.backups import backing_of, qemu_img, rpc, snapshot_of, tries
from harness.lvol import clone, contents, open_base, snapshot, volumes
from harness.memory import MIB
from harness.serving import BDEV, serve_blk
from harness.survival import controller_info
from harness.wait import wait_until

VICTIMS = ("command", "daemon")

# Random writes and discards, in all but the first MiB. The pause spares the host's CPU.
WRITER = """
    set -e
    while :; do
        dd if=/dev/urandom of=/dev/vda bs=4k count=5 seek=$((256 + RANDOM % 700)) oflag=direct
        blkdiscard -f -o $(((256 + RANDOM % 700) * 4096)) -l 65536 /dev/vda
        echo >> /tmp/rounds
        sleep 0.2
    done 2> /dev/null
"""


def wait_for_handshake(daemon, guest):
    """QEMU 7.2 never connects again if the daemon is killed during one."""
    wait_until(lambda: controller_info(daemon)["state"] == "running", "QEMU to connect")
    guest.qmp("query-status")  # which it answers only between handshakes


def make_volume(daemon, victim, command, source, name, expected):
    killed_at = []
    for step in tries(daemon, victim, command, source, f"lvs/{name}"):
        killed_at.append(step)
        if name in volumes(daemon):
            assert contents(daemon, name) == expected
            if step:
                daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
    assert {"bdev_lvol_create", "qemu-img convert", "bdev_lvol_rename"} <= set(killed_at)
    assert name in volumes(daemon)
    assert not [other for other in volumes(daemon) if "unfinished" in other]
    assert daemon.rpc("nbd_get_exports") == []


def test_import_boot_back_up_and_restore_through_kills(start_daemon, boot, tmp_path):
    daemon = start_daemon("--state-file", tmp_path / "state.json")
    open_base(daemon, size=256 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    raw, image = tmp_path / "boot.raw", tmp_path / "boot.qcow2"
    write_boot_disk(raw, "imported and booted")
    original = raw.read_bytes()[: 4 * MIB]
    raw.write_bytes(original)
    qemu_img("convert", "-c", "-f", "raw", "-O", "qcow2", raw, image)
    for victim in VICTIMS:
        make_volume(daemon, victim, "volume_import", image, f"golden-{victim}", original)

    snapshot(daemon, "golden-daemon", "template")
    clone(daemon, "template", "vm")
    socket = serve_blk(daemon, "lvs/vm")
    boot_firmware(*system_qemu().vhost_user("blk", socket), expect="imported and booted")
    guest = boot(*system_qemu().vhost_user("blk", socket, reconnect=True), modules=["virtio_blk"])
    writer = guest.start(WRITER)

    # A try that is killed late has made its backup all the same, and each must be right.
    folder, held = tmp_path / "backups", {}
    for victims, options in ((VICTIMS, ["--full"]), (VICTIMS, []), (["command"], [])):
        guest.run("rm -f /tmp/rounds")
        guest.wait_until("[ $(wc -l < /tmp/rounds) -ge 2 ]")
        for victim in victims:
            killed_at = []
            for step in tries(daemon, victim, "volume_backup", folder, "lvs/vm", *options):
                killed_at.append(step)
                wait_for_handshake(daemon, guest)
                for file in set(folder.glob("lvs/vm/[!.]*.qcow2")) - held.keys():
                    assert (backing_of(file) is None) == bool(options)
                    name = daemon.rpc("bdev_get_bdevs", name=snapshot_of(file))[0]["aliases"][0]
                    held[file] = contents(daemon, name.removeprefix("lvs/"))
            assert {"bdev_lvol_snapshot_group", "os.rename .-TZ.qcow.partial"} <= set(killed_at)
            assert len([name for name in volumes(daemon) if ".backup-" in name]) == 1
            assert daemon.rpc("nbd_get_exports") == []
            assert not list(folder.rglob("*.partial"))
    assert writer.running, writer.output
    writer.signal()
    assert len(set(held.values())) >= 3

    for file, expected in held.items():
        rpc(daemon, "volume_restore", file, "lvs/restored")
        assert contents(daemon, "restored") == expected
        daemon.rpc("bdev_lvol_delete", name="lvs/restored")
    for victim in VICTIMS:
        make_volume(daemon, victim, "volume_restore", max(held), f"new-{victim}", held[max(held)])
    restored = system_qemu().vhost_user("blk", serve_blk(daemon, "lvs/new-daemon", "again"))
    boot_firmware(*restored, expect="imported and booted")

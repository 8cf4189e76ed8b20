"""The NVMe/TCP initiator on Linux's target, and as the way by which a guest leaves its host."""

import socket

from guest.checks import verifying, wait_for_io
from guest.inside import Inside
from guest.rig import system_qemu
from guest.rig.cache import output_of
from harness.fabric import bdev_names
from harness.memory import MIB
from harness.move import create_file, create_pool, create_thin
from harness.page import Page
from harness.serving import serve_blk
from harness.survival import STATE_FILE


def test_linuxs_target_serves_two_paths_and_its_discovery_log(boot):
    """The guest has no network but its loopback."""
    guest = boot(modules=["crc32c_generic", "nvmet_tcp"])
    guest.run("""
        ip link set lo up
        mount -t configfs none /sys/kernel/config
        modprobe brd rd_nr=2 rd_size=4096
    """)
    Inside(guest, "guest.inside.nvmet").run("attach_and_discover")
    assert "fatal error" not in guest.output("dmesg")


def test_a_guest_moves_to_another_daemon_with_its_volume(start_daemon, boot, tmp_path):
    old, new = (start_daemon("--protect", *STATE_FILE) for _ in range(2))
    for daemon in old, new:
        create_pool(daemon, create_file(daemon, "base", 96 * MIB), "pool", cluster_sz=MIB)
    serve_blk(old, create_thin(old, "pool/vm1", 64), "vm1", serial="vm1")

    def disk_of(daemon):
        return system_qemu().vhost_user("blk", daemon.socket_path("vm1"))

    (key := tmp_path / "key").touch(0o600)
    key.write_text(output_of("nvme", "gen-tls-key"))
    # While it is bound and does not listen, nobody but a server that names it can take it.
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        places = {"192.0.2.2": "127.0.0.1", "4420": str(port.getsockname()[1])}
        places["/etc/penstock/move.key"] = key
        on_old, on_new = (Page("migrate.md", daemon, places) for daemon in (old, new))
        on_new.blocks = on_old.blocks
        on_old.run("On both hosts")
        on_new.run("On both hosts")
        on_new.run("On the new host")

    guest = boot(*disk_of(old), modules=["virtio_blk"], share_root=False, programs=["fio"])
    far_part = "dd if=/dev/vda bs=1M skip=40 count=1 iflag=direct 2> /dev/null | md5sum"
    guest.wait_until("[ -b /dev/vda ]")
    guest.run("dd if=/dev/urandom of=/dev/vda bs=1M seek=40 count=1 conv=fsync")
    seen = guest.output(f"{far_part}; cat /sys/block/vda/serial /sys/block/vda/size")
    with verifying(guest, ["/dev/vda"]):
        wait_for_io(old, ["pool/vm1"])
        on_old.run("On the old host")
        wait_for_io(old, ["Newn1"])
        guest.migrate(*disk_of(new))
        on_old.run("Afterwards, on the old host")
        assert bdev_names(old) == ["base"]
        old.stop()
        on_new.run("Afterwards, on the new host")
        wait_for_io(new, ["pool/vm1"])
        assert guest.output(f"{far_part}; cat /sys/block/vda/serial /sys/block/vda/size") == seen
    on_old.check_all_run()
    (volume,) = new.rpc("bdev_get_bdevs", name="pool/vm1")
    assert volume["driver_specific"]["lvol"]["num_allocated_clusters"] == 2
    assert " error: " not in old.log + new.log

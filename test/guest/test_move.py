"""A Linux guest verifies three disks, one on each protocol, while they move."""

from guest.checks import verifying, wait_for_io
from guest.rig import newer_qemu
from harness.memory import KIB, MIB
from harness.move import begin, create_file, create_pool, create_thin, outcome
from harness.nvme_host import serve_nvme
from harness.survival import STATE_FILE, serve

DEVICES = ["/dev/vda", "/dev/sda", "/dev/nvme0n1"]
SEEN_BY_GUEST = """
    echo 1 > /sys/block/sda/device/rescan
    echo 1 > /sys/class/nvme/nvme0/rescan_controller
    cd /sys/block
    cat vda/serial sda/device/wwid nvme0n1/{wwid,uuid}
    cat {vda,sda,nvme0n1}/{size,queue/{logical_block_size,discard_granularity}}
"""


def test_disks_move_from_a_file_to_a_volume_to_another_store_and_back(start_daemon, boot):
    daemon, qemu = start_daemon(*STATE_FILE), newer_qemu()
    files = [create_file(daemon, name, 2 * MIB, fill=b"f") for name in ("blk", "scsi", "nvme")]
    places = [files]
    for pool, cluster, size_mib in ("one", 64 * KIB, 2), ("two", MIB, 5):
        create_pool(daemon, create_file(daemon, pool, 32 * MIB), pool, cluster_sz=cluster)
        places.append([create_thin(daemon, f"{pool}/{name}", size_mib) for name in files])
    guest = boot(
        *qemu.vhost_user("blk", serve(daemon, "blk", "blk", "c0")),
        *qemu.vhost_user("scsi", serve(daemon, "scsi", "scsi", "c1")),
        *qemu.vfio_user(serve_nvme(daemon, "nvme")),
        modules=["virtio_blk", "virtio_scsi", "sd_mod", "nvme"],
        qemu=qemu,
    )
    with verifying(guest, DEVICES):
        seen = guest.output(SEEN_BY_GUEST)
        for sources, destinations in zip(places, [*places[1:], files], strict=True):
            wait_for_io(daemon, sources)
            pairs = zip(sources, destinations, strict=True)
            jobs = [begin(daemon, *pair, mbytes_per_sec=1) for pair in pairs]
            assert [outcome(daemon, job)["state"] for job in jobs] == ["done"] * 3
            wait_for_io(daemon, destinations)
            assert guest.output(SEEN_BY_GUEST) == seen
    assert " error: " not in daemon.log

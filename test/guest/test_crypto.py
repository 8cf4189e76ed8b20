"""The kernel's dm-crypt and Penstock each read what the other wrote."""

import hashlib
import random

from guest.rig import system_qemu
from harness.crypto import QUICK_WORDS, format_luks, guest_on, open_luks
from harness.lvol import create_volume
from harness.memory import KIB, MIB
from harness.move import create_file, create_pool
from harness.serving import serve_blk

OURS, THEIRS = (random.Random(seed).randbytes(256 * KIB) for seed in (1, 2))
ZEROS = bytes(64 * KIB)

# How we are told to format a volume, and how cryptsetup is.
FORMATS = [
    ({"version": 1}, "--type=luks1 --key-size=256"),
    ({"version": 2, "key_size": 256}, "--type=luks2 --sector-size=512"),
    ({"version": 2, "block_size": 4096}, "--type=luks2 --sector-size=4096"),
]
CRYPTSETUP = "DM_DISABLE_UDEV=1 cryptsetup --batch-mode --disable-locks --disable-keyring"


def test_each_opens_the_others_volumes(daemon, boot, tmp_path):
    """The guest is given the thin volumes themselves, and so sees the ciphertext."""
    create_pool(daemon, create_file(daemon, "pool", 80 * MIB), "lvs", cluster_sz=64 * KIB)
    (tmp_path / "theirs").write_bytes(THEIRS)
    key, devices = daemon.dir / "secret", []
    for number, (params, _) in enumerate(FORMATS):
        base = create_volume(daemon, f"v{number}", 17)
        format_luks(daemon, base, **params)
        with guest_on(daemon, open_luks(daemon, base)) as disk:
            disk.write(0, OURS)
            disk.write_zeroes(len(OURS), len(ZEROS))
        daemon.rpc("bdev_luks_close", name="Luks0")
        devices += system_qemu().vhost_user("blk", serve_blk(daemon, base, f"c{number}"))
    guest = boot(*devices, modules=["virtio_blk", "dm_crypt", "xts"])

    for letter, (_, words) in zip("abc", FORMATS, strict=True):
        unlock = f"{CRYPTSETUP} open -d {key} /dev/vd{letter} plain"
        read = guest.output(f"{unlock}; head -c {len(OURS + ZEROS)} /dev/mapper/plain | sha256sum")
        assert read.split()[0] == hashlib.sha256(OURS + ZEROS).hexdigest()
        guest.run(f"""
            {CRYPTSETUP} close plain
            {CRYPTSETUP} luksFormat {" ".join(QUICK_WORDS)} {words} \\
                {"--luks2-keyslots-size=1M" * ("luks2" in words)} /dev/vd{letter} {key}
            {unlock}
            dd if={tmp_path}/theirs of=/dev/mapper/plain bs=64k seek=3 conv=fsync
            {CRYPTSETUP} close plain
        """)
    for number in range(len(FORMATS)):
        daemon.rpc("bdev_lvol_snapshot", lvol_name=f"lvs/v{number}", snapshot_name=f"s{number}")
        with guest_on(daemon, open_luks(daemon, f"lvs/s{number}", f"Luks{number}")) as disk:
            assert disk.read(192 * KIB, len(THEIRS)) == THEIRS

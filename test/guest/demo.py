"""The guest of scripts/run.sh --guest. It overwrites the disk. Arguments: SOCKET IMAGE."""

import sys
from pathlib import Path

from guest.checks import EXT4_MODULES, ext4_round_trip, fio_verify
from guest.rig import Guest, system_qemu


def main(socket: Path, image: Path) -> None:
    print("Booting a guest under software emulation. The first run downloads its kernel.")
    device = system_qemu().vhost_user("blk", socket, num_queues=2)
    with Guest(*device, modules=["virtio_blk", *EXT4_MODULES]) as guest:
        print("guest:", guest.output("uname -sr; dmesg -t | grep vda").replace("\n", "\nguest: "))
        fio_verify(guest, "/dev/vda", image)
        print("fio wrote to /dev/vda on two queues, and verified it there and in the host's file.")
        ext4_round_trip(guest, "/dev/vda", image)
        print("A file on ext4 came back unchanged, in the guest and from the host's file.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

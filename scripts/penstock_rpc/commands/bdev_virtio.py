"""Bdevs on virtio-blk and virtio-scsi devices."""

from penstock_rpc.table import Command, arg, as_json, as_words, flag, force, opt, toggle

NAME = arg("name", "the controller's name")

COMMANDS = [
    Command(
        "bdev_virtio_attach_controller",
        "Make bdevs of a vhost-user or PCI virtio device.",
        NAME,
        opt("-t --trtype", "the transport: user or pci", required=True),
        opt("-a --traddr", "a socket's path, or a PCI address", required=True),
        opt("-d --dev-type", "the kind of device", required=True, choices=["blk", "scsi"]),
        opt("--vq-count", "the most request queues to use (default: one a reactor)", int),
        opt("--vq-size", "entries in each queue (default: 512)", int),
        flag("--packed-ring", "use packed rings, if the device has them"),
        opt("--reconnect-timeout-sec", "how long requests wait for it (default: 30)", int),
        show=as_words,
    ),
    Command(
        "bdev_virtio_detach_controller",
        "Remove a virtio controller and its bdevs.",
        NAME,
        force("even while its disks are served"),
    ),
    Command("bdev_virtio_scsi_get_devices", "List the virtio-scsi controllers.", show=as_json),
    Command(
        "bdev_virtio_blk_set_hotplug",
        "Accepted with --no-hotplug: new PCI devices are attached by name.",
        toggle("--hotplug", "attach new devices unasked", param="enable", required=True),
        opt("-r --period-us", "ignored", int),
    ),
]

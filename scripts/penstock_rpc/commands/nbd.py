"""NBD exports on UNIX sockets, and bdevs as the kernel's /dev/nbdN."""

from penstock_rpc.table import Command, arg, as_json, as_text, flag, force, opt

EXPORT = arg("name", "the export's name, which clients ask for")
BDEV = arg("bdev_name", "the bdev")

COMMANDS = [
    Command(
        "nbd_create_export",
        "Serve a bdev over NBD, on a UNIX socket.",
        EXPORT,
        BDEV,
        arg("socket", "the socket's path; a relative one lies in the daemon's socket folder"),
        flag("-w --writable", "take writes, and be the bdev's only writer"),
        opt("-c --changed-since", "a snapshot; offer what differs from it as a dirty bitmap"),
        force("even as a second writer, by way of another bdev"),
    ),
    Command("nbd_delete_export", "Delete an NBD export, and disconnect its clients.", EXPORT),
    Command(
        "nbd_get_exports",
        "List the NBD exports.",
        opt("-n --name", "only this export"),
        show=as_json,
    ),
    Command(
        "nbd_start_disk",
        "Attach a bdev to one of the kernel's NBD devices.",
        BDEV,
        arg("nbd_device", "such as /dev/nbd0 (default: the first that is free)", optional=True),
        force("even as a second writer"),
        show=as_text,
    ),
    Command(
        "nbd_stop_disk",
        "Detach a bdev from one of the kernel's NBD devices.",
        arg("nbd_device", "the device's path"),
        force("even while it is mounted"),
    ),
    Command(
        "nbd_get_disks",
        "List the kernel's NBD devices that have a bdev.",
        opt("-n --nbd-device", "only this device"),
        show=as_json,
    ),
]

"""NBD exports on UNIX sockets, and bdevs as the kernel's /dev/nbdN."""

from penstock_rpc.table import Command, arg, as_json, flag, force, opt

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
]

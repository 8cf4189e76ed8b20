"""vhost-user-blk controllers, and the commands that serve every kind of vhost controller."""

from penstock_rpc.table import Command, arg, as_json, flag, force, opt

CTRLR = arg("ctrlr", "the controller's name, which is also its socket's")
CPUMASK = opt("--cpumask", "the cores that may serve it, as 0x3 or [0,2-3]")
PIN_MEMORY = flag("--pin-memory", "let NVMe drives reach its guest's memory; not with a balloon")
SERIAL = opt("--serial", "the serial number, up to 20 characters (default: the bdev's name)")

COMMANDS = [
    Command(
        "vhost_create_blk_controller",
        "Serve a bdev over vhost-user-blk.",
        CTRLR,
        arg("dev_name", "the bdev"),
        CPUMASK,
        SERIAL,
        PIN_MEMORY,
        opt("--transport", "only vhost_user_blk is supported"),
        flag("-r --readonly", "refuse the guest's writes"),
        flag("-p --packed-ring", "ignored: packed rings are always offered"),
        force("even as a second writer"),
    ),
    Command(
        "vhost_get_controllers",
        "List the vhost controllers.",
        opt("-n --name", "only this controller"),
        show=as_json,
    ),
    Command(
        "vhost_controller_set_coalescing",
        "Trade a controller's latency for fewer interrupts.",
        CTRLR,
        arg("delay_base_us", "the base delay in microseconds; 0 turns coalescing off", int),
        arg("iops_threshold", "the request rate above which interrupts are delayed", int),
    ),
    Command("vhost_delete_controller", "Delete a vhost controller.", CTRLR),
]

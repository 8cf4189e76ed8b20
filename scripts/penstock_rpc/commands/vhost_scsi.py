"""vhost-user-scsi controllers and their targets."""

from penstock_rpc.commands.vhost import CPUMASK, CTRLR, PIN_MEMORY, SERIAL
from penstock_rpc.table import Command, arg, as_json, flag, force

COMMANDS = [
    Command(
        "vhost_create_scsi_controller",
        "Create a vhost-user-scsi controller.",
        CTRLR,
        CPUMASK,
        PIN_MEMORY,
        flag("--delay", "open no socket until vhost_start_scsi_controller"),
    ),
    Command("vhost_start_scsi_controller", "Open a delayed controller's socket.", CTRLR),
    Command(
        "vhost_scsi_controller_add_target",
        "Attach a bdev to a controller as a target.",
        CTRLR,
        arg("scsi_target_num", "from 0 to 255, or -1 for the first that is free", int),
        arg("bdev_name", "the bdev"),
        SERIAL,
        force("even as a second writer"),
        show=as_json,
    ),
    Command(
        "vhost_scsi_controller_remove_target",
        "Detach a target from a controller.",
        CTRLR,
        arg("scsi_target_num", "the target's number", int),
        force("even from a running guest"),
    ),
]

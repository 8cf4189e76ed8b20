"""Views of the daemon that scripts for SPDK ask for."""

from penstock_rpc.commands.nvmf import NQN, TARGET
from penstock_rpc.table import Argument, Command, as_json, opt


def view(name: str, text: str, *arguments: Argument) -> Command:
    return Command(name, text, *arguments, show=as_json)


ONLY = "only this one"
NONE = "of which there are none."

COMMANDS = [
    view("framework_get_scheduler", "Show the scheduler of threads, which is always static."),
    view("framework_get_governor", "Show the governor of frequencies, of which there is none."),
    view("thread_get_pollers", "List the queues on each reactor."),
    view("thread_get_io_channels", "List the open bdevs on each reactor."),
    view("notify_get_types", "List the types of event."),
    view(
        "notify_get_notifications",
        "List the bdevs that have come, gone or changed size.",
        opt("-i --id", "the first event to list", int),
        opt("-n --max", "the most to list", int),
    ),
    view("scsi_get_devices", "List the targets of all SCSI controllers."),
    view("virtio_blk_get_transports", "List the virtio-blk transports.", opt("--name", ONLY)),
    view("bdev_nvme_get_io_paths", "List the paths to NVMe bdevs.", opt("-n --name", ONLY)),
    view("nvmf_get_stats", "Count the NVMe controllers' queues and commands.", TARGET),
    view("nvmf_subsystem_get_listeners", "List a subsystem's listeners.", NQN, TARGET),
    view("nvmf_subsystem_get_qpairs", "List a subsystem's submission queues.", NQN, TARGET),
    view("accel_get_module_info", f"List acceleration modules, {NONE}"),
    view("iobuf_get_stats", f"List the users of buffer pools, {NONE}"),
    view("ublk_get_disks", f"List ublk devices, {NONE}", opt("-n --ublk-id", ONLY, int)),
]

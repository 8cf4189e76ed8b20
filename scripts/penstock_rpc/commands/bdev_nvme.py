"""NVMe controllers, whose namespaces become bdevs."""

from penstock_rpc.table import Command, comma_list, flag, opt, toggle

RECONNECTION = [
    opt("-l --ctrlr-loss-timeout-sec", "ignored", int),
    opt("-o --reconnect-delay-sec", "ignored", int),
    opt("-u --fast-io-fail-timeout-sec", "ignored", int),
]

MULTIPATH = [
    opt(
        "--policy",
        "ignored",
        param="multipath_opts.policy",
        choices=["active_passive", "active_active"],
    ),
    opt(
        "--selector",
        "ignored",
        param="multipath_opts.selector",
        choices=["round_robin", "queue_depth"],
    ),
    opt("--min-io", "ignored", int, param="multipath_opts.min_io"),
]

COMMANDS = [
    Command(
        "bdev_nvme_set_options",
        "Set options for the NVMe controllers that are attached from now on.",
        opt(
            "-a --action-on-timeout",
            "what a late command brings first; none means abort",
            choices=["none", "reset", "abort"],
        ),
        opt("-t --timeout-us", "an I/O command's deadline; 0 means 30 s", int),
        opt("--timeout-admin-us", "an admin command's deadline; 0 means the same", int),
        opt("-r --bdev-retry-count", "how often to try a failed command again", int),
        opt("-k --keep-alive-timeout-ms", "ignored", int),
        opt("--arbitration-burst", "ignored", int),
        opt("--low-priority-weight", "ignored", int),
        opt("--medium-priority-weight", "ignored", int),
        opt("--high-priority-weight", "ignored", int),
        opt("-p --nvme-adminq-poll-period-us", "ignored", int),
        opt("-i --nvme-ioq-poll-period-us", "ignored", int),
        opt("-s --io-queue-requests", "ignored", int),
        flag("-d --disable-delay-cmd-submit", "ignored", param="delay_cmd_submit", value=False),
        opt("-c --transport-retry-count", "ignored", int),
        opt("-e --transport-ack-timeout", "ignored", int),
        *RECONNECTION,
        flag("-f --disable-auto-failback", "ignored"),
        flag("--generate-uuids", "ignored: every bdev has a lasting UUID"),
        opt("--transport-tos", "ignored", int),
        flag("-m --nvme-error-stat", "ignored"),
        opt("-q --rdma-srq-size", "ignored", int),
        flag("--io-path-stat", "ignored"),
        flag("--allow-accel-sequence", "ignored"),
        opt("--rdma-max-cq-size", "ignored", int),
        opt("--rdma-cm-event-timeout-ms", "ignored", int),
        opt("--dhchap-digests", "ignored", comma_list),
        opt("--dhchap-dhgroups", "ignored", comma_list),
        toggle("--rdma-umr-per-io", "ignored"),
        opt("--tcp-connect-timeout-ms", "ignored", int),
        flag("--enable-flush", "ignored: a drive with a volatile cache gets every flush"),
        *MULTIPATH,
    ),
    Command(
        "bdev_nvme_set_hotplug",
        "Only --no-hotplug is accepted. A drive's removal is always noticed.",
        toggle("--hotplug", "attach every drive that appears", param="enable", required=True),
        opt("-r --period-us", "ignored", int),
    ),
]

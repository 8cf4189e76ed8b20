"""NVMe controllers, whose namespaces become bdevs."""

from penstock_rpc.table import (
    Argument,
    Command,
    arg,
    as_json,
    as_words,
    comma_list,
    flag,
    force,
    opt,
    toggle,
)

RECONNECTION = [
    opt("-l --ctrlr-loss-timeout-sec", "TCP: when to give a path up; -1 for never", int),
    opt("-o --reconnect-delay-sec", "TCP: the pause between attempts to reconnect", int),
    opt("-u --fast-io-fail-timeout-sec", "TCP: when requests stop waiting for a path", int),
]

POLICIES = ["active_passive", "active_active"]
SELECTORS = ["round_robin", "queue_depth"]
POLICY_HELP = "use the first of the best paths, or all of those"
SELECTOR_HELP = "how active_active chooses a path"
MIN_IO_HELP = "the requests in one path's turn"


def multipath(policy: str, selector: str, min_io: str) -> list[Argument]:
    return [
        opt("--policy", policy, param="multipath_opts.policy", choices=POLICIES),
        opt("--selector", selector, param="multipath_opts.selector", choices=SELECTORS),
        opt("--min-io", min_io, int, param="multipath_opts.min_io"),
    ]


ADRFAM = opt("-f --adrfam", "TCP: ipv4 or ipv6")
HOSTNQN = opt("-q --hostnqn", "TCP: the name by which targets know this host")
BDEV = opt("-b --name", "the bdev", required=True)
SERVICE = opt("-b --name", "the service; nvme gives the controllers nvme0 and so on", required=True)
NAME = arg("name", "the controller")

COMMANDS = [
    Command(
        "bdev_nvme_attach_controller",
        "Take over an NVMe controller, and make a bdev of each namespace.",
        opt("-b --name", "the controller's name; Nvme0 gives Nvme0n1", required=True),
        opt("-t --trtype", "the transport, PCIe, TCP or VFIOUSER", required=True),
        opt("-a --traddr", "its address, such as 0000:5e:00.0 or 192.0.2.1", required=True),
        opt("--num-io-queues", "the most queue pairs to use", int),
        flag("--bounce-only", "copy all data, and pin no guest's memory"),
        ADRFAM,
        opt("-s --trsvcid", "TCP: the port; 4420 by default"),
        opt("-p --priority", "ignored"),
        opt("-n --subnqn", "TCP: the subsystem"),
        HOSTNQN,
        opt("-i --hostaddr", "TCP: the address to connect from"),
        opt("-c --hostsvcid", "ignored"),
        flag("-e --hdgst", "TCP: protect headers with a checksum"),
        flag("-d --ddgst", "TCP: protect data with a checksum"),
        opt("--fabrics-timeout", "ignored", int, param="fabrics_connect_timeout_us"),
        opt(
            "-x --multipath",
            "TCP: disable refuses to add a path",
            choices=["disable", "failover", "multipath"],
        ),
        opt("-m --max-bdevs", "ignored", int),
        *RECONNECTION,
        *multipath(POLICY_HELP, SELECTOR_HELP, MIN_IO_HELP),
        flag("-r --prchk-reftag", "not supported"),
        flag("-g --prchk-guard", "not supported"),
        flag("-U --allow-unrecognized-csi", "not supported"),
        opt("-k --psk", "TCP: use TLS, with this key of the keyring"),
        opt("--dhchap-key", "not supported"),
        opt("--dhchap-ctrlr-key", "not supported"),
        show=as_words,
    ),
    Command(
        "bdev_nvme_detach_controller",
        "Remove a controller's bdevs, and shut it down; or remove one of its paths.",
        NAME,
        opt("-t --trtype", "only if it has this transport"),
        opt("-a --traddr", "only if it has this address"),
        opt("-f --adrfam", "TCP: only paths of this family"),
        opt("-s --trsvcid", "TCP: only paths to this port"),
        opt("-n --subnqn", "TCP: only if it is this subsystem"),
        opt("-i --hostaddr", "TCP: only paths from this address"),
        opt("-c --hostsvcid", "ignored"),
        force("even while its disks are served"),
    ),
    Command(
        "bdev_nvme_get_controllers",
        "Describe NVMe controllers.",
        opt("-n --name", "only this one"),
        show=as_json,
    ),
    Command(
        "bdev_nvme_reset_controller",
        "Reset a controller, even one that has failed.",
        NAME,
        opt("-c --cntlid", "only if it has this ID", int),
    ),
    Command(
        "bdev_nvme_get_controller_health_info",
        "Show a controller's health log.",
        opt("-c --name", "the controller", required=True),
        show=as_json,
    ),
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
        opt("-k --keep-alive-timeout-ms", "TCP: how long to wait for a silent peer", int),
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
        *multipath("ignored", "ignored", "ignored"),
    ),
    Command(
        "bdev_nvme_set_multipath_policy",
        "Say whether a bdev, and the others of its controller, use one path or all.",
        BDEV,
        opt("-p --policy", POLICY_HELP, choices=POLICIES, required=True),
        opt("-s --selector", SELECTOR_HELP, choices=SELECTORS),
        opt("-r --rr-min-io", MIN_IO_HELP, int),
    ),
    Command(
        "bdev_nvme_set_preferred_path",
        "Make a path the first for a bdev, and for the others of its controller.",
        BDEV,
        opt("-c --cntlid", "the path's controller ID", int, required=True),
    ),
    Command(
        "bdev_nvme_start_discovery",
        "Keep attached the subsystems that a discovery controller lists.",
        SERVICE,
        opt("-t --trtype", "the transport, TCP", required=True),
        opt("-a --traddr", "the discovery controller's address", required=True),
        ADRFAM,
        opt("-s --trsvcid", "its port; 8009 by default"),
        HOSTNQN,
        flag("-w --wait-for-attach", "answer only when each path in the log has been tried"),
        opt("-T --attach-timeout-ms", "the same, but stop the service after this long", int),
        *RECONNECTION,
    ),
    Command(
        "bdev_nvme_stop_discovery",
        "Stop a discovery service, and detach its controllers.",
        SERVICE,
        force("even while their disks are served"),
    ),
    Command("bdev_nvme_get_discovery_info", "List the discovery services.", show=as_json),
    Command(
        "bdev_nvme_set_hotplug",
        "Attach drives as they appear. A drive's removal is always noticed.",
        toggle("--hotplug", "attach every drive that appears", param="enable", required=True),
        opt("-r --period-us", "how often to look", int),
    ),
    Command(
        "bdev_nvme_send_cmd",
        "Send a command to a drive: for a log, a format or new firmware.",
        opt("-n --nvme-name", "the controller", param="name", required=True),
        opt("-t --cmd-type", "its queue", choices=["admin", "io"], required=True),
        opt(
            "-r --data-direction", "to the host, or from it", choices=["c2h", "h2c"], required=True
        ),
        opt("-c --cmdbuf", "its 64 bytes, in URL-safe base64", required=True),
        opt("-d --data", "what it takes to the drive, in URL-safe base64"),
        opt("-m --metadata", "not supported"),
        opt("-D --data-length", "the bytes that it brings back", int, param="data_len"),
        opt("-M --metadata-length", "not supported", int, param="metadata_len"),
        opt("-T --timeout-ms", "when to reset the drive for lack of an answer", int),
        force("even if it may erase a file system or a partition table"),
        show=as_json,
    ),
]

"""NVMe subsystems, served over TCP and vfio-user."""

from penstock_rpc.client import Params
from penstock_rpc.commands.vhost import PIN_MEMORY
from penstock_rpc.table import (
    Argument,
    Command,
    IgnoredCommand,
    arg,
    as_json,
    comma_list,
    flag,
    force,
    opt,
    toggle,
)

NQN = arg("nqn", "the subsystem")
TARGET_HELP = "there is one target, nvmf_tgt"
TARGET = opt("-t --tgt-name", TARGET_HELP)
UNSUPPORTED = "not supported"


def ignored_numbers(*spellings: str) -> list[Argument]:
    return [opt(words, "ignored", int) for words in spellings]


def expand_discovery(params: Params) -> None:
    if params["nqn"] == "discovery":
        params["nqn"] = "nqn.2014-08.org.nvmexpress.discovery"


NQN_OR_DISCOVERY = arg("nqn", "the subsystem, or discovery")
HOST = arg("host", "the host's NQN")
ANA_STATES = "optimized, non_optimized or inaccessible"
ADDRESS = (
    opt("-t --trtype", "TCP or VFIOUSER", param="listen_address.trtype", required=True),
    opt(
        "-a --traddr",
        "the IP address, or the socket's folder",
        param="listen_address.traddr",
        required=True,
    ),
    opt("-s --trsvcid", "the TCP port", param="listen_address.trsvcid"),
    opt("-f --adrfam", "ipv4 or ipv6; by default the address's", param="listen_address.adrfam"),
    opt("-p --tgt-name", TARGET_HELP),
)

COMMANDS = [
    Command(
        "nvmf_create_transport",
        "Let NVMe subsystems be served over TCP, or over vfio-user.",
        opt("-t --trtype", "TCP or VFIOUSER", required=True),
        opt("-q --max-queue-depth", "TCP: entries in an I/O queue", int),
        opt("-m --max-io-qpairs-per-ctrlr", "TCP: I/O queues of a controller", int),
        opt("-c --in-capsule-data-size", "TCP: bytes that a write may send with its command", int),
        opt("-i --max-io-size", "TCP: bytes in a transfer", int),
        flag("-o --c2h-success", "TCP: follow a read's data with a completion", value=False),
        flag(
            "--mappable-bar0",
            "let clients map the doorbells, which are then polled always",
            param="disable_mappable_bar0",
            value=False,
        ),
        flag("-M --disable-mappable-bar0", "trap the doorbells, which is the default"),
        flag("-S --disable-shadow-doorbells", "make every ring of a trapped doorbell an exit"),
        opt("-g --tgt-name", TARGET_HELP),
        flag("-f --dif-insert-or-strip", UNSUPPORTED),
        opt("--masked-oncs", UNSUPPORTED, comma_list),
        opt("--masked-fuses", "ignored", comma_list),
        flag("-z --zcopy", "ignored"),
        flag("-r --no-srq", "ignored"),
        flag("-w --no-wr-batching", "ignored"),
        flag("-I --disable-adaptive-irq", "ignored"),
        flag("--disable-command-passthru", "ignored"),
        *ignored_numbers(
            "-u --io-unit-size",
            "-a --max-aq-depth",
            "-n --num-shared-buffers",
            "-b --buf-cache-size",
            "--iobuf-small-cache-size",
            "--iobuf-large-cache-size",
            "-d --num-cqe",
            "-s --max-srq-depth",
            "-y --sock-priority",
            "-l --acceptor-backlog",
            "-x --abort-timeout-sec",
            "-e --control-msg-num",
            "--acceptor-poll-rate",
            "--ack-timeout",
            "--data-wr-pool-size",
            "--kas",
            "--min-kato",
        ),
    ),
    Command(
        "nvmf_get_transports",
        "List the transports.",
        opt("--trtype", "only this one"),
        TARGET,
        show=as_json,
    ),
    Command(
        "nvmf_create_subsystem",
        "Create an NVMe subsystem.",
        arg("nqn", "its name, as in nqn.2024-01.org.example:vm1"),
        opt("-s --serial-number", "up to 20 characters"),
        opt("-d --model-number", "up to 40 characters"),
        opt("-m --max-namespaces", "the highest NSID", int),
        flag("-a --allow-any-host", "let hosts that are not on its list connect over TCP"),
        opt("-i --min-cntlid", "the lowest controller ID", int),
        opt("-I --max-cntlid", "the highest controller ID", int),
        TARGET,
        flag("-r --ana-reporting", "tell hosts the ANA state of each listener"),
        PIN_MEMORY,
        flag("-p --passthrough", UNSUPPORTED),
        flag("-n --enable-nssr", UNSUPPORTED),
        opt("--max-discard-size", "ignored", int, param="max_discard_size_kib"),
        opt("--max-write-zeroes-size", "ignored", int, param="max_write_zeroes_size_kib"),
        *ignored_numbers("--dmrsl", "--wzsl"),
    ),
    Command(
        "nvmf_delete_subsystem",
        "Delete a subsystem with its listeners.",
        NQN,
        TARGET,
        force("even under a running guest"),
    ),
    Command(
        "nvmf_get_subsystems",
        "List the NVMe subsystems.",
        arg("nqn", "only this subsystem", optional=True),
        TARGET,
        show=as_json,
    ),
    Command(
        "nvmf_subsystem_add_ns",
        "Make a bdev a namespace of a subsystem.",
        NQN,
        arg("bdev_name", "the bdev", param="namespace.bdev_name"),
        opt("-n --nsid", "by default the lowest that is free", int, param="namespace.nsid"),
        opt("-u --uuid", "by default the bdev's", param="namespace.uuid"),
        opt("-g --nguid", "32 hexadecimal digits; by default the UUID", param="namespace.nguid"),
        opt("-e --eui64", "16 hexadecimal digits", param="namespace.eui64"),
        TARGET,
        opt("-p --ptpl-file", UNSUPPORTED, param="namespace.ptpl_file"),
        flag("-i --no-auto-visible", UNSUPPORTED, param="namespace.no_auto_visible"),
        opt("-a --anagrpid", "its ANA group; by default its NSID", int, param="namespace.anagrpid"),
        flag("-N --hide-metadata", "ignored", param="namespace.hide_metadata"),
        flag("--shared", "do not claim the bdev, for a guest that is migrating here"),
        force("even as a second writer"),
    ),
    Command(
        "nvmf_subsystem_remove_ns",
        "Remove a namespace. Its bdev stays.",
        NQN,
        arg("nsid", "the namespace", int),
        TARGET,
        force("even from a running guest"),
    ),
    Command(
        "nvmf_subsystem_add_listener",
        "Offer a subsystem on a TCP port, or on the vfio-user socket cntrl in a folder.",
        NQN_OR_DISCOVERY,
        *ADDRESS,
        flag("-k --secure-channel", "take only TLS, from hosts with a key"),
        opt("-n --ana-state", ANA_STATES),
        opt("-S --sock-impl", "ssl means --secure-channel, and others change nothing"),
        *ignored_numbers("--numa-id"),
        convert=expand_discovery,
    ),
    Command(
        "nvmf_subsystem_remove_listener",
        "Remove a subsystem's listener, and drop the hosts that came by it.",
        NQN_OR_DISCOVERY,
        *ADDRESS,
        force("even from a running guest"),
        convert=expand_discovery,
    ),
    Command(
        "nvmf_subsystem_listener_set_ana_state",
        "Tell hosts how good a way to the namespaces a listener is.",
        NQN,
        opt("-n --ana-state", ANA_STATES, required=True),
        *ADDRESS,
        opt("-g --anagrpid", "only for this group of namespaces", int),
    ),
    Command(
        "nvmf_subsystem_add_host",
        "Let a host connect to a subsystem over TCP.",
        NQN,
        HOST,
        TARGET,
        opt("--psk", "the name of a key in the keyring; the host must then use TLS"),
        opt("--dhchap-key", UNSUPPORTED),
        opt("--dhchap-ctrlr-key", UNSUPPORTED),
    ),
    Command(
        "nvmf_subsystem_remove_host",
        "Take a host off a subsystem's list, and disconnect it.",
        NQN,
        HOST,
        TARGET,
        *ignored_numbers("-T --timeout-ms"),
        force("even while it is connected"),
    ),
    Command(
        "nvmf_subsystem_allow_any_host",
        "Say whether hosts that are not on a subsystem's list may connect over TCP.",
        NQN,
        toggle("--allow-any-host", "whether they may", required=True),
        TARGET,
    ),
    Command(
        "nvmf_subsystem_get_controllers",
        "List a subsystem's controllers, with their queues and counters.",
        NQN,
        TARGET,
        show=as_json,
    ),
    *map(IgnoredCommand, ("nvmf_set_config", "nvmf_set_crdt", "nvmf_set_max_subsystems")),
]

"""NVMe subsystems, served over vfio-user."""

from penstock_rpc.table import (
    Argument,
    Command,
    IgnoredCommand,
    arg,
    as_json,
    comma_list,
    flag,
    opt,
)

NQN = arg("nqn", "the subsystem")
TARGET_HELP = "there is one target, nvmf_tgt"
TARGET = opt("-t --tgt-name", TARGET_HELP)
UNSUPPORTED = "not supported"


def ignored_numbers(*spellings: str) -> list[Argument]:
    return [opt(words, "ignored", int) for words in spellings]


ADDRESS = (
    opt("-t --trtype", "only VFIOUSER is supported", param="listen_address.trtype", required=True),
    opt("-a --traddr", "the socket's folder", param="listen_address.traddr", required=True),
    opt("-s --trsvcid", "only reported back", param="listen_address.trsvcid"),
    opt("-f --adrfam", "ignored", param="listen_address.adrfam"),
    opt("-p --tgt-name", TARGET_HELP),
)

COMMANDS = [
    Command(
        "nvmf_create_transport",
        "Let NVMe subsystems be served over vfio-user.",
        opt("-t --trtype", "only VFIOUSER is supported", required=True),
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
        flag("-o --c2h-success", "ignored", value=False),
        flag("-z --zcopy", "ignored"),
        flag("-r --no-srq", "ignored"),
        flag("-w --no-wr-batching", "ignored"),
        flag("-I --disable-adaptive-irq", "ignored"),
        flag("--disable-command-passthru", "ignored"),
        *ignored_numbers(
            "-q --max-queue-depth",
            "-m --max-io-qpairs-per-ctrlr",
            "-c --in-capsule-data-size",
            "-i --max-io-size",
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
        "List the transport.",
        opt("--trtype", "only VFIOUSER is supported"),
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
        flag("-a --allow-any-host", "only reported back: whoever can open a socket may connect"),
        opt("-i --min-cntlid", "the lowest controller ID", int),
        opt("-I --max-cntlid", "the highest controller ID", int),
        TARGET,
        flag("-r --ana-reporting", UNSUPPORTED),
        flag("-p --passthrough", UNSUPPORTED),
        flag("-n --enable-nssr", UNSUPPORTED),
        opt("--max-discard-size", "ignored", int, param="max_discard_size_kib"),
        opt("--max-write-zeroes-size", "ignored", int, param="max_write_zeroes_size_kib"),
        *ignored_numbers("--dmrsl", "--wzsl"),
    ),
    Command("nvmf_delete_subsystem", "Delete a subsystem with its sockets.", NQN, TARGET),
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
        opt("-a --anagrpid", "ignored", int, param="namespace.anagrpid"),
        flag("-N --hide-metadata", "ignored", param="namespace.hide_metadata"),
    ),
    Command(
        "nvmf_subsystem_remove_ns",
        "Remove a namespace. Its bdev stays.",
        NQN,
        arg("nsid", "the namespace", int),
        TARGET,
    ),
    Command(
        "nvmf_subsystem_add_listener",
        "Offer a controller of a subsystem on the socket cntrl in a folder.",
        NQN,
        *ADDRESS,
        flag("-k --secure-channel", UNSUPPORTED),
        opt("-n --ana-state", "only optimized is supported"),
        opt("-S --sock-impl", "ignored"),
        *ignored_numbers("--numa-id"),
    ),
    Command(
        "nvmf_subsystem_remove_listener",
        "Remove a subsystem's socket, and drop its client.",
        NQN,
        *ADDRESS,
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

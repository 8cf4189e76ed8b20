"""The daemon itself: its start, its end, its methods and its threads."""

from penstock_rpc.table import Command, arg, as_json, flag, toggle

COMMANDS = [
    Command(
        "rpc_get_methods",
        "List the daemon's methods.",
        flag("-c --current", "only those that can be called now"),
        flag("-i --include-aliases", "also list former names"),
        show=as_json,
    ),
    Command("spdk_get_version", "Show the daemon's version.", show=as_json),
    Command(
        "spdk_kill_instance",
        "Send the daemon a signal.",
        arg("sig_name", "the signal; SIGINT and SIGTERM stop the daemon cleanly"),
    ),
    Command("framework_start_init", "Let a daemon started with --wait-for-rpc go on."),
    Command("framework_wait_init", "Wait until the daemon is ready."),
    Command("framework_get_subsystems", "List the subsystems in start-up order.", show=as_json),
    Command(
        "framework_get_config",
        "Show the calls that would rebuild a subsystem.",
        arg("name", "the subsystem"),
        toggle("--with-batches", "keep calls that the daemon groups in their groups"),
        show=as_json,
    ),
    Command(
        "framework_retry_state",
        "Try the state file's failed calls again, and list those that still fail.",
        show=as_json,
    ),
    Command("framework_get_reactors", "List the reactors and their load.", show=as_json),
    Command("thread_get_stats", "Show each thread's busy and idle time.", show=as_json),
]

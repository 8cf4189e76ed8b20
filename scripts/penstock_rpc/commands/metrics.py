"""The Prometheus endpoint."""

from penstock_rpc.table import Command, arg, as_json, opt

COMMANDS = [
    Command(
        "metrics_start",
        "Serve Prometheus metrics over HTTP.",
        arg("port", "the TCP port; 0 picks a free one", int),
        opt("-a --address", "the IP address to listen on (default: 127.0.0.1)"),
        show=as_json,
    ),
    Command("metrics_stop", "Stop serving metrics."),
    Command(
        "metrics_get_controllers",
        "List the controllers of every kind, each with its state and its disks.",
        show=as_json,
    ),
]

"""The queues of every kind of controller."""

from penstock_rpc.table import Command, arg, as_json, opt

QUEUE = (arg("ctrlr", "the controller"), arg("queue", "the queue's index", int))
CORE = arg("lcore", "a core in the controller's cpumask", int)

COMMANDS = [
    Command(
        "queue_get_stats",
        "List the controllers' queues, with their cores and counters.",
        opt("-c --ctrlr", "only this controller"),
        show=as_json,
    ),
    Command("queue_move", "Move a queue to another reactor.", *QUEUE, CORE),
    Command("queue_pin", "Keep a queue on one reactor.", *QUEUE, CORE),
    Command("queue_unpin", "Let a pinned queue move again.", *QUEUE),
    Command(
        "queue_set_polling",
        "Spend CPU time to give one controller the lowest latency.",
        QUEUE[0],
        arg("poll_us", "microseconds of polling after each request; 0 while it pays", int),
    ),
]

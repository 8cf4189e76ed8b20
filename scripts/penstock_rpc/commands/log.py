"""What the daemon logs."""

from penstock_rpc.table import Command, arg, as_json

LEVELS = ("ERROR", "WARNING", "NOTICE", "INFO", "DEBUG")
LEVEL = arg("level", "the least serious messages to keep", str.upper, choices=LEVELS)
FLAG = arg("flag", "a name from log_get_flags, or 'all'")

COMMANDS = [
    Command("log_set_level", "Set the log level.", LEVEL),
    Command("log_get_level", "Show the log level.", show=as_json),
    Command("log_set_print_level", "Set the level printed to standard error.", LEVEL),
    Command("log_get_print_level", "Show the level printed to standard error.", show=as_json),
    Command("log_set_flag", "Turn on one component's debug messages.", FLAG),
    Command("log_clear_flag", "Turn off one component's debug messages.", FLAG),
    Command("log_get_flags", "List the components that have debug messages.", show=as_json),
]

"""Keys for TLS."""

from penstock_rpc.table import Command, arg, as_json

NAME = arg("name", "the key's name")

COMMANDS = [
    Command(
        "keyring_file_add_key",
        "Read a key from a file into the keyring.",
        NAME,
        arg("path", "a file that other users cannot read"),
    ),
    Command("keyring_file_remove_key", "Wipe a key from the keyring.", NAME),
    Command("keyring_get_keys", "List the keyring's keys.", show=as_json),
]

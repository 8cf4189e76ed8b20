"""Encrypted bdevs, and their keys."""

from penstock_rpc.table import Command, arg, as_json, as_text, force, opt, toggle

BASE = arg("base_bdev_name", "the base bdev")
NAME = arg("name", "the new bdev's name")
UNMAP = toggle("--unmap", "pass unmaps to the base, which shows what is in use (default: yes)")
UUID = opt("-u --uuid", "the new bdev's UUID")
BLOCK_SIZE = opt("-b --block-size", "the bytes that are encrypted as one", int)
PASSPHRASE = arg("key_file", "a file that holds the passphrase")

COMMANDS = [
    Command(
        "accel_crypto_key_create",
        "Make a key known, for encrypted bdevs.",
        opt("-c --cipher", "only AES_XTS", required=True),
        opt("-k --key", "the data key, as 32 or 64 hexadecimal digits"),
        opt("-e --key2", "the tweak key, of the same length"),
        opt("-f --key-file", "in place of those two, a file that holds them"),
        opt("-t --tweak-mode", "only SIMPLE_LBA"),
        opt("-n --name", "the key's name", required=True),
        show=as_json,
    ),
    Command(
        "accel_crypto_key_destroy",
        "Wipe a key that no bdev is using.",
        opt("-n --name", "the key", param="key_name", required=True),
        show=as_json,
    ),
    Command(
        "accel_crypto_keys_get",
        "List the encryption keys.",
        opt("-k --key-name", "only this one"),
        show=as_json,
    ),
    Command(
        "bdev_crypto_create",
        "Stack an encrypted bdev in SPDK's format on another.",
        BASE,
        NAME,
        opt("-n --key-name", "a key from accel_crypto_key_create"),
        opt("-c --cipher", "without a key's name: AES_XTS"),
        opt("-k --key", "without a key's name: the data key"),
        opt("-k2 --key2", "without a key's name: the tweak key"),
        opt("-p --crypto-pmd", "ignored, but QAT and mlx5 are refused"),
        BLOCK_SIZE,
        UNMAP,
        UUID,
        force("even if the base holds plain data"),
        show=as_text,
    ),
    Command(
        "bdev_crypto_delete",
        "Delete a crypto bdev.",
        arg("name", "the crypto bdev"),
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_luks_format",
        "Write a LUKS header with a new key on a bdev.",
        BASE,
        PASSPHRASE,
        opt("--version", "of LUKS: 1, or 2 (the default)", int),
        opt("-s --key-size", "in bits: 256, or 512 (the default)", int),
        BLOCK_SIZE,
        opt("--pbkdf", "argon2id, argon2i or pbkdf2"),
        opt("-i --iter-time-ms", "how long it is to take to try a passphrase", int),
        opt("--pbkdf-memory-kib", "the most memory that Argon2 may use", int),
        opt("--pbkdf-iterations", "a fixed cost, in place of a time", int),
        force("even if the bdev holds data, which is then lost"),
        show=as_text,
    ),
    Command(
        "bdev_luks_open",
        "Stack a bdev on the LUKS volume that another holds.",
        BASE,
        NAME,
        PASSPHRASE,
        UNMAP,
        UUID,
        show=as_text,
    ),
    Command(
        "bdev_luks_close",
        "Delete a LUKS bdev, and wipe its key.",
        arg("name", "the LUKS bdev"),
        force("even while a controller serves it"),
    ),
]

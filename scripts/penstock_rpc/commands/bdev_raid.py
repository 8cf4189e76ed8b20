"""Arrays: raid0, concat and raid1."""

from penstock_rpc.table import Command, arg, as_json, flag, force, mebibytes, opt

LEG = arg("name", "the leg's bdev")

COMMANDS = [
    Command(
        "bdev_raid_create",
        "Make an array of bdevs.",
        opt("-n --name", "the array's name", required=True),
        opt("-z --strip-size-kb", "in KiB, for raid0 and concat", int),
        opt(
            "-r --raid-level",
            "raid5f is refused",
            required=True,
            choices=["raid0", "0", "raid1", "1", "raid5f", "5f", "concat"],
        ),
        opt("-b --base-bdevs", "its legs, as one quoted list", str.split, required=True),
        opt("--uuid", "the array's UUID"),
        flag("-s --superblock", "describe the array on each leg, as a mirror should"),
        force("even over legs that hold data"),
    ),
    Command(
        "bdev_raid_delete",
        "Delete an array. The data stays on its legs.",
        arg("name", "the array"),
        flag("-c --clear-sb", "erase the legs' superblocks"),
        force("even while a guest has it"),
    ),
    Command(
        "bdev_raid_get_bdevs",
        "Describe arrays.",
        arg("category", "which", choices=["all", "online", "configuring", "offline"]),
        show=as_json,
    ),
    Command(
        "bdev_raid_add_base_bdev",
        "Give an array a leg, or try a failed one again. A mirror overwrites it.",
        arg("raid_bdev", "the array"),
        arg("base_bdev", "the leg's bdev"),
        force("even if it holds data"),
    ),
    Command(
        "bdev_raid_remove_base_bdev",
        "Take a leg out of its array.",
        LEG,
        force("even if a guest then loses the array"),
    ),
    Command(
        "bdev_raid_trust_base_bdev",
        "Say which leg has a mirror's data. The others are overwritten.",
        LEG,
    ),
    Command(
        "bdev_raid_set_options",
        "Set the rate of mirrors' later jobs.",
        opt("-w --process-window-size-kb", "ignored", int),
        opt("-b --process-max-bandwidth-mb-sec", "in MiB a second; 0 for no limit", mebibytes),
    ),
]

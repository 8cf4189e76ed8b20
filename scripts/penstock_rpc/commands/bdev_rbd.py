"""Bdevs on Ceph RBD images."""

from collections.abc import Callable

from penstock_rpc.client import Params
from penstock_rpc.commands.bdev import BLOCK_SIZE, NAME, UUID
from penstock_rpc.table import (
    Command,
    arg,
    as_json,
    as_text,
    flag,
    force,
    mebibytes,
    opt,
)

USER = opt("--user", "the Ceph user, without 'client.'", param="user_id")
OPTION_HELP = "one of Ceph's options, as key=value"


def pairs_to_object(name: str) -> Callable[[Params], None]:
    def convert(params: Params) -> None:
        if name not in params:
            return
        # The word is not quoted, since it may be a key.
        if not all("=" in pair for pair in params[name]):
            raise ValueError("give each of Ceph's options as key=value")
        params[name] = dict(pair.split("=", 1) for pair in params[name])

    return convert


COMMANDS = [
    Command(
        "bdev_rbd_create",
        "Create a bdev on a Ceph RBD image.",
        arg("pool_name", "the image's pool"),
        arg("rbd_name", "the image"),
        BLOCK_SIZE,
        opt("-b --name", "the new bdev's name"),
        opt("-c --cluster-name", "a registered cluster"),
        USER,
        opt("--config", OPTION_HELP, repeat=True),
        UUID,
        flag("-r --readonly", "refuse writes", param="read_only"),
        force("even if another bdev has the image"),
        convert=pairs_to_object("config"),
        show=as_text,
    ),
    Command(
        "bdev_rbd_delete",
        "Delete an RBD bdev. The image stays.",
        NAME,
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_rbd_resize",
        "Make an RBD bdev's image larger.",
        NAME,
        arg("new_size", "the new size in MiB", mebibytes),
        show=as_text,
    ),
    Command(
        "bdev_rbd_register_cluster",
        "Connect to a Ceph cluster, for RBD bdevs to share.",
        arg("name", "what to call the cluster"),
        USER,
        opt("--config-param", OPTION_HELP, repeat=True),
        opt("--config-file", "Ceph's configuration file"),
        opt("--key-file", "a keyring"),
        opt("--core-mask", "the cores for Ceph's threads"),
        convert=pairs_to_object("config_param"),
        show=as_text,
    ),
    Command(
        "bdev_rbd_unregister_cluster", "Disconnect from a cluster.", arg("name", "the cluster")
    ),
    Command(
        "bdev_rbd_get_clusters_info",
        "Describe the registered Ceph clusters.",
        opt("-b --name", "only this cluster"),
        show=as_json,
    ),
]

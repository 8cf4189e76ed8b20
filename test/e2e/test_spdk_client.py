"""SPDK's published client, and ours, build a set-up on the daemon, save it and restore it."""

import json

import pytest

from harness.rpc_clients import OURS, SPDK, run_client

SET_UP = """\
bdev_null_create Null0 64 4096
bdev_null_resize Null0 128
bdev_split_create Null0 2
bdev_malloc_create -b Malloc0 1.5 512
bdev_uring_create {dir}/uring.img Uring0 512
bdev_aio_create {dir}/aio.img Aio0 4096 --readonly
vhost_create_blk_controller vhost.0 Null0p1
vhost_create_blk_controller --readonly vhost.1 Aio0
vhost_controller_set_coalescing vhost.0 80 100000
"""
TEAR_DOWN = """\
vhost_delete_controller vhost.0
vhost_delete_controller vhost.1
bdev_split_delete Null0
bdev_null_delete Null0
bdev_malloc_delete Malloc0
bdev_uring_delete Uring0
bdev_aio_delete Aio0
"""
SIZES_MIB = {"Null0": 128, "Null0p0": 64, "Null0p1": 64, "Malloc0": 1.5, "Uring0": 4, "Aio0": 4}

either_client = pytest.mark.parametrize("client", [SPDK, OURS], ids=["spdk", "ours"])


def set_up(client, daemon):
    for name in ("uring.img", "aio.img"):
        (daemon.dir / name).write_bytes(bytes(4 << 20))
    return run_client(client, daemon.rpc_socket, stdin=SET_UP.format(dir=daemon.dir)).stdout


def state_of(daemon):
    return (
        {bdev["name"]: bdev for bdev in daemon.rpc("bdev_get_bdevs")},
        {ctrlr["ctrlr"]: ctrlr for ctrlr in daemon.rpc("vhost_get_controllers")},
    )


@either_client
def test_a_set_up_is_built_and_torn_down(client, daemon):
    printed = set_up(client, daemon)
    assert printed == "Null0\ntrue\nNull0p0 Null0p1\nMalloc0\nUring0\nAio0\n"
    bdevs, controllers = state_of(daemon)
    sizes = {name: b["num_blocks"] * b["block_size"] / (1 << 20) for name, b in bdevs.items()}
    assert sizes == SIZES_MIB
    assert controllers["vhost.0"]["delay_base_us"] == 80
    assert controllers["vhost.1"]["backend_specific"]["block"]["readonly"]
    run_client(client, daemon.rpc_socket, stdin=TEAR_DOWN)
    assert state_of(daemon) == ({}, {})


@either_client
@pytest.mark.parametrize("way", ["load_config", "load_config before start-up", "-c"])
@pytest.mark.slow
def test_a_restarted_daemon_restores_what_was_saved(client, daemon, way):
    set_up(client, daemon)
    before = state_of(daemon)
    saved = run_client(client, daemon.rpc_socket, "save_config").stdout
    if way == "-c":
        (daemon.dir / "saved.json").write_text(saved)
        daemon.restart("-c", daemon.dir / "saved.json")
    else:
        daemon.restart(*(["--wait-for-rpc"] if "start-up" in way else []))
        run_client(client, daemon.rpc_socket, "load_config", stdin=saved)
    assert state_of(daemon) == before
    assert daemon.socket_path("vhost.0").is_socket()
    assert run_client(client, daemon.rpc_socket, "save_config").stdout == saved


@pytest.mark.parametrize(
    "line",
    [
        "save_config",
        "save_config -i -1 -s vhost_blk --with-batches",
        "save_subsystem_config -i 4 -n bdev",
    ],
)
def test_both_clients_save_the_same_text(daemon, line):
    set_up(SPDK, daemon)
    saved = run_client(OURS, daemon.rpc_socket, *line.split()).stdout
    assert saved == run_client(SPDK, daemon.rpc_socket, *line.split()).stdout
    assert "Malloc0" in saved


def test_the_daemon_accepts_what_spdks_client_adds_to_queries(daemon):
    set_up(SPDK, daemon)
    for line in ("bdev_get_iostat --names Malloc0", "framework_get_config bdev"):
        answer = json.loads(run_client(SPDK, daemon.rpc_socket, *line.split()).stdout)
        assert "Malloc0" in str(answer)

"""The nvmf_* methods: what they report, refuse, save and take away."""

import pytest

from harness.daemon import RpcError
from harness.host import restart_from_saved
from harness.nvme_host import (
    MODES,
    NQN,
    Host,
    add_listener,
    add_namespace,
    address_of,
    controllers,
    serve_nvme,
)
from harness.serving import BDEV, create_bdev, serve_blk


@pytest.mark.parametrize("mode", MODES)
def test_save_and_load(daemon, mode):
    path = serve_nvme(daemon, create_bdev(daemon, "uring"), mode=mode)
    add_namespace(daemon, create_bdev(daemon, name="more"), nsid=9, eui64="00-11-22-33-44-55-66-7f")
    before = daemon.rpc("nvmf_get_subsystems")
    assert before[0]["listen_addresses"] == [{**address_of(path.parent), "adrfam": "unknown"}]
    assert before[0]["namespaces"][1]["eui64"] == "001122334455667F"
    with Host(path) as host:
        host.start().write(0, b"s" * 512)
        restart_from_saved(daemon)
    assert daemon.rpc("nvmf_get_subsystems") == before
    with Host(path) as host:
        assert host.start().read(0, 512) == b"s" * 512
        assert controllers(daemon)[0]["doorbells"] == mode


def test_what_is_for_tcp_leaves_vfio_user_alone(daemon):
    def subtypes():
        return [each["subtype"] for each in daemon.rpc("nvmf_get_subsystems")]

    assert subtypes() == []
    daemon.rpc("nvmf_create_transport", trtype="VFIOUSER")
    daemon.rpc("nvmf_create_subsystem", nqn=NQN)
    address = address_of(daemon.dir)
    daemon.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address, sock_impl="ssl")
    assert subtypes() == ["NVMe"]
    daemon.rpc("nvmf_create_transport", trtype="TCP")
    assert subtypes() == ["Discovery", "NVMe"]


def test_refusals_say_why_and_change_nothing(daemon):
    daemon.rpc("nvmf_create_subsystem", nqn=f"{NQN}0")
    with pytest.raises(RpcError, match="nvmf_create_transport"):
        add_listener(daemon, "early", f"{NQN}0")
    here = address_of(serve_nvme(daemon, create_bdev(daemon)).parent)
    free = {"bdev_name": create_bdev(daemon, name="free")}
    before = daemon.rpc("nvmf_get_subsystems")
    taken_uuid = before[1]["namespaces"][0]["uuid"]
    for method, params, words in [
        ("create_transport", {"trtype": "RDMA"}, "'RDMA' is not supported; use TCP or VFIOUSER"),
        ("create_transport", {"trtype": "vfiouser"}, "exists already"),
        ("create_subsystem", {"nqn": NQN}, "exists already"),
        ("create_subsystem", {"nqn": "disks"}, "is not like"),
        ("create_subsystem", {"nqn": f"{NQN}2", "serial_number": "9" * 21}, "serial_number"),
        ("create_subsystem", {"nqn": f"{NQN}2", "passthrough": True}, "passthrough"),
        ("delete_subsystem", {"nqn": f"{NQN}2"}, "no subsystem"),
        ("get_subsystems", {"nqn": f"{NQN}2"}, "no subsystem"),
        ("subsystem_add_ns", {"namespace": BDEV}, "must be an object"),
        ("subsystem_add_ns", {"namespace": {"bdev_name": BDEV}}, "claimed by subsystem"),
        ("subsystem_add_ns", {"namespace": {"bdev_name": "none"}}, "none"),
        ("subsystem_add_ns", {"namespace": {**free, "nsid": 1}}, "in use"),
        ("subsystem_add_ns", {"namespace": {**free, "nsid": 33}}, "max_namespaces"),
        ("subsystem_add_ns", {"namespace": {**free, "uuid": taken_uuid}}, "the same uuid"),
        ("subsystem_add_ns", {"namespace": {**free, "nguid": "ABC"}}, "32 hexadecimal"),
        ("subsystem_add_ns", {"namespace": {**free, "ptpl_file": "f"}}, "ptpl_file"),
        ("subsystem_remove_ns", {"nsid": 2}, "no namespace 2"),
        ("subsystem_add_listener", {"listen_address": here}, "in use"),
        ("subsystem_add_listener", {"listen_address": {**here, "trtype": "RDMA"}}, "'RDMA'"),
        ("subsystem_add_listener", {"listen_address": address_of(daemon.dir / "no")}, "folder"),
        ("subsystem_remove_listener", {"listen_address": address_of(daemon.dir)}, "not listen"),
    ]:
        with pytest.raises(RpcError, match=words):
            nqn = {"nqn": NQN} if method.startswith("subsystem") else {}
            daemon.rpc(f"nvmf_{method}", **nqn, **params)
    assert daemon.rpc("nvmf_get_subsystems") == before
    assert add_namespace(daemon, "free") == 2


@pytest.mark.parametrize("method", ["nvmf_subsystem_remove_listener", "nvmf_delete_subsystem"])
def test_removal_drops_the_client_and_keeps_the_bdev(daemon, method):
    path = serve_nvme(daemon, create_bdev(daemon))
    with Host(path) as host:
        host.start().write(0, b"k" * 512)
        address = {"listen_address": address_of(path.parent)} if "listener" in method else {}
        daemon.rpc(method, nqn=NQN, **address)
        with pytest.raises(ConnectionResetError):
            host.client.reply()
    assert not path.exists()
    with Host(add_listener(daemon, "again") if address else serve_nvme(daemon, BDEV)) as host:
        assert host.start().read(0, 512) == b"k" * 512


def test_a_shared_namespace_leaves_room_for_a_controller(daemon):
    serve_nvme(daemon)
    namespace = {"bdev_name": create_bdev(daemon)}
    daemon.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace, shared=True)
    restart_from_saved(daemon)
    assert serve_blk(daemon, BDEV).exists()

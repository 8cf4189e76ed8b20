"""Linux's NVMe/TCP driver as the host, with the daemon inside the same guest."""

import json
import shlex
from contextlib import contextmanager

import pytest

from guest.checks import GUEST_PATIENCE_S, fio_arguments, verifying
from guest.inside import Inside
from harness.nvme_host import NQN
from harness.nvme_tcp_host import HOST
from harness.serving import BDEV
from harness.wait import wait_until

DEVICE = "/dev/nvme0n1"
HOST_ID = "11111111-2222-3333-4444-555555555555"


class Target:
    def __init__(self, guest):
        self.guest, self.inside = guest, Inside(guest, "guest.inside.nvme_tcp_target")
        [(self.image, self.v4, self.v6)] = self.inside.run("serve")
        self.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)

    def rpc(self, method, **params):
        return self.inside.run("call", method, params)[0]

    def nvme(self, verb, address, host=HOST):
        where = f"-t tcp -a {address['traddr']} -s {address['trsvcid']}"
        return f"nvme {verb} {where} -q {host} -I {HOST_ID}"

    @contextmanager
    def connected(self, *addresses):
        for address in addresses:
            options = f"-n {NQN} --hdr-digest --data-digest --reconnect-delay=1 -k 30"
            self.guest.run(f"{self.nvme('connect', address)} {options}")
        self.guest.wait_until(f"[ -b {DEVICE} ]")
        yield
        self.guest.run(f"nvme disconnect -n {NQN}")
        self.guest.wait_until(f"[ ! -e {DEVICE} ]")

    def wait_for_writes(self):
        def count():
            return self.rpc("bdev_get_iostat", name=BDEV)["bdevs"][0]["num_write_ops"]

        enough = count() + 64
        wait_until(lambda: count() > enough, "the guest's writes", GUEST_PATIENCE_S)


@pytest.fixture(scope="module")
def target(shared_boot):
    guest = shared_boot(modules=["crc32c_generic", "nvme-tcp"])
    guest.run("ip link set lo up")
    return Target(guest)


def test_a_listed_host_discovers_and_another_gets_nothing(target):
    log = json.loads(target.guest.output(f"{target.nvme('discover', target.v4)} -o json"))
    assert [(r["subnqn"], r["adrfam"], r["traddr"], r["trsvcid"]) for r in log["records"]] == [
        (NQN, "ipv4", "127.0.0.1", target.v4["trsvcid"]),
        (NQN, "ipv6", "::1", target.v6["trsvcid"]),
    ]
    assert NQN not in target.guest.output(target.nvme("discover", target.v4, f"{HOST}2"))
    stranger = f"{target.nvme('connect', target.v4, f'{HOST}2')} -n {NQN}"
    assert target.guest.run(stranger, check=False).status
    assert "is not allowed" in target.guest.output("dmesg")


def test_data_is_kept_with_both_digests_and_namespaces_come_and_go(target):
    guest, smaller = target.guest, ["--size=3m"]
    with target.connected(target.v4):
        direct = ["--ioengine=libaio", "--direct=1", "--iodepth=32", "--end_fsync=1"]
        guest.run(shlex.join(fio_arguments(DEVICE, 512, 1) + smaller + direct))
        guest.run(shlex.join([*fio_arguments(target.image, 512, 1), *smaller, "--verify_only"]))
        guest.run(f"blkdiscard -f {DEVICE}; cmp -n 16M /dev/zero {target.image}")

        target.rpc("bdev_null_create", name="more", num_blocks=64, block_size=512)
        target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "more"})
        guest.wait_until("[ -b /dev/nvme0n2 ]")
        target.rpc("bdev_null_create", name="other", num_blocks=128, block_size=512)
        target.inside.run("swap_namespace", 2, "other")
        guest.wait_until("grep -qx 128 /sys/block/nvme0n[23]/size")
        assert "identifiers changed" not in guest.output("dmesg")
        target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=2)
        guest.wait_until("[ ! -e /dev/nvme0n2 -a ! -e /dev/nvme0n3 ]")


def test_the_driver_follows_ana_and_outlives_a_take_over_and_a_kill(target):
    with target.connected(target.v4, target.v6), verifying(target.guest, [DEVICE]):
        target.wait_for_writes()
        for address, state in ((target.v6, "optimized"), (target.v4, "inaccessible")):
            change = {"nqn": NQN, "listen_address": address, "ana_state": state}
            target.rpc("nvmf_subsystem_listener_set_ana_state", **change)
        target.guest.wait_until("grep -q inaccessible /sys/block/nvme0c0n1/ana_state")
        target.wait_for_writes()
        target.guest.run("dmesg -C")
        target.inside.run("take_over")
        target.wait_for_writes()
        assert "nvme" not in target.guest.output("dmesg")
        target.inside.run("kill_and_start")
        target.wait_for_writes()
        assert "Successfully reconnected" in target.guest.output("dmesg")

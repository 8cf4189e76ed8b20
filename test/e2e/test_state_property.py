"""After any calls, a restart or a take-over gives the same set-up, and the same bytes are served.

PENSTOCK_RESTARTS sets how many restarts there are in all. A failure prints its seed's calls.
"""

import difflib
import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.crypto import PASSPHRASE, QUICK, bdev_names, halves, secret_file
from harness.daemon import DaemonError, RpcError
from harness.disk import DiskError
from harness.fabric import FOR_EVER, write_key
from harness.memory import MIB
from harness.nbd import SOCKET, Client, NbdError
from harness.nvme_host import Host, address_of
from harness.nvme_tcp_host import HOST, listen, serve_tcp
from harness.raid import arrays
from harness.scsi import ScsiDisk, attach_scsi
from harness.serving import create_bdev, image_path
from harness.survival import STATE_FILE, crash, saved_calls
from harness.wait import wait_until

RESTARTS_PER_SEED = 10
SEEDS = int(os.environ.get("PENSTOCK_RESTARTS", "80")) // RESTARTS_PER_SEED
CALLS_PER_RESTART = 30
NBD_CALLS_PER_RESTART = 3
CRYPTO_CALLS_PER_RESTART = 3
REMOTE_CALLS_PER_RESTART = 8

# Few names, so that they collide and pass from one object to another.
NAMES = ["a", "b", "c", "d", "ap0", "EE_b"]
VOLUMES = ["u", "v", "w"]
NQNS = [f"nqn.2024-01.org.example:{name}" for name in "xy"]
LATENCIES = {f"{a}_{b}_latency": 0 for a in ("avg", "p99") for b in ("read", "write")}


class Operator:
    """Makes random calls. Many fail, which is part of the test."""

    def __init__(self, daemon, seed):
        self.daemon, self.random, self.stores = daemon, random.Random(seed), 0
        self.pick = self.random.choice
        self.passphrase = secret_file(daemon, PASSPHRASE)
        self.call("nvmf_create_transport", trtype="VFIOUSER")

    def call(self, method, **params):
        try:
            outcome = self.daemon.rpc(method, **params)
        except RpcError as error:
            outcome = error.message
        print(method, params, "->", outcome)

    def bdevs(self):
        # The names of volumes are random, and would make each run of a seed differ.
        return sorted(self.daemon.rpc("bdev_get_bdevs"), key=lambda bdev: bdev["name"][36:])

    def disk(self):
        """Any name of a bdev that is there, or now and then of one that is not."""
        bdevs = self.bdevs()
        if not bdevs or self.random.random() < 0.15:
            return self.pick([*NAMES, self.volume()])
        bdev = self.pick(bdevs)
        return self.pick([bdev["name"], *bdev["aliases"]])

    def store(self):
        return self.pick([s["name"] for s in self.daemon.rpc("bdev_lvol_get_lvstores")] or ["s0"])

    def volume(self):
        return f"{self.store()}/{self.pick(VOLUMES)}"

    def new_store_name(self):
        """Of two stores with one name, the one that is found first is opened."""
        self.stores += 1
        return f"s{self.stores}"

    def make_file(self, size_mib=24):
        """A second bdev on a file would wait seconds for its lock."""
        used = {b["driver_specific"].get("uring", {}).get("filename") for b in self.bdevs()}
        name = self.pick(NAMES)
        path = self.daemon.dir / f"{self.pick([name, name, self.pick(NAMES)])}.img"
        if str(path) in used:
            return
        if self.random.random() < 0.2:
            path.unlink(missing_ok=True)
        with path.open("ab") as image:
            image.truncate(max(size_mib * MIB, image.tell()))
        self.call("bdev_uring_create", name=name, filename=str(path))

    def change_bdev(self):
        name, disk, base = self.pick(NAMES), self.disk(), self.disk()
        method, params = self.pick(
            [
                ("bdev_uring_delete", {"name": disk}),
                ("bdev_delay_create", {"name": name, "base_bdev_name": base, **LATENCIES}),
                ("bdev_delay_delete", {"name": name}),
                ("bdev_error_create", {"base_name": base}),
                ("bdev_error_delete", {"name": disk}),
                ("bdev_split_create", {"base_bdev": base, "split_count": self.pick([1, 2, 3])}),
                ("bdev_split_delete", {"base_bdev": base}),
            ]
        )
        self.call(method, **params)

    def change_array(self):
        name, disk, level = self.pick(NAMES), self.disk(), self.pick(["0", "1", "1", "concat"])
        array = self.pick([each["name"] for each in arrays(self.daemon)] or [name])
        new = {"name": name, "raid_level": level, "strip_size_kb": 0 if level == "1" else 64}
        new |= {"base_bdevs": [disk, self.disk()], "superblock": self.pick([False, True])}
        method, params = self.pick(
            [
                *4 * [("create", new)],
                ("delete", {"name": array, "clear_sb": self.pick([False, True])}),
                ("add_base_bdev", {"raid_bdev": array, "base_bdev": disk}),
                ("remove_base_bdev", {"name": disk}),
                ("trust_base_bdev", {"name": disk}),
            ]
        )
        self.call(f"bdev_raid_{method}", **params)

    def make_volume(self):
        if self.random.random() < 0.4:
            self.call(
                "bdev_lvol_create_lvstore", bdev_name=self.disk(), lvs_name=self.new_store_name()
            )
        params = {"lvol_name": self.pick(VOLUMES), "size_in_mib": 2, "thin_provision": True}
        self.call("bdev_lvol_create", lvs_name=self.store(), **params)

    def change_volume(self):
        volume, other, name = self.volume(), self.volume(), self.pick(VOLUMES)
        store, new_store = self.store(), self.new_store_name()
        method, params = self.pick(
            [
                ("snapshot", {"lvol_name": volume, "snapshot_name": name}),
                ("clone", {"snapshot_name": volume, "clone_name": name}),
                ("rename", {"old_name": volume, "new_name": name}),
                ("rename", {"old_name": volume, "new_name": name}),
                ("revert", {"lvol_name": volume, "snapshot_name": other}),
                ("resize", {"name": volume, "size_in_mib": 3}),
                ("inflate", {"name": volume}),
                ("set_read_only", {"name": volume}),
                ("delete", {"name": volume}),
                ("rename_lvstore", {"old_name": store, "new_name": new_store}),
                ("delete_lvstore", {"lvs_name": store}),
            ]
        )
        self.call(f"bdev_lvol_{method}", **params)

    def change_setting(self):
        disk, group, rate = self.disk(), self.pick("gh"), self.pick([0, 10**5, 10**6])
        controller = self.pick(["blk0", "blk1", "scsi0"])
        pin = {"ctrlr": controller, "queue": self.pick([0, 1])}
        spacing = {"delay_base_us": self.pick([0, 5]), "iops_threshold": 60000}
        latency = {"latency_type": "p99_write", "latency_us": self.pick([0, 1, 2])}
        method, params = self.pick(
            [
                ("bdev_set_qos_limit", {"name": disk, "rw_ios_per_sec": rate}),
                ("bdev_set_qos_limit", {"name": disk, "group": self.pick([group, ""])}),
                ("bdev_set_qos_group", {"name": group, "rw_ios_per_sec": rate}),
                ("bdev_delete_qos_group", {"name": group}),
                ("bdev_enable_histogram", {"name": disk, "enable": bool(rate)}),
                ("bdev_delay_update_latency", {"delay_bdev_name": disk, **latency}),
                ("vhost_controller_set_coalescing", {"ctrlr": controller, **spacing}),
                ("queue_set_polling", {"ctrlr": controller, "poll_us": self.pick([0, 9])}),
                ("queue_pin", {**pin, "lcore": min(os.sched_getaffinity(0))}),
                ("queue_unpin", pin),
            ]
        )
        self.call(method, **params)

    def change_vhost(self):
        blk, scsi, disk = f"blk{self.pick(range(4))}", f"scsi{self.pick([0, 1])}", self.disk()
        target = {"ctrlr": scsi, "scsi_target_num": self.pick([0, 1, 2])}
        read_only = self.random.random() < 0.2
        method, params = self.pick(
            [
                ("create_blk_controller", {"ctrlr": blk, "dev_name": disk, "readonly": read_only}),
                ("create_blk_controller", {"ctrlr": blk, "dev_name": disk}),
                ("create_scsi_controller", {"ctrlr": scsi, "delay": read_only}),
                ("start_scsi_controller", {"ctrlr": scsi}),
                ("scsi_controller_add_target", {**target, "bdev_name": disk}),
                ("scsi_controller_remove_target", target),
                ("delete_controller", {"ctrlr": self.pick([blk, blk, scsi])}),
            ]
        )
        self.call(f"vhost_{method}", **params)

    def change_nvme(self):
        nqn, nsid = self.pick(NQNS), self.pick([1, 2])
        folder = self.daemon.dir / nqn[-1]
        folder.mkdir(exist_ok=True)
        namespace = {"namespace": {"bdev_name": self.disk(), "nsid": self.pick([0, nsid])}}
        listener = {"listen_address": address_of(folder)}
        method, params = self.pick(
            [
                *2 * [("create_subsystem", {})],
                *3 * [("subsystem_add_ns", namespace)],
                *2 * [("subsystem_add_listener", listener)],
                ("subsystem_remove_ns", {"nsid": nsid}),
                self.pick([("subsystem_remove_listener", listener), ("delete_subsystem", {})]),
            ]
        )
        self.call(f"nvmf_{method}", nqn=nqn, **params)
        if method == "subsystem_add_ns":
            self.call("nvmf_subsystem_add_host", nqn=nqn, host=NQNS[nsid - 1])
        if method == "subsystem_remove_ns":
            self.call("nvmf_subsystem_remove_host", nqn=nqn, host=NQNS[nsid - 1])
            self.call("nvmf_subsystem_allow_any_host", nqn=nqn, allow_any_host=nsid == 1)

    def change_nbd(self, chance):
        """It has random numbers of its own, and takes what the other calls have left."""
        name, bdevs = chance.choice("ef"), self.bdevs()
        snapshots = [
            b["name"] for b in bdevs if b["driver_specific"].get("lvol", {}).get("snapshot")
        ]
        export = {"name": name, "socket": SOCKET, "writable": chance.random() < 0.5}
        export["bdev_name"] = chance.choice([bdev["name"] for bdev in bdevs] or NAMES)
        if snapshots and not export["writable"]:
            export |= {key: chance.choice(snapshots) for key in ("bdev_name", "changed_since")}
        method, params = chance.choice(
            [
                *3 * [("nbd_create_export", export)],
                ("nbd_delete_export", {"name": name}),
                ("queue_set_polling", {"ctrlr": f"nbd:{name}", "poll_us": chance.choice([0, 9])}),
            ]
        )
        self.call(method, **params)

    def change_crypto(self, chance):
        """As change_nbd(). Its bdevs have names of their own."""
        name, key = chance.choice(["k0", "k1"]), chance.choice(["key0", "key1"])
        free = [bdev["name"] for bdev in self.bdevs() if not bdev["claimed"]]
        new = {"name": name, "base_bdev_name": chance.choice(free or NAMES)}
        digits = halves(chance.randbytes(32))
        luks = {"base_bdev_name": new["base_bdev_name"], "key_file": self.passphrase}
        method, params = chance.choice(
            [
                *2 * [("accel_crypto_key_create", {"name": key, **digits})],
                ("accel_crypto_key_destroy", {"key_name": key}),
                ("bdev_crypto_create", {**new, "key_name": key}),
                ("bdev_crypto_create", {**new, **digits}),
                ("bdev_crypto_delete", {"name": name}),
                *2 * [("bdev_luks_open", {**new, **luks})],
                ("bdev_luks_close", {"name": name}),
            ]
        )
        if method == "bdev_luks_open":
            self.call("bdev_luks_format", **luks, **QUICK, version=1)
        self.call(method, **params)

    def change_remote(self, addresses, key_path):
        """`addresses` are each subsystem's. The last subsystem needs TLS."""
        name, nqn, key = self.pick(["r0", "r1"]), self.pick(NQNS), self.pick(["p", "q"])
        address = self.pick(addresses[nqn])
        path = {"name": name, "subnqn": nqn, "hostnqn": HOST, **address}
        path |= {"hdgst": self.pick([False, True]), **self.pick([{}, FOR_EVER])}
        if nqn == NQNS[-1]:
            path["psk"] = key
        policy = {"policy": self.pick(["active_passive", "active_active"])}
        policy["selector"] = self.pick(["round_robin", "queue_depth"])
        method, params = self.pick(
            [
                *6 * [("bdev_nvme_attach_controller", path)],
                ("bdev_nvme_detach_controller", {"name": name, **self.pick([{}, address])}),
                ("bdev_nvme_reset_controller", {"name": name}),
                ("bdev_nvme_set_multipath_policy", {"name": f"{name}n1", **policy}),
                *2 * [("keyring_file_add_key", {"name": key, "path": key_path})],
            ]
        )
        self.call(method, **params)
        for unused in (k for k in self.daemon.rpc("keyring_get_keys") if k["refcnt"] == 1):
            if self.random.random() < 0.1:
                self.call("keyring_file_remove_key", name=unused["name"])

    def move(self):
        """Some are left ready, for later calls to meet."""
        size = self.pick([24, 24, 30])
        if self.random.random() < 0.7:
            self.make_file(size)
        completes = self.random.random() < 0.8
        free = [bdev["name"] for bdev in self.bdevs() if not bdev["claimed"]] or ["a"]
        names = {"src_name": self.disk(), "dst_name": self.pick(free)}
        self.call("bdev_move", **names, auto_complete=completes)
        self.settle()

    def settle(self):
        def is_running():
            jobs = self.daemon.rpc("bdev_get_jobs")
            return any((job["kind"], job["state"]) == ("move", "running") for job in jobs)

        wait_until(lambda: not is_running(), "the moves")

    def end_moves(self):
        for job in self.daemon.rpc("bdev_get_jobs"):
            if job["state"] == "ready":
                self.call(f"bdev_job_{self.pick(['cancel', 'complete'])}", id=job["id"])

    def act(self):
        actions = {
            self.make_file: 3,
            self.change_bdev: 6,
            self.change_array: 3,
            self.make_volume: 2,
            self.change_volume: 3,
            self.change_setting: 3,
            self.change_vhost: 4,
            self.change_nvme: 2,
            self.move: 2,
        }
        self.random.choices(list(actions), list(actions.values()))[0]()


def without(value, *keys):
    """`value`, less those keys at any depth."""
    if isinstance(value, dict):
        return {key: without(item, *keys) for key, item in value.items() if key not in keys}
    return [without(item, *keys) for item in value] if isinstance(value, list) else value


def unordered(items):
    return sorted(json.dumps(item, sort_keys=True) for item in items)


def differences(before, after):
    lines = list(difflib.unified_diff(before, after, n=0))
    print(*lines, sep="\n")
    return len(lines)


def set_up_of(daemon):
    """A target's `id` counts from the start, and a reason for waiting may be put in other words.

    What a clone has overwritten counts as shared until the store's next commit, up to a second on.
    """
    passing = ("id", "error", "block_size_override", "num_own_clusters", "num_shared_clusters")
    wait_for_no_guest(daemon)
    wait_for_no_job(daemon)
    queries = (
        "bdev_get_bdevs",
        "vhost_get_controllers",
        "nvmf_get_subsystems",
        "nbd_get_exports",
        "bdev_lvol_get_lvols",
    )
    set_up = {query: unordered(without(daemon.rpc(query), *passing)) for query in queries}
    set_up["arrays"] = unordered(without(arrays(daemon), *passing))
    groups = daemon.rpc("bdev_get_qos_groups")
    set_up["groups"] = unordered({**group, "bdevs": sorted(group["bdevs"])} for group in groups)
    for subsystem in daemon.rpc("framework_get_subsystems"):
        name = subsystem["subsystem"]
        set_up[name] = unordered(daemon.rpc("framework_get_config", name=name))
    return set_up


def saved_set_up(daemon):
    """That a leg has been rebuilt is saved a moment later. set_up_of() has the legs' states."""
    return unordered(without(saved_calls(daemon), "session", "in_sync"))


def wait_for_no_guest(daemon):
    wait_until(
        lambda: not any(each["sessions"] for each in daemon.rpc("vhost_get_controllers")),
        "the front ends to leave",
    )
    wait_until(
        lambda: not any(each["connections"] for each in daemon.rpc("nbd_get_exports")),
        "the NBD clients to leave",
    )


def wait_for_no_job(daemon):
    wait_until(
        lambda: not any("process" in each for each in arrays(daemon)), "mirrors' jobs to end"
    )


def bdevs_and_calls(daemon):
    """A LUKS bdev's call is listed once the bdev has been offered to all that wait for it."""
    calls = daemon.rpc("framework_get_config", name="bdev")
    opened = [call["params"]["name"] for call in calls if call["method"] == "bdev_luks_open"]
    return {*bdev_names(daemon), *(("call", name) for name in opened)}


def wait_for_bdevs(daemon, before):
    """A start does not wait for LUKS volumes."""
    wait_until(lambda: before <= bdevs_and_calls(daemon), "the bdevs to be back")


def trust_first_legs(daemon):
    """Legs that differed may be alike by the next start, which compares them again."""
    wait_for_no_job(daemon)
    while unverified := [each for each in arrays(daemon) if each["health"] == "unverified"]:
        daemon.rpc("bdev_raid_trust_base_bdev", name=unverified[0]["base_bdevs_list"][0]["name"])
        wait_for_no_job(daemon)


def served_disks(daemon):
    """Yields a label, a function that reads the first block, and one that writes it."""
    for controller in daemon.rpc("vhost_get_controllers"):
        name, details = controller["ctrlr"], controller["backend_specific"]
        if details.get("block", {}).get("bdev"):
            with attach_blk(controller["socket"]) as disk:
                yield (name, disk.serial()), *accessors(disk)
        elif details.get("scsi") and Path(controller["socket"]).exists():
            with attach_scsi(controller["socket"]) as first:
                for target in details["scsi"]:
                    number = target["scsi_dev_num"]
                    yield (name, number), *accessors(ScsiDisk(first.front_end, number))
    for export in daemon.rpc("nbd_get_exports"):
        if export["state"] == "serving":
            with Client(daemon).go(export["name"]) as client:
                yield ("nbd", export["name"]), *accessors(client)
    for subsystem in daemon.rpc("nvmf_get_subsystems"):
        for address in subsystem["listen_addresses"] if subsystem["namespaces"] else []:
            with Host(Path(address["traddr"], "cntrl")) as host:
                host.start()
                for nsid in (namespace["nsid"] for namespace in subsystem["namespaces"]):
                    yield (subsystem["nqn"], nsid), lambda n=nsid, h=host: h.read(0, 512, n), None


def accessors(disk):
    return lambda: disk.read(0, 512), lambda data: disk.write(0, data)


def bytes_served(daemon):
    """A store's base can be served read-only, and its superblock is written at each start.

    So it is compared by its UUID. That is one block of AES, and so stays the same in ciphertext,
    where nothing tells a superblock from other data.
    """
    blocks = {label: read() for label, read, _ in served_disks(daemon)}
    encrypts = {"k0", "k1"} & set(bdev_names(daemon))
    return {
        label: block[32:48] if encrypts or block[:4] == b"PENS" else block
        for label, block in blocks.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_restart_changes_nothing(start_daemon, seed):
    daemon = start_daemon(*STATE_FILE)
    operator, disks_served = Operator(daemon, seed), 0
    nbd_chance, crypto_chance = random.Random(seed), random.Random(seed)
    for turn in range(RESTARTS_PER_SEED):
        for _ in range(CRYPTO_CALLS_PER_RESTART):
            operator.change_crypto(crypto_chance)
        for _ in range(CALLS_PER_RESTART):
            operator.act()
        operator.end_moves()
        trust_first_legs(daemon)
        for _ in range(NBD_CALLS_PER_RESTART):
            operator.change_nbd(nbd_chance)
        for label, _, write in served_disks(daemon):
            with suppress(DiskError, NbdError):
                if write:
                    write((nbd_chance if label[0] == "nbd" else operator.random).randbytes(512))
        served, set_up = bytes_served(daemon), set_up_of(daemon)
        saved, bdevs = saved_set_up(daemon), bdevs_and_calls(daemon)
        print("restart")
        (daemon.restart, lambda: crash(daemon), daemon.take_over)[turn % 3]()
        wait_for_bdevs(daemon, bdevs)
        for query, items in set_up_of(daemon).items():
            assert not differences(set_up[query], items), query
        assert not differences(saved, saved_set_up(daemon))
        assert bytes_served(daemon) == served
        wait_for_no_guest(daemon)
        disks_served += len(served)
    assert disks_served, "this seed tests no guest's data"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(max(SEEDS // 4, 1)))
def test_nor_with_remote_controllers_and_keys(start_daemon, seed):
    """Apart, and with one kill, since a remote disk's guests then wait for seconds."""
    target, daemon = start_daemon(), start_daemon(*STATE_FILE)
    key_path, addresses = write_key(target.dir / "key", bytes(32)), {}
    target.rpc("keyring_file_add_key", name="k", path=key_path)
    for nqn in NQNS:
        serve_tcp(target, create_bdev(target, "uring", nqn[-1]), nqn=nqn, allow_any_host=False)
        with image_path(target, nqn[-1]).open("r+b") as image:
            image.write(nqn.encode())
        psk = {"psk": "k"} if nqn == NQNS[-1] else {}
        target.rpc("nvmf_subsystem_add_host", nqn=nqn, host=HOST, **psk)
        addresses[nqn] = [listen(target, nqn, secure_channel=bool(psk)) for _ in range(3)]
    daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=1000)

    def remote_set_up():
        queries = "bdev_nvme_get_controllers", "keyring_get_keys"
        set_up = set_up_of(daemon) | {
            query: unordered(without(daemon.rpc(query), "counters")) for query in queries
        }
        return sorted(re.sub(r'"cntlid": \d+', "", x) for xs in set_up.values() for x in xs)

    def takes_over():
        """It is refused while a path is down, as after a stall of the machine."""
        old = daemon.process
        try:
            daemon.take_over()
        except DaemonError:
            if daemon.process is not old:
                raise
        return daemon.process is not old

    operator, disks_served = Operator(daemon, seed), 0
    for turn in range(RESTARTS_PER_SEED):
        for _ in range(REMOTE_CALLS_PER_RESTART):
            operator.change_remote(addresses, key_path)
            operator.change_vhost()
        served, set_up, saved = bytes_served(daemon), remote_set_up(), saved_set_up(daemon)
        if turn == RESTARTS_PER_SEED - 1:
            crash(daemon)
        else:
            wait_until(takes_over, "a take-over") if turn % 2 else daemon.restart()
        wait_until(lambda was=set_up: not differences(was, remote_set_up()), "the same set-up")
        assert not differences(saved, saved_set_up(daemon))
        assert bytes_served(daemon) == served
        wait_for_no_guest(daemon)
        disks_served += len(served)
    assert disks_served, "this seed tests no guest's data"
    daemon.stop()

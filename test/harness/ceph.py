"""A real Ceph cluster of one monitor and one OSD, on loopback, with its data in memory."""

import json
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.wait import TIMEOUT_S, freeze

POOL = "disks"

CONFIG = """\
[global]
fsid = {fsid}
mon_host = {mon_host}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
keyring = {dir}/keyring
run_dir = {dir}
crash_dir = {dir}
admin_socket =
log_file = {dir}/$name.log
mon_cluster_log_file = {dir}/cluster.log
mon_data = {dir}/mon
mon_data_avail_crit = 0
mon_allow_pool_size_one = true
paxos_propose_interval = 0.02
osd_data = {dir}/osd
osd_objectstore = memstore
memstore_device_bytes = 1073741824
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
osd_class_update_on_start = false
osd_op_queue = wpq
osd_heartbeat_grace = 600
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Ceph:
    """It does not run until start()."""

    def __init__(self) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="ceph"))
        self.config_file, self.keyring = self.dir / "ceph.conf", self.dir / "keyring"
        self.fsid = str(uuid.uuid4())
        self.mon_host = f"v2:127.0.0.1:{free_port()}"
        self.key = ""
        self._daemons: list[subprocess.Popen[bytes]] = []

    def run(self, program: str, *words: str | Path) -> bytes:
        command = [program, "-c", self.config_file, *words]
        done = subprocess.run(command, capture_output=True, timeout=3 * TIMEOUT_S, check=False)
        assert done.returncode == 0, f"{command}: {done.stderr.decode()}"
        return done.stdout

    def _spawn(self, program: str, name: str) -> None:
        with (self.dir / "daemons.log").open("ab") as log:
            command = [program, "-c", str(self.config_file), "-i", name, "-f"]
            self._daemons.append(subprocess.Popen(command, stdout=log, stderr=log))

    def _add_key(self, name: str, *capabilities: str) -> None:
        caps = [word for cap in capabilities for word in ("--cap", *cap.split(" ", 1))]
        self.run("ceph-authtool", self.keyring, "--gen-key", "-n", name, *caps)

    def start(self) -> None:
        self.config_file.write_text(CONFIG.format(**vars(self)))
        self.keyring.touch()
        self._add_key("mon.", "mon allow *")
        self._add_key("client.admin", "mon allow *", "osd allow *")
        self._add_key("osd.0", "mon allow profile osd", "osd allow *")
        self.key = self.run("ceph-authtool", self.keyring, "--print-key").decode().strip()

        monmap = self.dir / "monmap"
        monitor = ["--addv", "a", f"[{self.mon_host}]"]
        self.run("monmaptool", "--create", "--fsid", self.fsid, *monitor, monmap)
        self.run("ceph-mon", "--mkfs", "-i", "a", "--monmap", monmap)
        self._spawn("ceph-mon", "a")

        osd_uuid = str(uuid.uuid4())
        (self.dir / "osd").mkdir()
        self.run("ceph", "osd", "create", osd_uuid)
        self.run("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", osd_uuid)
        self._spawn("ceph-osd", "0")
        self.run("ceph", "osd", "pool", "create", POOL, "1")

    def rbd(self, *words: str) -> bytes:
        return self.run("rbd", "--pool", POOL, *words)

    def create_image(self, name: str, size_mib: int) -> str:
        self.rbd("create", name, "--size", str(size_mib))
        return name

    def export(self, name: str) -> bytes:
        return self.rbd("export", "--no-progress", name, "-")

    def used_bytes(self, name: str) -> int:
        return int(json.loads(self.rbd("du", "--format=json", name))["images"][0]["used_size"])

    def lock_holders(self, name: str) -> list[dict[str, str]]:
        """Each has an `id`, a `locker` and an `address`."""
        return list(json.loads(self.rbd("lock", "ls", "--format=json", name)))

    def blocklist(self, address: str) -> None:
        """Returns once the OSD acts on it."""
        self.run("ceph", "osd", "blocklist", "add", address)
        # A new client has the newest map, and the OSD answers it only when it has that too.
        self.rbd("ls")

    @contextmanager
    def paused_osd(self) -> Iterator[None]:
        freeze(self._daemons[-1].pid)
        try:
            yield
        finally:
            self._daemons[-1].send_signal(signal.SIGCONT)

    def close(self) -> None:
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.dir)

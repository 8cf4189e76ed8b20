"""The NVMe/TCP target's keys, with OpenSSL's own client as the host."""

import base64
import hmac
import socket
import struct
import subprocess
import zlib
from contextlib import contextmanager

import pytest

from harness.nvme_host import NQN
from harness.nvme_tcp_host import (
    CONNECT,
    DISCOVERY,
    FABRICS,
    HOST,
    INVALID_HOST,
    Connection,
    connect_data,
    listen,
    serve_tcp,
)
from harness.wait import TIMEOUT_S

OTHER_NQN, OTHER_HOST = f"{NQN}2", f"{HOST}2"
FIRST, SECOND = b"1" * 32, b"2" * 32


def give_key(daemon, nqn, host, key):
    path = daemon.dir / f"key{len(daemon.rpc('keyring_get_keys'))}"
    path.touch(0o600)
    text = base64.b64encode(key + struct.pack("<I", zlib.crc32(key))).decode()
    path.write_text(f"NVMeTLSkey-1:00:{text}:")
    daemon.rpc("keyring_file_add_key", name=path.name, path=str(path))
    daemon.rpc("nvmf_subsystem_add_host", nqn=nqn, host=host, psk=path.name)


@contextmanager
def secured(address, key):
    """A connection that has proved HOST's key to NQN, and has yet to send its Connect."""
    identity = f"NVMe0R01 {HOST} {NQN}"
    label = b"".join(bytes([len(x)]) + x.encode() for x in ("tls13 nvme-tls-psk", identity))
    psk = hmac.digest(hmac.digest(b"", key, "sha256"), b"\0\x20" + label + b"\1", "sha256")
    command = ["openssl", "s_client", "-quiet", "-psk", psk.hex(), "-psk_identity", identity]
    command += ["-connect", f"{address['traddr']}:{address['trsvcid']}"]
    with Connection(address) as connection:
        connection.socket.close()
        connection.socket, far = socket.socketpair()
        connection.socket.settimeout(TIMEOUT_S)
        with far:
            client = subprocess.Popen(command, stdin=far, stdout=far)
        try:
            yield connection.initialize()
        finally:
            client.kill()
            client.wait()


def connect(connection, nqn=NQN, host=HOST):
    return connection.run(FABRICS, 0, 31, nsid=CONNECT, data=connect_data(nqn, host)).status


@pytest.fixture
def address(daemon):
    serve_tcp(daemon)
    give_key(daemon, NQN, HOST, FIRST)
    return listen(daemon, secure_channel=True)


def test_a_key_serves_only_its_own_host_and_subsystem(daemon, address):
    serve_tcp(daemon, nqn=OTHER_NQN)
    daemon.rpc(
        "nvmf_subsystem_add_listener", nqn=OTHER_NQN, listen_address=address, secure_channel=True
    )
    give_key(daemon, NQN, OTHER_HOST, FIRST)
    give_key(daemon, OTHER_NQN, HOST, FIRST)
    for nqn, host, status in [
        (NQN, HOST, 0),
        (DISCOVERY, HOST, 0),
        (NQN, OTHER_HOST, INVALID_HOST),
        (DISCOVERY, OTHER_HOST, INVALID_HOST),
        (OTHER_NQN, HOST, INVALID_HOST),
    ]:
        with secured(address, FIRST) as connection:
            assert connect(connection, nqn, host) == status
    with pytest.raises(ConnectionError), secured(address, SECOND):
        pass


@pytest.mark.parametrize("nqn", [NQN, DISCOVERY])
def test_a_key_that_is_replaced_after_the_handshake_lets_nobody_in(daemon, address, nqn):
    with secured(address, FIRST) as connection:
        daemon.rpc("nvmf_subsystem_remove_host", nqn=NQN, host=HOST)
        give_key(daemon, NQN, HOST, SECOND)
        assert connect(connection, nqn) == INVALID_HOST
    with secured(address, SECOND) as connection:
        assert not connect(connection, nqn)

"""The vfio-user server: its handshake, its PCI function, and clients that get things wrong."""

import errno
import os
import struct
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness.memory import GIB, MIB, PAGE_BYTES, Region
from harness.nvme_host import CC, FLUSH, WRITE, Host, add_listener, controllers, serve_nvme
from harness.serving import create_bdev
from harness.vfio_user import (
    ACCESS,
    BAR0,
    CONFIG,
    DATA_EVENTFD,
    DATA_NONE,
    HEADER,
    MASK,
    MSIX,
    TRIGGER,
    Client,
    Command,
    RefusedError,
)
from harness.wait import wait_until


@pytest.fixture
def path(daemon):
    return serve_nvme(daemon, create_bdev(daemon))


def open_fds(daemon):
    """Those of the kinds that a client sends."""
    names = []
    for link in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return sum("eventfd" in name or "memfd" in name for name in names)


def capabilities(client):
    found, place = {}, client.read(CONFIG, 0x34, 1)
    while place:
        found[client.read(CONFIG, place, 1)] = place
        place = client.read(CONFIG, place + 1, 1)
    return found


@pytest.mark.parametrize(("proposed", "agreed"), [(0, 0), (1, 1), (9, 1)])
def test_version_is_no_more_than_proposed(path, proposed, agreed):
    with closing(Client(path)) as client:
        assert client.greet(proposed, max_msg_fds=1, other=2) == (agreed, {"max_msg_fds": 16})


def test_configuration_space(path):
    with Host(path) as host:
        client = host.start().client
        client.write(CONFIG, 0, 0)
        client.write(CONFIG, 0x10, 0xFFFFFFFF)
        assert client.read(CONFIG, 0) == 0x50531234
        assert client.read(CONFIG, 8) >> 8 == 0x010802
        assert client.read(CONFIG, 0x10) == 0xFFFFC004
        assert client.read(CONFIG, 0xFFC) == 0
        places = capabilities(client)
        assert client.read(CONFIG, places[0x11] + 2, 2) == 127

        client.write(CONFIG, places[0x10] + 8, 1 << 15, 2)  # a function level reset
        assert (host.status, client.read(BAR0, CC), client.read(CONFIG, 0x10)) == (0, 0, 4)


def test_wrong_commands_are_refused_and_change_nothing(daemon, path):
    with Host(path) as host, closing(Region(8 * GIB, MIB)) as short:
        client = host.start().client
        short.size = 2 * MIB
        host.route_vector(1)
        before = open_fds(daemon)
        for code, call in [
            (errno.ENOTSUP, lambda: client.call(99, b"", [short.fd])),
            (errno.EINVAL, lambda: client.read(BAR0, 0x3FFE)),
            (errno.EINVAL, lambda: client.read(BAR0, 2**64 - 2)),
            (errno.EINVAL, lambda: client.read(BAR0, 0, 8192)),
            (errno.EINVAL, lambda: client.read(2, 0)),
            (errno.EEXIST, lambda: client.map(host.memory.regions[0])),
            (errno.EINVAL, lambda: client.map(short)),
            (errno.ENOENT, lambda: client.unmap(0, PAGE_BYTES)),
            (errno.EINVAL, lambda: client.set_irqs(MSIX, DATA_EVENTFD | TRIGGER, 127, 2)),
            (errno.EINVAL, lambda: client.set_irqs(MSIX, DATA_EVENTFD | TRIGGER, 0, 1, short.fd)),
            (errno.EINVAL, lambda: client.set_irqs(MSIX, DATA_NONE | MASK, 0, 1)),
        ]:
            with pytest.raises(RefusedError) as refusal:
                call()
            assert refusal.value.errno == code
        host.write(0, bytes(512))
        assert host.status and open_fds(daemon) == before


def test_read_only_memory_is_never_written(path):
    with Host(path) as host, closing(Region(8 * GIB, MIB)) as rom:
        host.start().client.map(rom, flags=1)
        assert host.admin.run(6, 1, prp=(rom.address, 0)).status == 0x04
        host.client.unmap(rom.address, rom.size)


BROKEN = {
    "too_short": HEADER.pack(0, Command.RESET, 8, 0, 0),
    "too_long": HEADER.pack(0, Command.REGION_WRITE, 1 << 30, 0, 0),
    "a_reply": HEADER.pack(0, Command.RESET, 16, 1, 0),
    "no_payload": HEADER.pack(0, Command.DMA_MAP, 16, 0, 0),
    "no_data": HEADER.pack(0, Command.REGION_WRITE, 32, 0, 0) + ACCESS.pack(0, BAR0, 4),
    "second_version": HEADER.pack(0, Command.VERSION, 20, 0, 0) + struct.pack("<HH", 0, 0),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_message_drops_that_client_alone(daemon, path, name):
    with Host(add_listener(daemon, "other")) as other:
        other.start().write(0, b"a" * 512)
        other.route_vector(1)
        before = open_fds(daemon)
        with Host(path) as host:
            host.start().route_vector(1)
            host.client.socket.sendall(BROKEN[name])
            with pytest.raises(ConnectionResetError):
                host.client.reply()
        assert "dropped the client" in daemon.log
        wait_until(lambda: open_fds(daemon) == before)
        other.io.check(FLUSH, nsid=1)
    with Host(path) as host:
        assert host.status == 0
        assert host.start().read(0, 512) == b"a" * 512


def test_memory_that_is_taken_away_drops_the_client_and_spares_the_disk(daemon, path):
    with Host(path) as host, closing(Region(8 * GIB, MIB)) as extra:
        host.start().write(0, b"a" * 512)
        host.client.map(extra)
        os.ftruncate(extra.fd, 0)
        host.io.submit(WRITE, nsid=1, prp=(extra.address, 0))
        wait_until(lambda: not controllers(daemon))
    with Host(path) as host:
        assert host.start().read(0, 512) == b"a" * 512

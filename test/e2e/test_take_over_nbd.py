"""NBD's clients pass to a successor wherever they are: amid a handshake, a request or a reply."""

import json
import os
import random
import struct
import subprocess
from contextlib import ExitStack

import pytest

from harness.host import unread_bytes
from harness.memory import KIB, MIB
from harness.nbd import (
    ALLOCATION,
    HOLE,
    Client,
    Command,
    NbdError,
    Option,
    counted,
    export,
    export_info,
    request_bytes,
)
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, iostat
from harness.take_over import STEPS, fail_at, take_over_through_relay
from harness.wait import TIMEOUT_S, wait_until

# These two go on until their input ends, and fio until a signal. None of the three connects again.
LIBNBD_LOAD = """
import random, select, sys
chance, model = random.Random(1), bytearray(1 << 20)
while not select.select([sys.stdin], [], [], 0)[0]:
    cuts = sorted(chance.sample(range(len(model)), 9))
    pending = []
    for start, end in zip(cuts, cuts[1:]):
        model[start:end] = data = bytearray(chance.randbytes(end - start))
        pending.append(h.aio_pwrite(nbd.Buffer.from_bytearray(data), start))
    while h.aio_in_flight():
        h.poll(-1)
    assert all(map(h.aio_command_completed, pending))
    assert h.pread(len(model), 0) == model
"""
QEMU_IO_LOAD = """
set -o pipefail
for ((turn = 0; ; turn++)); do
    read -t 0 && break
    pattern=$((turn % 251))
    echo "write -q -P $pattern 4k 600k"
    echo "read -q -P $pattern 4k 600k"
    sleep 0.005
done | qemu-io -f raw "$0"
"""
FIO_LOAD = [
    "fio", "--name=v", "--thread", "--ioengine=nbd", "--rw=randwrite", "--bs=16k", "--size=1m",
    "--iodepth=16", "--verify=crc32c", "--verify_backlog=32", "--verify_fatal=1", "--time_based",
    "--verify_state_save=0", "--runtime=1h", "--output-format=json",
]  # fmt: skip


@pytest.fixture
def served(daemon):
    export(daemon, create_bdev(daemon, "uring"), writable=True)


def send_some(client, data):
    client.socket.sendall(data)
    wait_until(lambda: not unread_bytes(client.socket), "the daemon to read it")


@pytest.mark.slow
def test_libnbd_qemu_io_and_fio_verify_through_take_overs_that_fail_and_succeed(daemon):
    names = ["libnbd", "qemu", "fio"]
    uris = [export(daemon, create_bdev(daemon, "uring", n), n, writable=True) for n in names]
    commands = [
        ["/usr/bin/python3", "-m", "nbd", "-u", uris[0], "-c", LIBNBD_LOAD],
        ["bash", "-c", QEMU_IO_LOAD, uris[1]],
        [*FIO_LOAD, f"--uri={uris[2]}"],
    ]

    def all_go_on():
        for name in names:
            reads = iostat(daemon, name)["num_read_ops"]
            wait_until(lambda n=name, r=reads: iostat(daemon, n)["num_read_ops"] > r + 1, name)

    with ExitStack() as stack:
        loads = []
        for name, command in zip(names, commands, strict=True):
            log = stack.enter_context((daemon.dir / name).open("wb"))
            loads.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log))
            stack.callback(stack.enter_context(loads[-1]).kill)
        all_go_on()
        for step in STEPS:
            fail_at(daemon, step)
            all_go_on()
            daemon.take_over()
            all_go_on()
        loads[2].terminate()
        for load in loads:
            load.communicate(timeout=TIMEOUT_S)
    libnbd, qemu, fio = ((daemon.dir / name).read_text() for name in names)
    assert (loads[0].returncode, libnbd) == (0, "")
    assert (loads[1].returncode, qemu.replace("qemu-io> ", "").strip()) == (0, "")
    assert json.JSONDecoder().raw_decode(fio, fio.index("{"))[0]["jobs"][0]["error"] == 0


def test_half_a_request_and_half_a_reply_pass_with_no_wait_for_their_clients(daemon, served):
    data = random.Random(1).randbytes(4 * MIB)
    write = request_bytes(Command.WRITE, 5 * MIB + 3, MIB, cookie=7) + data[:MIB]
    with ExitStack() as stack:
        writer, reader = (stack.enter_context(Client(daemon).go()) for _ in range(2))
        reader.write(0, data)
        offsets = [0, 3 * MIB, *range(0, 40 * KIB, 4 * KIB)]
        lengths = [3 * MIB, MIB, *[4 * KIB] * 10]
        reads = {reader.submit(Command.READ, *r): r for r in zip(offsets, lengths, strict=True)}
        reader.submit(Command.DISC)
        wait_until(lambda: iostat(daemon)["num_read_ops"])
        writer.read_lengths[7] = 0
        for start, end in [(0, 9), (9, 28), (28, 300 * KIB)]:
            send_some(writer, write[start:end])
            daemon.take_over()
        writer.socket.sendall(write[300 * KIB :])
        assert writer.reply()[0] == 7
        assert writer.read(5 * MIB + 3, MIB) == data[:MIB]
        while reads:
            cookie, [payload] = reader.reply()
            offset, length = reads.pop(cookie)
            assert payload == data[offset : offset + length]
        assert reader.is_dropped()


def test_what_each_client_was_promised_passes(daemon, served):
    export(daemon, BDEV, "ro")
    with ExitStack() as stack:
        mapper = stack.enter_context(Client(daemon).go("e", ALLOCATION))
        simple = stack.enter_context(Client(daemon).go("ro", structured=False))
        os.truncate(image_path(daemon), 2 * DISK_BYTES)
        daemon.rpc("bdev_uring_rescan", name=BDEV)

        daemon.take_over()
        assert [export_info(daemon, name)["connections"] for name in ("e", "ro")] == [1, 1]
        assert mapper.status(0, MIB) == [[(MIB, HOLE)]]
        with pytest.raises(NbdError, match="beyond the disk's end"):
            mapper.read(DISK_BYTES, 512)
        simple.submit(Command.WRITE, 0, 1, b"x")
        assert struct.unpack(">II8x", simple.receive(16)) == (0x67446698, 1)
        assert stack.enter_context(Client(daemon).go()).size == 2 * DISK_BYTES
        daemon.rpc("nbd_delete_export", name="e")
        assert mapper.is_dropped()


def test_a_handshake_passes_amid_an_option(daemon, served):
    data = counted("e") + bytes(2)
    go = b"IHAVEOPT" + struct.pack(">II", Option.GO, len(data)) + data
    with Client(daemon) as client:
        client.option(Option.STRUCTURED_REPLY)
        client.contexts(Option.SET_META_CONTEXT, "e", ALLOCATION)
        send_some(client, go[:18])
        daemon.take_over()
        client.send_option = lambda *_: client.socket.sendall(go[18:])
        assert client.go(structured=False).size == DISK_BYTES
        assert client.status(0, MIB) == [[(MIB, HOLE)]]


def test_clients_write_and_leave_between_the_steps(daemon, served):
    with Client(daemon).go() as stayer, Client(daemon).go() as leaver:

        def meddle(message, successor):
            if message.word == "connections":
                leaver.write(0, b"last words")
                leaver.submit(Command.DISC)
                stayer.flush()

        assert take_over_through_relay(daemon, meddle) is None
        assert leaver.is_dropped()
        assert stayer.read(0, 10) == b"last words"
        assert export_info(daemon)["connections"] == 1

"""Every later release takes over from version 1 of the description.

take_over_v1.json has, for each step and kind of part, every key that the first release to hand over
sent for the set-up below, with a value that it had. It never changes. Today's description must
still have each of those keys, and its successor must manage with no others in the whole steps.

For a later version, record another with PENSTOCK_RECORD_SAMPLE=FILE, and test both.
"""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import nbd
from harness.blk import attach_blk
from harness.crypto import encrypt, format_luks, open_luks
from harness.fabric import REMOTE, attach
from harness.load import Load
from harness.lvol import create_store, create_volume, wait_for_clearing
from harness.memory import MIB
from harness.move import make_ready
from harness.nvme_host import Host, serve_nvme
from harness.nvme_tcp_host import TcpHost, serve_tcp
from harness.raid import ARRAY, create_mirror
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import create_bdev, serve_blk
from harness.survival import STATE_FILE
from harness.take_over import take_over_through_relay
from harness.vhost_user import ProtocolFeature

SAMPLE = Path(__file__).with_name("take_over_v1.json")
ANY_NAME = "*"
# The later steps say only what has changed, so a key that the sample lacks need not be new.
WHOLE_STEPS = ("objects", "connections")
# Calls have promises and tests of their own, and the others' keys come and go with the clock.
LEFT_OUT = {("objects", "configuration"), ("requests", "rate limits"), ("counters", "histograms")}


def general(key):
    """Keys that name an object differ from run to run."""
    return key if re.fullmatch("[a-z_]+[a-z_0-9]*", key) else ANY_NAME


def merge(known, value):
    """One value with all the keys of both. A list of objects has one, which stands for all."""
    if isinstance(value, dict):
        merged = known if isinstance(known, dict) else {}
        for key, each in value.items():
            merged[general(key)] = merge(merged.get(general(key)), each)
        return merged
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        one = known[0] if known else None
        for each in value:
            one = merge(one, each)
        return [one]
    return value if known in (None, []) else known


def cut_to(sample, value):
    if isinstance(sample, dict) and isinstance(value, dict):
        kept = {key: each for key, each in value.items() if general(key) in sample}
        return {key: cut_to(sample[general(key)], each) for key, each in kept.items()}
    if isinstance(sample, list) and isinstance(value, list) and len(sample) == 1:
        return [cut_to(sample[0], each) for each in value]
    return value


def losses(sample, value, place=""):
    """The sample's keys that are gone, or have another type."""
    if sample is not None and type(sample) is not type(value):
        yield place
    elif isinstance(sample, dict):
        for key, each in sample.items():
            if key in value:
                yield from losses(each, value[key], f"{place}/{key}")
            else:
                yield f"{place}/{key}"
    elif isinstance(sample, list) and sample:
        yield from losses(sample[0], value[0] if value else None, place)


def test_the_comparison_sees_a_key_that_is_lost_or_added():
    sample = {"rings": [{"size": 1, "base": 0}]}
    today = {"rings": [{"size": "1", "new": 2}]}
    assert list(losses(sample, today)) == ["/rings/size", "/rings/base"]
    assert cut_to(sample, today) == {"rings": [{"size": "1"}]}


def serve_disks(daemon, back):
    """Returns the sockets of the virtio-blk controllers."""
    create_store(daemon)
    create_mirror(daemon, superblock=True)
    format_luks(daemon, create_bdev(daemon, "uring", "Sealed", size=32 * MIB))
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "malloc", "Faulty"))
    attach(daemon, serve_tcp(back, create_bdev(back, "uring")))
    where = {"trtype": "user", "traddr": str(serve_blk(back, create_bdev(back, "uring", "Far")))}
    bdevs = [
        create_volume(daemon, "v", 4),
        ARRAY,
        open_luks(daemon, "Sealed"),
        encrypt(daemon, create_bdev(daemon, "split", "Ram")),
        "EE_Faulty",
        REMOTE,
        *daemon.rpc("bdev_virtio_attach_controller", name="Virtio", dev_type="blk", **where),
        create_bdev(daemon, "uring", "From"),
    ]
    daemon.rpc("bdev_set_qos_limit", name="EE_Faulty", rw_ios_per_sec=100_000)
    daemon.rpc("bdev_enable_histogram", name="EE_Faulty", enable=True)
    daemon.rpc("metrics_start", port=0)
    sockets = [serve_blk(daemon, bdev, f"Blk{number}") for number, bdev in enumerate(bdevs)]
    make_ready(daemon, "From", create_bdev(daemon, "uring", "To"))
    wait_for_clearing(daemon)
    return sockets


def connect_other_front_ends(daemon, stack):
    """Returns a function that fails unless each is still served."""
    nvme = stack.enter_context(Host(serve_nvme(daemon, create_bdev(daemon, name="Nvme")))).start()
    nqn = "nqn.2024-01.org.example:tcp"
    address = serve_tcp(daemon, create_bdev(daemon, name="Tcp"), nqn=nqn)
    tcp = stack.enter_context(TcpHost(address, nqn)).start()
    nbd.export(daemon, create_bdev(daemon, name="Nbd"), writable=True)
    client = stack.enter_context(nbd.Client(daemon))
    client.go()

    def check():
        assert nvme.read(0, 512) == tcp.io.read(0, 512) == client.read(0, 512) == bytes(512)

    return check


@pytest.mark.slow
def test_a_successor_takes_over_from_version_1(start_daemon):
    back, daemon = start_daemon(), start_daemon(*STATE_FILE)
    recording = os.environ.get("PENSTOCK_RECORD_SAMPLE")
    sample, today = {} if recording else json.loads(SAMPLE.read_text()), {}

    def meddle(message, _):
        for kind, parts in message.json.get("parts", {}).items():
            for name, state in parts.items() if (message.word, kind) not in LEFT_OUT else ():
                of_step = today.setdefault(message.word, {})
                of_step[kind] = merge(of_step.get(kind), state)
                if not recording and message.word in WHOLE_STEPS:
                    parts[name] = cut_to(sample[message.word].get(kind, {}), state)

    with ExitStack() as stack:
        first, *others = serve_disks(daemon, back)
        no_records = {"declined": ProtocolFeature.INFLIGHT_SHMFD, "packed": True}
        disks = [
            stack.enter_context(attach_blk(first, **no_records)),
            *(stack.enter_context(attach_blk(socket)) for socket in others),
            stack.enter_context(
                attach_scsi(serve_scsi(daemon, create_bdev(daemon, name="Lun"), controller="Scsi"))
            ),
        ]
        check_others = connect_other_front_ends(daemon, stack)
        check_others()
        loads = [Load(disk, size=MIB // 4) for disk in disks]
        for load in loads:
            load.run(30)
            load.disk.flush()
        assert take_over_through_relay(daemon, meddle) is None, daemon.log
        check_others()
        for load in loads:
            load.verify()
            load.disk.flush()
    daemon.stop()
    if recording:
        text = json.dumps(today, indent=1, sort_keys=True)
        Path(recording).write_text(text.replace(str(daemon.dir), "/images") + "\n")
    assert list(losses(sample, today)) == []

"""500 kills at random moments, while completions are delayed and out of order.

The load and the ring's driver notice a request that is lost or is completed twice; see load.py.
"""

import random
import threading
import time
from contextlib import suppress

import pytest

from harness.load import Load
from harness.memory import KIB, MIB
from harness.survival import STATE_FILE, attach, delay, serve

KILLS_EACH = 125  # for each protocol and kind of ring
KILLS_FOR_EACH_MIGRATION = 10


def resume_until_killed(daemon, front_end, after_s):
    """The kill lands in the handshake, in the replay, or soon after."""
    killer = threading.Timer(after_s, daemon.process.kill)
    killer.start()
    with suppress(ConnectionError):
        front_end.connect()
        front_end.start()
    killer.join()


def migrate(front_end, socket):
    """A new monitor has the rings' bases, and no in-flight area."""
    front_end.start_logging()
    front_end.stop()
    front_end.stop_logging()
    front_end.disconnect()
    front_end.inflight.close()
    front_end.inflight, front_end.path = None, socket


@pytest.mark.soak
@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_no_request_is_lost_or_completed_twice(start_daemon, tmp_path, protocol, packed):
    image = tmp_path / "image"
    image.write_bytes(bytes(MIB))
    hosts = []
    for daemon in (start_daemon(*STATE_FILE), start_daemon(*STATE_FILE)):
        daemon.rpc("bdev_uring_create", name="file", filename=str(image))
        hosts.append((daemon, serve(daemon, protocol, delay(daemon, "file", 500, 4000))))
    rng = random.Random(f"{protocol}{packed}")
    caught_in_flight = 0

    with attach(protocol, hosts[0][1], packed=packed, queue_count=2, queue_size=64) as disk:
        front_end = disk.front_end
        with Load(disk, depth=12, max_request_bytes=4 * KIB) as load:
            for kill in range(KILLS_EACH):
                migrates = kill % KILLS_FOR_EACH_MIGRATION == 1
                if migrates:
                    front_end.reconnect()
                    load.wait_for_progress(5)
                    hosts.reverse()
                    migrate(front_end, hosts[0][1])
                daemon = hosts[0][0]
                if kill and rng.random() < (0.5 if migrates else 0.25):
                    resume_until_killed(daemon, front_end, rng.uniform(0, 0.01))
                elif migrates:
                    front_end.connect()
                    front_end.start()
                else:
                    front_end.reconnect()
                    load.wait_for_progress(rng.randrange(20))
                    time.sleep(rng.uniform(0, 0.002))
                daemon.kill()
                for queue in disk.queues:
                    queue.reap()
                caught_in_flight += any(queue.in_flight for queue in disk.queues)
                front_end.disconnect()
                for queue in front_end.queues:
                    queue.base, queue.started = front_end.base_after_crash(queue), True
                daemon.start()
            front_end.reconnect()
        assert image.read_bytes() == load.model
        for queue in disk.queues:
            assert front_end.stop_queue(queue) == queue.ring.position
    assert caught_in_flight > KILLS_EACH / 2

"""The scenarios of test_nvme_tcp_target.py: a daemon that serves the guest's own loopback."""

import atexit
import functools
import tempfile

from harness.daemon import Daemon
from harness.memory import MIB
from harness.nvme_host import NQN
from harness.nvme_tcp_host import listen, serve_tcp
from harness.serving import create_bdev, image_path
from harness.survival import STATE_FILE


@functools.cache
def daemon():
    """It lasts for all the scenarios, since starting one is slow here."""
    tempfile.tempdir = "/run"
    started = Daemon(*STATE_FILE)
    atexit.register(started.close)
    started.start()
    return started


def serve():
    disk = create_bdev(daemon(), "uring", size=32 * MIB)
    first = serve_tcp(daemon(), disk, ana_reporting=True, allow_any_host=False)
    yield str(image_path(daemon())), first, listen(daemon(), NQN, "::1", ana_state="inaccessible")


def call(method, params):
    yield daemon().rpc(method, **params)


def swap_namespace(nsid, bdev):
    daemon().rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=nsid)
    daemon().rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"nsid": nsid, "bdev_name": bdev})


def kill_and_start():
    daemon().kill()
    daemon().start()


def take_over():
    daemon().take_over()

"""An NVMe controller's registers and admin commands."""

import struct
import uuid

import pytest

from harness.memory import GIB, MIB, PAGE_BYTES
from harness.nvme_host import (
    ABORT,
    ACQ,
    AQA,
    ASQ,
    ASYNC_EVENT,
    CC,
    CREATE_CQ,
    CREATE_SQ,
    DELETE_CQ,
    DELETE_SQ,
    DOORBELL_BUFFER,
    ENABLED,
    FATAL,
    FLUSH,
    GET_FEATURES,
    GET_LOG,
    IDENTIFY,
    NQN,
    SET_FEATURES,
    WRITE,
    Host,
    add_listener,
    add_namespace,
    serve_nvme,
)
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path
from harness.vfio_user import BAR0

UNMAPPED = 2 * GIB
NAMESPACE_NOTICE = 0x040002


@pytest.fixture
def host(daemon):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        yield host.start()


def nsids(page):
    return [nsid for (nsid,) in struct.iter_unpack("<I", page) if nsid]


def test_identify(daemon, host):
    controller = host.identify(1)
    assert controller[4:24] == b"disks".ljust(20)
    assert controller[768:1024].rstrip(b"\0").decode() == NQN
    ids = {"uuid": str(uuid.uuid4()), "nguid": "AB" * 16, "eui64": "CD" * 8}
    add_namespace(daemon, create_bdev(daemon, name="big", block_bytes=4096), nsid=7, **ids)
    assert nsids(host.identify(2)) == [1, 7]
    assert nsids(host.identify(2, nsid=1)) == [7]
    namespace = host.identify(0, nsid=7)
    assert (struct.unpack_from("<Q", namespace)[0], namespace[130]) == (DISK_BYTES // 4096, 12)
    assert host.identify(0, nsid=2) == bytes(PAGE_BYTES)
    descriptors = f"01080000{ids['eui64']}02100000{ids['nguid']}03100000{ids['uuid']}"
    assert host.identify(3, nsid=7) == bytes.fromhex(descriptors.replace("-", "")).ljust(
        4096, b"\0"
    )
    with Host(add_listener(daemon, "other")) as other:
        assert (controller[78], other.start().identify(1)[78]) == (1, 2)


def test_bad_commands_get_their_status(host):
    page = host.allocate(PAGE_BYTES)
    size = 15 << 16
    for status, opcode, dwords, fields in [
        (0x001, 0x80, (), {}),
        (0x002, IDENTIFY, (0x55,), {}),
        (0x002, IDENTIFY, (1,), {"flags": 1}),
        (0x00B, IDENTIFY, (0,), {"nsid": 33}),
        (0x004, IDENTIFY, (1,), {"prp": (UNMAPPED, 0)}),
        (0x109, GET_LOG, (0x70,), {}),
        (0x002, GET_LOG, (2, 0, 516), {}),
        (0x002, GET_LOG, (2, 0xFFFF), {}),
        (0x002, GET_FEATURES, (0x7F,), {}),
        (0x10D, SET_FEATURES, (1 << 31 | 1,), {}),
        (0x00C, SET_FEATURES, (7, 0), {}),
        (0x101, CREATE_CQ, (size, 1), {}),
        (0x101, CREATE_CQ, (size | 1, 1), {}),
        (0x101, CREATE_CQ, (size | 128, 1), {}),
        (0x102, CREATE_CQ, (2, 1), {}),
        (0x102, CREATE_CQ, (1024 << 16 | 2, 1), {}),
        (0x108, CREATE_CQ, (size | 2, 128 << 16 | 3), {}),
        (0x002, CREATE_CQ, (size | 2, 0), {}),
        (0x002, CREATE_CQ, (size | 2, 1), {"prp": (UNMAPPED, 0)}),
        (0x013, CREATE_CQ, (size | 2, 1), {"prp": (page + 16, 0)}),
        (0x100, CREATE_SQ, (size | 2, 1), {}),
        (0x100, CREATE_SQ, (size | 2, 0xFFFF << 16 | 1), {}),
        (0x10C, DELETE_CQ, (1,), {}),
        (0x101, DELETE_CQ, (0,), {}),
        (0x101, DELETE_SQ, (0xFFFF,), {}),
        (0x002, DOORBELL_BUFFER, (), {"prp": (page, UNMAPPED)}),
    ]:
        completion = host.admin.run(opcode, *dwords, **{"prp": (page, 0), **fields})
        assert completion.status == status, (opcode, dwords, fields)
    host.io.check(FLUSH, nsid=1)


def test_queue_can_be_made_again(host):
    for _ in range(3):
        host.io.check(FLUSH, nsid=1)
        host.admin.check(DELETE_SQ, 1)
        host.admin.check(DELETE_CQ, 1)
        host.io = host.create_sq(1, host.create_cq(1))
    assert host.io.run(FLUSH, nsid=1).sq_head == 1


def test_admin_queue_may_use_shadow_doorbells(daemon):
    with Host(serve_nvme(daemon), shadows_admin=True) as host:
        host.start()
        for _ in range(10):
            cids = [host.admin.submit(GET_FEATURES, 7) for _ in range(12)]
            assert [host.admin.cq.wait().cid for _ in cids] == cids


def test_features_last_until_reset(host):
    host.admin.check(SET_FEATURES, 8, 0x0102)
    host.admin.check(SET_FEATURES, 6, 0)
    assert [host.admin.check(GET_FEATURES, number) for number in (8, 6)] == [0x0102, 0]
    host.disable()
    host.start()
    assert [host.admin.check(GET_FEATURES, number) for number in (8, 6)] == [0, 1]


def test_health_log_counts_and_warns(host):
    host.write(0, bytes(MIB))
    host.read(0, 512)
    assert struct.unpack_from("<Q8xQ8xQ8xQ", host.log(2), 32) == (1, 3, 1, 1)
    host.admin.check(SET_FEATURES, 0xB, 2)
    host.admin.check(SET_FEATURES, 4, 200)
    assert host.admin.check(ASYNC_EVENT) == 0x020101
    assert host.log(2)[0] == 2


def test_namespaces_come_grow_and_go(daemon, host):
    host.admin.check(SET_FEATURES, 0xB, 1 << 8)

    def changed(change):
        host.admin.submit(ASYNC_EVENT)
        host.admin.check(GET_FEATURES, 7)
        change()
        assert host.admin.cq.wait().result == NAMESPACE_NOTICE
        return nsids(host.log(4))

    daemon.rpc("bdev_null_create", name="null", num_blocks=2048, block_size=512)
    assert changed(lambda: add_namespace(daemon, "null")) == [2]
    assert changed(lambda: daemon.rpc("bdev_null_resize", name="null", new_size=2)) == [2]
    assert struct.unpack_from("<Q", host.identify(0, nsid=2)) == (4096,)
    host.read(4095, 512, nsid=2)
    assert changed(lambda: daemon.rpc("bdev_null_delete", name="null")) == [2]
    assert changed(lambda: daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)) == [1]
    assert [host.io.run(FLUSH, nsid=nsid).status for nsid in (1, 2)] == [0x0B, 0x0B]

    # One notice stands for every change until the log is read.
    add_namespace(daemon, BDEV, nsid=3)
    assert host.admin.check(ASYNC_EVENT) == NAMESPACE_NOTICE
    host.admin.submit(ASYNC_EVENT)
    add_namespace(daemon, create_bdev(daemon, name="more"), nsid=4)
    assert nsids(host.log(4)) == [3, 4]


def test_event_requests_are_limited_and_can_be_aborted(host):
    cids = [host.admin.submit(ASYNC_EVENT) for _ in range(4)]
    assert host.admin.run(ASYNC_EVENT).status == 0x105
    assert host.admin.check(ABORT, cids[1] << 16 | 1) == 1
    assert host.admin.check(ABORT, cids[1] << 16) == 0
    aborted = host.admin.cq.wait()
    assert (aborted.cid, aborted.status) == (cids[1], 0x07)


def test_read_only_bdev_is_write_protected(daemon):
    image_path(daemon).write_bytes(b"r" * MIB)
    daemon.rpc("bdev_uring_create", name=BDEV, filename=str(image_path(daemon)), readonly=True)
    with Host(serve_nvme(daemon, BDEV)) as host:
        assert host.start().identify(0, nsid=1)[99] == 1
        assert host.io.run(WRITE, nsid=1, prp=(host.allocate(512), 0)).status == 0x20
        assert host.read(0, 512) == b"r" * 512


@pytest.mark.parametrize(
    ("register", "value"), [(AQA, 0), (ASQ, UNMAPPED), (ACQ, UNMAPPED), (CC, ENABLED | 1 << 7)]
)
def test_bad_settings_are_fatal_until_reset(daemon, register, value):
    with Host(serve_nvme(daemon)) as host:
        for each, good in {AQA: 0x10001, ASQ: 0, ACQ: PAGE_BYTES, CC: ENABLED}.items():
            host.client.write(BAR0, each, value if each == register else good)
        host.wait_for_status(FATAL)
        host.disable()
        host.start()

"""libiscsi's conformance suite, run in a Linux guest on /dev/sg.

The suite counts a test that it skips as passed, so its reasons for skipping are pinned too.
"""

import re

import pytest

from guest.checks import MIB, empty_image
from guest.rig import system_qemu
from harness.scsi import serve_scsi

SIZE_MIB = 64
NOT_IMPLEMENTED = {
    "EXTENDEDCOPY", "ORWRITE", "PERSISTENT RESERVE IN", "PREFETCH10", "PREFETCH16",
    "READDEFECTDATA10", "READDEFECTDATA12", "RECEIVECOPYRESULT", "RECEIVE_COPY_RESULTS",
    "WRITEATOMIC16", "WRITEVERIFY10", "WRITEVERIFY12", "WRITEVERIFY16",
}  # fmt: skip
DOES_NOT_APPLY = re.compile(
    "PROUT Not Supported|only supported for iSCSI|not removable|--allow-sanitize|Multipath"
)
# The tests that these skip are run on the other two disks.
SMALL_PHYSICAL_BLOCKS, WRITABLE = "LBPPB < 2", "Logical unit is not write-protected"


@pytest.fixture(scope="module")
def guest(shared_daemon, shared_boot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    for name in ("file", "read-only"):
        image = str(empty_image(folder / name, SIZE_MIB))
        shared_daemon.rpc(
            "bdev_aio_create",
            name=name,
            filename=image,
            block_size=512,
            readonly=name == "read-only",
        )
    shared_daemon.rpc(
        "bdev_malloc_create",
        name="512e",
        num_blocks=SIZE_MIB * MIB // 512,
        block_size=512,
        physical_block_size=4096,
    )
    socket = serve_scsi(shared_daemon, "file", "512e", "read-only")
    guest = shared_boot(
        *system_qemu().vhost_user("scsi", socket), modules=["virtio_scsi", "sg"], cpus=1
    )
    guest.wait_until("[ -c /dev/sg2 ]")
    return guest


def run_suite(guest, device, tests):
    """Returns the number of tests, which all passed, and the unforeseen reasons for skipping."""
    output = guest.run(f"iscsi-test-cu --dataloss -t {tests} {device}", check=False).output
    print(output)
    summaries = re.findall(r"^ +tests +\d+ +(\d+) +(\d+) +\d+", output, re.MULTILINE)
    assert all(ran == passed for ran, passed in summaries)
    assert "FAILED" not in output
    reasons = {reason for reason in re.findall(r"\[SKIPPED\] ([^.\n]*)", output)}
    return sum(int(ran) for ran, _ in summaries), {
        each for each in reasons if not DOES_NOT_APPLY.search(each)
    }


def missing(*commands):
    return {f"{command} is not implemented" for command in commands}


def test_the_whole_suite(guest):
    count, skips = run_suite(guest, "/dev/sg0", "SCSI")
    assert count >= 215
    assert skips == missing(*NOT_IMPLEMENTED) | {SMALL_PHYSICAL_BLOCKS, WRITABLE}


def test_large_physical_blocks(guest):
    tests = ["CompareAndWrite.InvalidDataOutSize", "Inquiry.BlockLimits", "ReadCapacity16.Simple"]
    tests += [
        f"WriteSame{size}.{test}"
        for size in (10, 16)
        for test in ("UnmapUnaligned", "InvalidDataOutSize")
    ]
    count, skips = run_suite(guest, "/dev/sg1", ",".join(f"SCSI.{test}" for test in tests))
    assert count == len(tests)
    assert skips <= missing(*NOT_IMPLEMENTED)


def test_a_read_only_disk(guest):
    count, skips = run_suite(guest, "/dev/sg2", "SCSI.ReadOnly")
    assert count == 1
    assert skips <= missing(*NOT_IMPLEMENTED, "UNMAP")  # such a disk is not thin

"""The virtio-scsi controller: its queues, its targets and its methods."""

import pytest

from harness.load import Load
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import create_bdev


@pytest.mark.parametrize("block_bytes", [512, 4096])
def test_load_verifies(daemon, packed, block_bytes):
    path = serve_scsi(daemon, create_bdev(daemon, "uring", block_bytes=block_bytes))
    with attach_scsi(path, packed=packed, queue_count=3) as disk:
        Load(disk).run(500)

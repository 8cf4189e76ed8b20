"""What penstock-qualify does with no drive. test/guest/test_nvme_operation.py has the rest."""

import subprocess
import sys
from contextlib import closing

import pytest

from harness.daemon import ROOT

sys.path.append(str(ROOT / "scripts"))

from penstock_qualify.drive import QualifyError  # noqa: E402
from penstock_qualify.integrity import CELL, Ledger, Nbd  # noqa: E402


def test_a_lost_write_is_found(daemon):
    path = str(daemon.dir / "nbd")
    daemon.rpc("bdev_malloc_create", name="m", num_blocks=4096, block_size=512)
    daemon.rpc("nbd_create_export", name="e", bdev_name="m", socket=path, writable=True)
    ledger = Ledger(4096 * 512)
    with closing(Nbd(path, "e")) as nbd:
        ledger.take_answers(nbd, ledger.send_writes(nbd))
        stale = nbd.read(0, CELL)
        ledger.take_answers(nbd, ledger.send_writes(nbd))
        ledger.check(nbd.read, "at first")

        def read(offset, length):
            return nbd.read(offset, length) if offset else stale

        with pytest.raises(QualifyError, match=r"now, 1 of .* 0 had been flushed.* at byte 0"):
            ledger.check(read, "now")
        ledger.flush(nbd)
        with pytest.raises(QualifyError, match="1 had been flushed"):
            ledger.check(read, "now")


@pytest.mark.parametrize(
    ("words", "messages"),
    [
        ("nvme0n1", ["is not a PCI address", "needs root"]),
        ("fffe:ff:1f.7", ["is no NVMe drive", "needs root"]),
        ("fffe:ff:1f.7 --kills 0", ["'0' is not a whole number above 0"]),
        ("fffe:ff:1f.7 --seconds nan", ["'nan' is not a number of seconds"]),
    ],
)
def test_bad_input_is_explained(words, messages):
    command = [sys.executable, ROOT / "scripts/qualify.py", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert any(message in result.stderr for message in messages)

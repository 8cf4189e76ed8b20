"""doc/rpc.md is what the method table says."""

import subprocess
import sys

from harness.daemon import ROOT


def test_the_reference_is_current(tmp_path):
    fresh = tmp_path / "rpc.md"
    subprocess.run([sys.executable, ROOT / "scripts/gen_rpc_doc.py", "--output", fresh], check=True)
    assert (ROOT / "doc/rpc.md").read_text() == fresh.read_text(), "run scripts/gen_rpc_doc.py"

#!/usr/bin/env python3
"""Controls a running Penstock daemon. Run with --help for the commands."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The package lies beside this file in the source tree, and under share/ once installed.
    here = Path(__file__).resolve().parent
    sys.path[:0] = [str(here), str(here.parent / "share" / "penstock")]

    from penstock_rpc.cli import main

    sys.exit(main(sys.argv[1:]))

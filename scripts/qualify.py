#!/usr/bin/env python3
"""Tries an empty NVMe drive under Penstock, and prints a report."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The packages lie beside this file in the source tree, and under share/ once installed.
    here = Path(__file__).resolve().parent
    sys.path[:0] = [str(here), str(here.parent / "share" / "penstock")]

    from penstock_qualify.cli import main

    sys.exit(main(sys.argv[1:]))

#!/usr/bin/env python3
"""Measures Penstock beside its peers, and writes tables and plots. See doc/performance.md."""

import sys

from penstock_bench.cli import main

if __name__ == "__main__":
    sys.exit(main())

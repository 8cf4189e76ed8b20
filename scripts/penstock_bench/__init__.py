"""The benchmark behind scripts/bench.py. Standard library only."""

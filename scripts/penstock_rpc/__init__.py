"""Penstock's JSON-RPC client and its command line, on the standard library of Python 3.9."""

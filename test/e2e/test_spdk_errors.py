"""Our errors beside SPDK's, whose clients test codes and look for phrases.

spdk-csi looks for "No such device", "No space left", "already exists" and "Invalid parameters".
Longhorn's go-spdk-helper tests for -2, -3, -16, -17 and -19, and looks for "Device or resource
busy" and "Transport type .* already exists". OPI's bridge, Cinder and SPDK's sma test neither.
"""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from harness.daemon import RpcError

TABLE = Path(__file__).with_name("spdk_errors.txt").read_text().splitlines()


def call(daemon, words):
    method, *pairs = words.split()
    params = dict(pair.split("=") for pair in pairs)
    for key, text in params.items():
        with suppress(ValueError):
            params[key] = json.loads(text)
    return daemon.rpc(method, **params)


def agrees(error, words, answer):
    theirs, _, our_code = answer.partition(" | ")
    code, _, message = theirs.partition(" ")
    return (
        error.code == int(our_code or code)
        and (our_code or message in error.message)
        and error.message != message
        and ("absent" not in words or "absent" in error.message)
    )


def test_each_mistake_gets_spdks_code_and_phrase_and_names_what_is_missing(daemon):
    for name in ("image", "other"):
        (daemon.dir / name).write_bytes(bytes(1 << 20))
    faults = []
    for line in TABLE:
        words, _, answer = line.partition(" => ")
        if not line or line.startswith("#"):
            continue
        if not answer:
            call(daemon, words)
            continue
        with pytest.raises(RpcError) as failure:
            call(daemon, words)
        if not agrees(failure.value, words, answer):
            faults.append(f"{line}\n  {failure.value}")
    assert not faults, "\n".join(faults)


def test_the_phrase_outlasts_a_message_that_is_cut_short(daemon):
    path = "/".join(["absent"] * 100)
    with pytest.raises(RpcError) as failure:
        daemon.rpc("bdev_aio_create", name="f", filename=path)
    assert "No such file or directory" in failure.value.message

#!/usr/bin/env python3
"""Compares two vfio-user NVMe targets: 4 KiB random reads at depth 128 from a null bdev.

    test/bench/vfio_user.py build/bin/penstock SPDK/build/bin/nvmf_tgt SPDK/build/bin/spdk_nvme_perf

The target has core 0 and the client core 1. Runs alternate. Needs free huge pages.
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness.daemon import receive_json
from harness.nvme_host import NQN, address_of
from harness.wait import wait_until


def call(folder, method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method} | ({"params": params} if params else {})
    with socket.socket(socket.AF_UNIX) as connection:
        wait_until(lambda: not connection.connect_ex(str(folder / "rpc")), "the target's socket")
        connection.sendall(json.dumps(request).encode())
        reply = receive_json(connection)
    assert "result" in reply, reply
    return reply["result"]


def busy_seconds(folder):
    stats = call(folder, "thread_get_stats")
    return sum(thread["busy"] for thread in stats["threads"]) / stats["tick_rate"]


def measure(folder, client, seconds):
    """Returns millions of requests a second, and the target's busy nanoseconds for each."""
    call(folder, "framework_wait_init")
    call(folder, "bdev_null_create", name="null", num_blocks=1 << 21, block_size=512)
    call(folder, "nvmf_create_transport", trtype="VFIOUSER", disable_mappable_bar0=False)
    call(folder, "nvmf_create_subsystem", nqn=NQN, allow_any_host=True)
    call(folder, "nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "null"})
    call(folder, "nvmf_subsystem_add_listener", nqn=NQN, listen_address=address_of(folder))
    before = busy_seconds(folder)
    words = f"-g -s 256 -c 2 -q 128 -o 4096 -w randread -t {seconds} -r".split()
    address = f"trtype:VFIOUSER traddr:{folder} subnqn:{NQN}"
    output = subprocess.check_output([client, *words, address], text=True, timeout=seconds + 60)
    busy = busy_seconds(folder) - before
    requests = call(folder, "bdev_get_iostat")["bdevs"][0]["num_read_ops"]
    return float(re.search(r"Total +: +([\d.]+)", output)[1]) / 1e6, busy / requests * 1e9


def run(target, client, seconds):
    with tempfile.TemporaryDirectory() as name:
        command = [target, "-u", "-m", "1", "-r", f"{name}/rpc", "--disable-cpumask-locks"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **quiet) as process:
            try:
                return measure(Path(name), client, seconds)
            finally:
                process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("ours", "theirs", "client"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    args = parser.parse_args()
    rates, costs = [], []
    for _ in range(args.rounds):
        ours, theirs = (run(each, args.client, args.seconds) for each in (args.ours, args.theirs))
        print("ours {:.2f} M/s, {:.1f} ns; theirs {:.2f} M/s, {:.1f} ns".format(*ours, *theirs))
        rates.append(ours[0] / theirs[0])
        costs.append(ours[1] / theirs[1])
    rate, cost = statistics.median(rates), statistics.median(costs)
    print(f"median: {rate:.2f} times the requests, at {cost:.2f} of the busy time for each")


if __name__ == "__main__":
    main()

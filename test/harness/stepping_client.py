"""The client, stopping before each step that changes anything. See Stepped in backups.py."""

import re
import socket
import sys

sys.path.insert(0, sys.argv[1])
from penstock_rpc import cli
from penstock_rpc.client import Client

test = socket.socket(fileno=int(sys.argv[2]))
real_call = Client.call


def step(name):
    test.send(name.encode())
    test.recv(1)


def call(self, method, *arguments, **options):
    if "_get_" not in method:
        step(method)
    return real_call(self, method, *arguments, **options)


def audit(event, arguments):
    if event in ("os.rename", "os.remove"):
        step(f"{event} {re.sub(r'^.*/|[0-9]', '', str(arguments[0]))}")
    elif event == "subprocess.Popen" and {"convert", "qemu-io", "check"} & set(arguments[1]):
        step(" ".join(arguments[1][3:5]))


Client.call = call
sys.addaudithook(audit)
sys.exit(cli.main(sys.argv[3:]))

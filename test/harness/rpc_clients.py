"""The two command-line clients, ours and SPDK's published one, and a mock daemon for them."""

import json
import socketserver
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.daemon import ROOT, receive_json
from harness.wait import TIMEOUT_S

SCRIPTS = ROOT / "scripts"

# -S leaves out site-packages, which holds our client to the standard library.
OURS = (sys.executable, "-S", str(SCRIPTS / "rpc.py"))
SPDK = (sys.executable, "-c", "import sys, spdk.spdk_rpc as rpc; sys.exit(rpc.main())")


def run_client(
    client: Sequence[str], address: str | Path, *words: str | Path, stdin: str = "", status: int = 0
) -> subprocess.CompletedProcess[str]:
    """Runs a client against one address. It must end with `status`, and without a traceback."""
    done = subprocess.run(
        [*client, "-s", address, *words],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT_S,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


class ServerModeClient:
    """A client in --server mode, which spares a start of Python for each command."""

    def __init__(self, client: Sequence[str], address: Path) -> None:
        self._address = address
        self._process = subprocess.Popen(
            [*client, "--server"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, line: str) -> tuple[int, str]:
        """Returns the command's status and what it printed."""
        assert self._process.stdin
        assert self._process.stdout
        print("-s", self._address, line, file=self._process.stdin, flush=True)
        output = ""
        watchdog = threading.Timer(TIMEOUT_S, self._process.kill)
        watchdog.start()
        try:
            for text in self._process.stdout:
                if text.startswith("**STATUS="):
                    return int(text.partition("=")[2]), output
                output += text
        finally:
            watchdog.cancel()
        raise EOFError(f"the client ended or hung after {output!r}")

    def close(self) -> None:
        self._process.communicate(timeout=TIMEOUT_S)


class MockDaemon:
    """Records requests, and answers each with `result`, or with an error if it mentions "missing".

    If `raw_reply` is set, it sends those bytes instead, and hangs up.
    """

    def __init__(self, address: Path | tuple[str, int]) -> None:
        self.result: Any = True
        self.raw_reply: bytes | None = None
        self._requests: list[Any] = []
        self._server: socketserver.TCPServer
        if isinstance(address, Path):
            self._server = socketserver.ThreadingUnixStreamServer(str(address), self._serve)
        else:
            self._server = socketserver.ThreadingTCPServer(address, self._serve)
        self.address: Any = self._server.server_address
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()

    def take_requests(self) -> list[Any]:
        requests, self._requests = self._requests, []
        return requests

    def close(self) -> None:
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    def _serve(self, connection: Any, *_: object) -> Any:
        while True:
            try:
                request = receive_json(connection)
            except ConnectionError:
                return
            self._requests.append(request)
            if self.raw_reply is not None:
                connection.sendall(self.raw_reply)
                return
            connection.sendall(json.dumps(self._answer(request)).encode())

    def _answer(self, request: Any) -> Any:
        if isinstance(request, list):
            return [self._answer(member) for member in request]
        if "missing" in json.dumps(request):
            outcome = {"error": {"code": -19, "message": "No such device"}}
        else:
            outcome = {"result": self.result}
        return {"jsonrpc": "2.0", "id": request["id"], **outcome}

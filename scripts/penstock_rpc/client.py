"""A JSON-RPC 2.0 client for one daemon.

    with Client("/var/tmp/spdk.sock") as client:
        client.call("bdev_null_create", {"name": "Null0", "num_blocks": 8, "block_size": 512})

One request is outstanding at a time. A connection that fails, times out or is interrupted is
closed, so that a late reply is never taken for the answer to a later call.
"""

from __future__ import annotations

import ipaddress
import json
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

DEFAULT_ADDRESS = "/var/tmp/spdk.sock"
DEFAULT_PORT = 5260
DEFAULT_TIMEOUT_S = 60.0
RETRY_PAUSE_S = 0.2
MEANWHILE_S = 0.1

Params = dict[str, Any]
SECRET_PARAMS = ("key", "key2")  # errors end up in logs


class ClientError(Exception):
    """Something that the user can put right. The text says what."""

    def one_line(self) -> str:
        return ". ".join(str(self).split("\n"))


class RpcError(ClientError):
    """The daemon's error reply. The text is laid out as SPDK's, because scripts search it."""

    def __init__(self, request: Params, error: Params) -> None:
        self.method = request["method"]
        self.code = error.get("code")
        self.message = error.get("message")
        echo = {**request.get("params", {}), "method": request["method"], "req_id": request["id"]}
        echo.update({name: "(hidden)" for name in SECRET_PARAMS if name in echo})
        super().__init__(
            f"request:\n{json.dumps(echo, indent=2)}\n"
            f"Got JSON-RPC error response\nresponse:\n{json.dumps(error, indent=2)}"
        )

    def one_line(self) -> str:
        return f"{self.method}: {self.message}"


class Client:
    """A connection to a UNIX socket, or to an IP address that relays one. The first call opens it.

    `trace`, if given, sees every request, response and retry, after a word that says which it is.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        port: int = DEFAULT_PORT,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retries: int = 0,
        trace: Callable[[str, Any], None] | None = None,
    ) -> None:
        self._address = address
        self._port = port
        self._timeout_s = timeout_s
        self._retries = retries
        self._trace = trace or (lambda _kind, _message: None)
        self._socket: socket.socket | None = None
        self._last_id = 0

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def sibling(self) -> Client:
        """Another connection to the same daemon."""
        return Client(self._address, port=self._port, timeout_s=self._timeout_s)

    def call(
        self,
        method: str,
        params: Params | None = None,
        *,
        call_id: str | None = None,
        meanwhile: Callable[[], bool] | None = None,
    ) -> Any:
        """Returns the method's result, or raises RpcError.

        `call_id` is sent in place of the request's number. `meanwhile` is called now and then until
        the reply comes, and starts the timeout afresh when it returns true.
        """
        request = self._request(method, params)
        sent = {**request, "id": call_id or request["id"]}
        return self._result(request, self._exchange(sent, method, meanwhile), call_id)

    def call_batch(self, calls: Sequence[tuple[str, Params]]) -> list[Any]:
        """Sends the calls as one batch. All of them run; the first that failed raises RpcError."""
        if not calls:
            return []
        requests = [self._request(method, params) for method, params in calls]
        replies = self._exchange(requests, "a batch")
        if not isinstance(replies, list):
            # One error stands for a batch that was refused whole.
            return [self._result(request, replies) for request in requests]
        by_id = {reply.get("id"): reply for reply in replies if isinstance(reply, dict)}
        return [self._result(request, by_id.get(request["id"])) for request in requests]

    def _request(self, method: str, params: Params | None) -> Params:
        self._last_id += 1
        request: Params = {"jsonrpc": "2.0", "method": method, "id": self._last_id}
        if params:
            request["params"] = params
        return request

    def _result(self, request: Params, reply: Any, call_id: str | None = None) -> Any:
        if isinstance(reply, dict):
            if isinstance(reply.get("error"), dict):
                raise RpcError(request, reply["error"])
            if "result" in reply and reply.get("id") == (call_id or request["id"]):
                return reply["result"]
        self.close()
        raise ClientError(
            f"{self._address} answered {request['method']} with something that is not its reply: "
            f"{json.dumps(reply)[:200]}"
        )

    def _exchange(
        self, message: Any, what: str, meanwhile: Callable[[], bool] | None = None
    ) -> Any:
        connection = self._socket = self._socket or self._connect()
        self._trace("request", message)
        try:
            connection.settimeout(self._timeout_s)
            _send(connection, message)
            reply = _receive(connection, self._timeout_s, meanwhile)
        except socket.timeout:
            self.close()
            raise ClientError(
                f"Timeout while waiting for response: {self._address} did not answer {what} within "
                f"{self._timeout_s:g} s. It may still take effect; -t allows longer."
            ) from None
        except OSError as error:
            self.close()
            raise ClientError(
                f"{self._address} did not answer {what}: {error.strerror or error}. "
                "See the daemon's log."
            ) from None
        except KeyboardInterrupt:
            self.close()
            raise
        self._trace("response", reply)
        return reply

    def _connect(self) -> socket.socket:
        retries_left = self._retries
        while True:
            try:
                return self._connect_once()
            except OSError as error:
                if retries_left <= 0:
                    advice = (
                        "Only the user who runs the daemon may use its socket."
                        if isinstance(error, PermissionError)
                        else "Is the daemon running? If it was started with -r PATH, pass -s PATH."
                    )
                    raise ClientError(
                        f"Error while connecting to {self._address}: {error.strerror or error}\n"
                        + advice
                    ) from None
                self._trace("retry", str(error))
            retries_left -= 1
            time.sleep(RETRY_PAUSE_S)

    def _connect_once(self) -> socket.socket:
        if _is_ip_address(self._address):
            return socket.create_connection((self._address, self._port), self._timeout_s)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(self._timeout_s)
            connection.connect(self._address)
        except OSError:
            connection.close()
            raise
        return connection


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _send(connection: socket.socket, message: Any) -> None:
    try:
        connection.sendall(json.dumps(message).encode())
    except (BrokenPipeError, ConnectionResetError):
        # The daemon hangs up on a request that is too large, but first says so: go and read that.
        return


def _receive(
    connection: socket.socket, timeout_s: float, meanwhile: Callable[[], bool] | None
) -> Any:
    """Reads one JSON object or array. The stream has no framing, so parsing finds the end."""
    data = bytearray()
    deadline = time.monotonic() + timeout_s
    while True:
        remaining_s = deadline - time.monotonic()
        if remaining_s <= 0:
            raise socket.timeout
        connection.settimeout(min(remaining_s, MEANWHILE_S) if meanwhile else remaining_s)
        try:
            chunk = connection.recv(1 << 20)
        except socket.timeout:
            if meanwhile and meanwhile():
                deadline = time.monotonic() + timeout_s
            continue
        if not chunk:
            raise ConnectionError("the connection closed")
        data += chunk
        if chunk.rstrip().endswith((b"}", b"]")):
            try:
                return json.loads(data)
            except ValueError:
                continue

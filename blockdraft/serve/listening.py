"""The server's socket. It is taken before any weights load, and answers 503 until they have."""

import ipaddress
import json
import os
import socket
import threading
from contextlib import suppress
from http import HTTPStatus

from blockdraft.data.transport import KEY_VARIABLE
from blockdraft.errors import InputError
from blockdraft.serve.errors import ApiError

POLL_SECONDS = 0.1
CLIENT_SECONDS = 2
READ_BYTES = 2**16


class Address:
    def __init__(self, taken: socket.socket, is_local: bool) -> None:
        self.socket = taken
        self.is_local = is_local
        self._is_loaded = threading.Event()
        self._thread = threading.Thread(target=self._refuse_while_loading, daemon=True)
        self._thread.start()

    @classmethod
    def take(cls, host: str, port: int, has_key: bool) -> "Address":
        try:
            family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot find --host {host}. Give an address of this machine."
            ) from error
        is_local = ipaddress.ip_address(place[0]).is_loopback
        if not (is_local or has_key):
            raise InputError(
                f"Other machines can reach --host {host}. Set {KEY_VARIABLE}, or remove --host."
            )
        try:
            taken = socket.create_server(place, family=family)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}. "
                "Choose another --port or --host."
            ) from error
        # Connections inherit it. Without it, a token would wait for the last one's receipt.
        taken.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return cls(taken, is_local)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def hand_over(self) -> socket.socket:
        """From now on, clients wait for whoever accepts them."""
        self._is_loaded.set()
        self._thread.join()
        return self.socket

    def close(self) -> None:
        self.hand_over().close()

    def _refuse_while_loading(self) -> None:
        error = ApiError("The model is loading. Try again.", status=HTTPStatus.SERVICE_UNAVAILABLE)
        body = json.dumps(error.body())
        reply = (
            "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}"
        )
        self.socket.settimeout(POLL_SECONDS)
        while not self._is_loaded.is_set():
            with suppress(OSError), self.socket.accept()[0] as client:  # none came, or it left
                client.settimeout(CLIENT_SECONDS)
                client.recv(READ_BYTES)
                client.sendall(reply.encode())
                while client.recv(READ_BYTES) and not self._is_loaded.is_set():
                    pass  # closing on an unread request would reset the connection

"""Who may ask: by the key, and by the headers that a web page cannot forge.

A page can reach a local server in two ways. It can point its own name at this machine (DNS
rebinding), and then `Host` has that name. Or it can post across sites, and then `Origin` names it.
"""

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from blockdraft.serve.errors import ApiError

OPEN_PATHS = ("/health",)  # which need no key


@dataclass(frozen=True)
class Access:
    key: str  # empty if there is none
    is_local: bool = True  # whether it listens on loopback alone
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()

    def check_sender(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "")
        if not self._is_own(host_name(host)):
            message = "The Host header names another server. Add that name to --allow-host."
            raise ApiError(message, code="host_not_allowed", status=HTTPStatus.FORBIDDEN)
        if headers.get("origin") not in (None, f"http://{host}", *self.origins):
            message = "A web page may not use this server. Add its origin to --allow-origin."
            raise ApiError(message, code="origin_not_allowed", status=HTTPStatus.FORBIDDEN)

    def check_key(self, path: str, headers: Mapping[str, str]) -> None:
        if not self.key or path in OPEN_PATHS:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self.key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong. Send the server's as `Authorization: Bearer KEY`."
            raise ApiError(message, code="invalid_api_key", status=HTTPStatus.UNAUTHORIZED)

    def _is_own(self, name: str) -> bool:
        if name == "localhost" or name in (host.lower() for host in self.hosts):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_local
        except ValueError:
            return not self.is_local and name == socket.gethostname().lower()


def host_name(header: str) -> str:
    """Without its port. Empty if the header holds anything else."""
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return ""
    is_plain = parts.netloc == header and "@" not in header
    return (parts.hostname or "") if is_plain else ""

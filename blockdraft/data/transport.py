"""One HTTP request to a serving engine: its key, its proxy, and short errors."""

import json
import os
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from blockdraft.errors import first_line

KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
CONNECT_SECONDS = 30
# urllib3 only follows redirects, and drops the key at one that leaves the host. Retries are
# tenacity's, since they also cover a garbled reply and must end as soon as the job stops.
REDIRECTS_ONLY = urllib3.Retry(
    total=None, connect=False, read=False, other=0, redirect=10, respect_retry_after_header=False
)


class StatusError(OSError):
    """A reply whose status is not a success."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        super().__init__(f"HTTP Error {response.status}: {response.reason}")
        self.status = response.status
        self.excerpt = " ".join(response.data[:300].decode(errors="replace").split())
        self.retry_after = 0.0  # seconds
        with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            self.retry_after = float(REDIRECTS_ONLY.get_retry_after(response) or 0)


def is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_address and "@" not in parts.netloc


def pool_for(url: str) -> urllib3.PoolManager:
    """Connect directly, or through the proxy that the environment names for this URL."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return urllib3.PoolManager()
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers)


def root_cause(error: BaseException) -> BaseException:
    """The socket's own short error, which urllib3 wraps in longer ones."""
    cause = error.__cause__ or error.__context__
    if cause and isinstance(error, urllib3.exceptions.HTTPError):
        return root_cause(cause)
    return error


def send(url: str, body: dict[str, Any] | None, seconds: float) -> bytes:
    """POST the body, or GET if there is none. A failure is an OSError, and a stall TimeoutError."""
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        headers["Authorization"] = f"Bearer {key}"
    try:
        # A connection for each request: a kept one could be closed just as it is reused.
        with pool_for(url) as pool:
            response = pool.request(
                "GET" if body is None else "POST",
                url,
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=seconds),
                retries=REDIRECTS_ONLY,
                redirect=body is None,  # prompts go only where the user sent them
            )
    except urllib3.exceptions.ReadTimeoutError as error:
        raise TimeoutError(f"no reply within {seconds:g} s") from error
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise OSError(first_line(root_cause(error))) from error
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise StatusError(response)
    return response.data

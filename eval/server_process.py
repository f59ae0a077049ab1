"""`blockdraft serve` in a process of its own, for the benchmarks beside this file."""

import http.client
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

from blockdraft.data.transport import KEY_VARIABLE

CHAT = "/v1/chat/completions"
PATIENCE = 120  # seconds of silence, after which a request counts as hung


@dataclass(frozen=True)
class ServerProcess:
    process: subprocess.Popen[str]
    url: str  # ends in /v1

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)

    def send(
        self, body: dict[str, Any] | bytes | Iterable[bytes], path: str = CHAT
    ) -> closing[http.client.HTTPConnection]:
        """Post a request, and leave its reply unread. Pieces are sent with no length."""
        connection = self.connect()
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("POST", path, content, {"Content-Type": "application/json"})
        return closing(connection)

    def metric(self, name: str) -> float:
        """Summed over its labels."""
        with closing(self.connect()) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == f"blockdraft:{name}")

    def resident_mb(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


def chunks_of(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """Of a stream, which must reach its end."""
    for line in response:
        if line.strip() == b"data: [DONE]":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise ConnectionError("the stream broke off")


@contextmanager
def serving(*flags: object) -> Iterator[ServerProcess]:
    """Yields the server once it is ready, on loopback. It is killed at the end if it still runs."""
    command = [sys.executable, "-m", "blockdraft", "serve", "--port", "0", *map(str, flags)]
    environment = os.environ | {KEY_VARIABLE: ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout is not None
        try:
            if not (line := process.stdout.readline()):
                raise SystemExit(f"The server ended with status {process.wait()}.")
            yield ServerProcess(process, line.split()[-1])
        finally:
            process.kill()

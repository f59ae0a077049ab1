"""`blockdraft serve` in a real process, on a free port of loopback."""

import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import forked

PATIENCE = 120  # seconds; only a failing test waits so long
COMPLETIONS_ARE_OLD = pytest.mark.filterwarnings("ignore:deprecated")  # says OpenAI's client


def wait_until(is_done):
    deadline = time.monotonic() + PATIENCE
    while not (result := is_done()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return result


@dataclass
class Served:
    job: forked.Job
    url: str  # without /v1
    key: str

    @cached_property
    def client(self):
        """OpenAI's own."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        named = [each for each in samples if each.name == f"blockdraft:{name}"]
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def stop(self):
        """Send SIGTERM. Returns the exit status."""
        self.job.process.terminate()
        return self.job.wait()


@contextmanager
def serving(*flags, key="", program=("-m", "blockdraft")):
    """Yields the server once it is ready. It is killed at the end, if it still runs."""
    command = *program, "serve", "--port", 0, *flags
    with forked.python(*command, environment={"BLOCKDRAFT_API_KEY": key}) as job:

        def address():
            assert job.process.is_alive(), job.err
            return (job.logs / "out").exists() and re.search(r"Serving at (\S+)/v1\n", job.out)

        yield Served(job, wait_until(address)[1], key)

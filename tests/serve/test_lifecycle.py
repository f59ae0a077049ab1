"""Clients that leave or stall, a full queue, SIGTERM, and an engine that fails."""

import http.client
import json
from contextlib import closing

import httpx
import openai
import pytest

from tests import forked, tiny
from tests.serve import failing
from tests.serve.process import COMPLETIONS_ARE_OLD, PATIENCE, serving, wait_until

pytestmark = [pytest.mark.slow, COMPLETIONS_ARE_OLD]

CONTEXT = 200_000  # so an answer runs for as long as a test needs it to
SECRET = "Private words"


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless")
    return tiny.save_target(folder, eos_token_id=None, max_position_embeddings=CONTEXT)


def complete(server, prompt=SECRET, max_tokens=CONTEXT // 2, **options):
    return server.client.completions.create(
        model=server.model, prompt=prompt, max_tokens=max_tokens, seed=0, **options
    )


def unread(server, stream):
    """A client that sends its request, and never reads."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    body = {"prompt": SECRET, "max_tokens": CONTEXT // 2, "stream": stream}
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    return closing(connection)


def wait_for_rows(server, running, waiting):
    def rows():
        return server.metric("num_requests_running"), server.metric("num_requests_waiting")

    wait_until(lambda: rows() == (running, waiting))


def is_unreachable(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False, timeout=PATIENCE)
    except httpx.TransportError:
        return True
    return False


def test_rows_are_freed_the_queue_is_bounded_and_sigterm_finishes_streams(endless):
    flags = "--target", endless, "--batch-size", 2, "--max-queue", 2, "--prefix-cache-gb", 0
    with serving(*flags) as server:
        expected = complete(server, max_tokens=50).choices[0].text
        with unread(server, stream=True):
            wait_for_rows(server, 1, 0)
            beside = complete(server, max_tokens=50)
            assert beside.choices[0].text == expected
            assert beside.usage.prompt_tokens_details.cached_tokens == 0
            with unread(server, stream=False):
                wait_for_rows(server, 2, 0)
                with pytest.raises(openai.RateLimitError):
                    complete(server, n=3)
                with unread(server, stream=True), unread(server, stream=False):
                    wait_for_rows(server, 2, 2)
                    with pytest.raises(openai.RateLimitError) as refused:
                        complete(server)
                    assert refused.value.code == "queue_full"
                wait_for_rows(server, 2, 0)
        wait_for_rows(server, 0, 0)
        wait_until(lambda: server.metric("finished_answers_total", reason="abort") == 4)

        # Two endless answers keep this stream open until the signal has taken effect.
        with unread(server, stream=True), unread(server, stream=True):
            wait_for_rows(server, 2, 0)
            stream = complete(server, max_tokens=50, stream=True)
            server.job.process.terminate()
            wait_until(lambda: is_unreachable(server))
        chunks = [chunk.choices[0] for chunk in stream]
        assert "".join(chunk.text for chunk in chunks) == expected
        assert chunks[-1].finish_reason == "length"
        assert server.job.wait() == 0
        assert SECRET not in server.job.out + server.job.err
        assert "Traceback" not in server.job.err


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(endless):
    with serving("--target", endless, "--drain-seconds", 0) as server:
        stream = complete(server, stream=True)
        server.job.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.job.wait() == 0
        assert "Traceback" not in server.job.err


def test_a_client_that_stops_reading_or_sending_is_dropped(endless):
    flags = "--target", endless, "--model-name", "x" * 100_000  # so chunks soon fill any buffer
    with serving(*flags, program=(failing.__file__,)) as server:
        with unread(server, stream=True):
            wait_until(lambda: server.metric("finished_answers_total", reason="abort") == 1)
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as stalled:
            headers = {"Content-Type": "application/json", "Content-Length": "9"}
            stalled.request("POST", "/v1/completions", "{", headers)
            assert stalled.getresponse().status == 408
        assert server.stop() == 0


def test_a_fault_reaches_each_client_and_logs_no_prompt(endless):
    with serving("--target", endless, program=(failing.__file__,)) as server:
        with pytest.raises(openai.InternalServerError):
            complete(server, f"{SECRET}!")
        stream = complete(server, stream=True)
        next(stream)
        with pytest.raises(openai.InternalServerError) as failed:
            complete(server, max_tokens=failing.FATAL_TOKENS)
        assert failed.value.type == "server_error"
        with pytest.raises(openai.APIError, match="The server failed"):
            list(stream)
        assert server.job.wait() == 1
        assert "A request failed with RuntimeError" in server.job.err
        assert "The engine failed with RuntimeError" in server.job.err
        assert SECRET not in server.job.out + server.job.err


def test_the_load_test_passes_at_a_small_size(target_folder, repository):
    flags = "--target", target_folder, "--requests", 120, "--questions", 12
    with forked.python(repository / "eval/serve_load.py", *flags) as job:
        status = job.wait()
        assert job.out, job.err
        results = json.loads(job.out)
    assert sum(results["requests"].values()) == 120
    assert all(results["requests"].values())
    # At this size the server is still warming up, and its answers may end before the signal.
    assert set(results["failed_checks"]) <= {"flat_memory", "streams_open_at_sigterm"}, results
    assert status == bool(results["failed_checks"])

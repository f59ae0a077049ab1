"""`prepare --server`, against a real HTTP server that answers with transformers' `generate`."""

import json
import socket
import threading
import time
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from transformers import AutoModelForCausalLM

from blockdraft.data import server as client
from blockdraft.errors import InputError
from blockdraft.eval.served import read_counters
from tests import tiny


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(
            200,
            {
                "data": [
                    {"id": name, "max_model_len": self.server.limit} for name in self.server.names
                ]
            },
        )

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Authorization"], body))
        if server.faults:
            if status := server.faults.pop():
                self.reply(status, {"message": "too long"})
            return  # otherwise the connection just closes
        server.waiting.append(self)
        server.most_waiting = max(server.most_waiting, len(server.waiting))
        with server.lock:
            time.sleep(0.01)
            tokens = tiny.reference_answer(server.model, body["prompt"], body["max_tokens"])
        server.waiting.remove(self)
        reason = "stop" if tokens[-1] == tiny.END else "length"
        self.reply(
            200, {"choices": [server.choice or {"token_ids": tokens, "finish_reason": reason}]}
        )

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(target_folder, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01,) * 4)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model = AutoModelForCausalLM.from_pretrained(target_folder)
        server.names = ["tiny"]
        server.choice = None
        server.lock = threading.Lock()
        server.limit = 512
        server.requests = []
        server.faults = []
        server.waiting = []
        server.most_waiting = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prepare(cli, server, target_folder, prompts, tmp_path):
    def run(*flags, status=0):
        where = "--target", target_folder, "--data", prompts, "--out", tmp_path
        url = f"http://127.0.0.1:{server.server_port}/v1"
        return cli(
            "prepare", *where, "--max-new-tokens", 16, "--server", url, *flags, status=status
        )

    return run


def contents(run):
    return [(sample.ids.tolist(), sample.start, sample.cut) for sample in tiny.stored_samples(run)]


def test_a_flaky_server_gives_the_data_that_the_target_gives(
    prepare, server, prepared, tmp_path, monkeypatch, cli
):
    monkeypatch.setenv(client.KEY_VARIABLE, "secret")
    server.faults = [503, 429, None]
    prepare("--batch-size", 3)
    assert contents(tmp_path) == contents(prepared)
    assert len(server.requests) == 24 + 3
    assert 1 < server.most_waiting <= 3
    path, authorization, body = server.requests[0]
    assert (path, authorization) == ("/v1/completions", "Bearer secret")
    assert (body["model"], body["temperature"], body["return_token_ids"]) == ("tiny", 0, True)
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.json"))
    cli("train", "--out", tmp_path, "--steps", 1)


@pytest.mark.parametrize(("reason", "answer"), [("stop", "Hi<|end|>"), ("length", "Hi")])
def test_text_is_tokenized_where_a_server_offers_no_ids(reason, answer, prepare, server, tmp_path):
    server.choice = {"text": "Hi", "finish_reason": reason}
    assert "gives no token ids" in prepare("--max-prompts", 3).err
    ids, start, cut = contents(tmp_path)[0]
    assert (tiny.tokenizer().decode(ids[start:]), cut) == (answer, reason == "length")


def test_a_server_that_goes_down_loses_no_finished_shard(prepare, server, prepared, tmp_path):
    prepare("--max-prompts", 6)
    server.faults = [500] * 1000
    assert "keeps failing" in prepare("--max-prompts", 24, "--batch-size", 1, status=1).err
    server.faults = []
    server.requests = []
    prepare("--max-prompts", 24, "--batch-size", 4)
    assert 18 <= len(server.requests) <= 19  # one may have been on its way
    assert contents(tmp_path) == contents(prepared)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"faults": [400] * 99}, (), 'status 400: {"message": "too long"}'),
        ({"limit": 100}, (), "Set --max-length 100"),
        ({"names": ["a", "b"]}, (), "Name the target with --server-model"),
        ({"choice": {"token_ids": [10**6]}}, (), "Check that it serves --target"),
        ({}, ("--server", "localhost:8000"), "--server must be like"),
        ({}, ("--answers", "keep"), "--server makes new answers"),
    ],
)
def test_a_wrong_server_is_named_with_the_fix(changes, flags, message, prepare, server):
    vars(server).update(changes)
    assert message in prepare("--max-prompts", 2, *flags, status=2).err


MODELS = '{"data": [{"id": "tiny"}]}'


class Scripted(BaseHTTPRequestHandler):
    """Gives its server's replies in turn, and repeats the last."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        replies = self.server.replies
        status, text = replies.pop(0) if len(replies) > 1 else replies[0]
        self.server.requests.append(self)
        self.server.on_request()
        self.send_response(status)
        if 300 <= status < 400:
            self.send_header("Location", text)
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class RoomyServer(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01,) * 4)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def start(*replies):
            server = stack.enter_context(RoomyServer(("127.0.0.1", 0), Scripted))
            server.url = f"http://127.0.0.1:{server.server_port}"
            server.replies = list(replies)
            server.requests = []
            server.on_request = lambda: None
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def test_the_key_does_not_follow_a_redirect_to_another_server(scripted, monkeypatch):
    monkeypatch.setenv(client.KEY_VARIABLE, "secret")
    other = scripted((200, MODELS))
    named = scripted((302, f"{other.url}/v1/models"))
    assert client.Server.at(named.url).model(None, 1) == "tiny"
    assert named.requests[0].headers["Authorization"] == "Bearer secret"
    assert other.requests[0].headers["Authorization"] is None


def test_a_prompt_does_not_follow_a_redirect(scripted):
    other = scripted((200, "{}"))
    named = scripted((307, other.url))
    with pytest.raises(InputError, match="status 307"):
        client.Server.at(named.url).complete({"prompt": [1]})
    assert not other.requests


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environments_proxy_is_used_unless_no_proxy_names_the_host(
    scheme, scripted, monkeypatch
):
    named = scripted((200, "direct"))
    proxy = scripted((200, "proxied"))
    monkeypatch.setenv("http_proxy", f"{scheme}me:p%40ss@127.0.0.1:{proxy.server_port}")
    assert client.Server.at(named.url).metrics() == "direct"
    monkeypatch.setenv("no_proxy", "")
    assert client.Server.at(named.url).metrics() == "proxied"
    (request,) = proxy.requests
    assert request.path == f"{named.url}/metrics"
    assert request.headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


def test_a_garbled_reply_is_asked_for_again(scripted):
    server = scripted((200, '{"choi'), (408, ""), (200, '{"choices": []}'))
    assert client.Server.at(server.url).complete({"prompt": [1]}) == {"choices": []}


def test_retries_end_after_the_last_pause(scripted):
    server = scripted((503, ""))
    with pytest.raises(OSError, match=r"keeps failing: HTTP Error 503: Service Unavailable$"):
        client.Server.at(server.url).complete({"prompt": [1]})
    assert len(server.requests) == 1 + len(client.PAUSES)


def test_a_stop_cuts_a_pause_short_and_sends_nothing_more(scripted, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (60,))
    server = scripted((503, ""))
    engine = client.Server.at(server.url)
    server.on_request = threading.Timer(0.1, engine.given_up.set).start
    started = time.monotonic()
    with pytest.raises(OSError, match="stopped"):
        engine.complete({"prompt": [1]})
    assert time.monotonic() - started < 30
    assert len(server.requests) == 1


def test_many_requests_are_in_flight_at_once(scripted):
    server = scripted((200, "{}"))
    server.on_request = threading.Barrier(128, timeout=30).wait
    replies = client.Server.at(server.url).complete_all([{"prompt": [1]}] * 128, 128)
    assert list(replies) == [{}] * 128
    assert len(server.requests) == 128


def test_a_refused_connection_gives_a_short_error(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        engine = client.Server.at(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(OSError, match=r"^\[Errno \d+\] Connection refused$"):
            engine.metrics()
        with pytest.raises(InputError, match=r"Connection refused\. Check --server"):
            engine.model(None, 1)


@pytest.mark.parametrize("reply", [(404, ""), (302, "/metrics"), (302, "http://[")])
def test_a_missing_metrics_page_is_an_os_error(reply, scripted):
    with pytest.raises(OSError):
        client.Server.at(scripted(reply).url).metrics()


def test_odd_lines_of_a_metrics_page_are_passed_over(scripted):
    odd_values = ["NaN", "+Inf", "-Inf", "-3", "1e999", "9" * 400, "many", "", "1 " + "9" * 400]
    odd_labels = ['{position="x"}', '{position="1000000000"}', '{position="1', "{,,}"]
    lines = [
        "<html>",
        "# TYPE broken",
        *(f"vllm:spec_a_total {value}" for value in odd_values),
        *(f"vllm:spec_a_total{labels} 1" for labels in odd_labels),
        "vllm:spec_a_created 1.7e+09",
        'vllm:spec_a_total{engine="0",model_name="a} b"} 2.0',
        'vllm:spec_a_total{engine="1"} 3e+01 1700000000000',
        'llamacpp:spec_b_total{position="2"} 4',
    ]
    server = scripted((200, "\n".join(lines)))
    assert read_counters(client.Server.at(server.url)) == {("spec_a", 0): 32, ("spec_b", 2): 4}

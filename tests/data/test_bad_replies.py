"""A real HTTP server whose replies go wrong for some prompts, or for all."""

import json
import os
import signal
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import time

import pytest

from blockdraft.data import server as client
from blockdraft.data.shards import Manifest
from blockdraft.data.unanswered import LONGEST_LEAD, Failures, Unanswered
from blockdraft.errors import InputError
from tests import tiny

ANSWER = [65, 66, 67, tiny.END]
TOKENIZER = tiny.tokenizer()
STALL = object()


def reply(**choice):
    return 200, {"choices": [choice], "usage": {"completion_tokens": len(ANSWER)}}, {}


GOOD = reply(token_ids=ANSWER, finish_reason="stop")
ABORT = reply(token_ids=ANSWER[:2], finish_reason="abort")
TOO_LONG = 400, {"message": "too long"}, {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "tiny", **self.server.card}]}, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = TOKENIZER.decode(body["prompt"])
        self.server.prompts.append(text)
        answer = self.server.answer(text)
        if answer is STALL:
            self.server.ended.wait(60)
        else:
            self.send(*answer)

    def send(self, status, content, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


class RoomyServer(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.001,) * 4)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with RoomyServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.card = {}
        server.prompts = []
        server.answer = lambda text: GOOD
        server.ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def prepare(cli, server, target_folder, prompts, tmp_path):
    def run(*flags, status=0):
        where = "--target", target_folder, "--data", prompts, "--out", tmp_path
        return cli("prepare", *where, "--server", server.url, *flags, status=status).err

    return run


def stored_answers(run):
    return [each.answer for side in (False, True) for each in tiny.stored_samples(run, side)]


def ask(server):
    return client.Server.at(server.url).complete({"prompt": TOKENIZER.encode("Hello")})


BAD_REPLIES = [
    (TOO_LONG, "the server refuses it with status 400"),
    ((200, {"choices": []}, {}), "the server gives no answer to it"),
    ((200, {"error": "lost"}, {}), "the server gives no answer to it"),
    (reply(text="", finish_reason="stop"), "the server gives no answer to it"),
    (reply(text=None, finish_reason="length"), "the server gives no answer to it"),
    (reply(token_ids=[[1]]), "the server's answer is not in the target's tokens"),
    (reply(text="Hi", finish_reason="content_filter"), "the server's filter cut its answer"),
    (reply(token_ids=ANSWER, prompt_token_ids=[1]), "the server changed its prompt"),
    (ABORT, "the server keeps failing on it"),
    ((500, {}, {}), "the server keeps failing on it"),
]


def test_a_prompt_without_an_answer_is_skipped_counted_and_named(prepare, server, tmp_path):
    by_prompt = {f"to {n}{'!' * (n % 7)}<": bad for n, (bad, _) in enumerate(BAD_REPLIES)}
    server.answer = lambda text: next((by_prompt[key] for key in by_prompt if key in text), GOOD)
    shown = prepare()
    assert stored_answers(tmp_path) == [ANSWER] * (24 - len(BAD_REPLIES))
    reasons = [reason for _, reason in BAD_REPLIES]
    assert Manifest.load(tmp_path / "data").skipped == {r: reasons.count(r) for r in reasons}
    for line, reason in enumerate(reasons, 1):
        (warning,) = (each for each in shown.splitlines() if f"jsonl line {line} (" in each)
        assert warning.endswith(f"): {reason}.")
    assert 'line 1 ({"message": "too long"})' in shown
    assert "1 skipped as the server refuses it" in shown

    server.prompts = []
    prepare()
    assert not server.prompts


def test_a_bad_prompt_that_is_left_for_last_does_not_stop_a_repeat(prepare, server, tmp_path):
    prepare("--max-prompts", 23)
    server.answer = lambda text: TOO_LONG
    assert "1 skipped as the server refuses it" in prepare("--max-prompts", 24)


@pytest.mark.parametrize("batch_size", [1, 24])
def test_a_server_that_fails_most_prompts_stops_the_job_and_loses_none(
    batch_size, prepare, server, tmp_path
):
    server.answer = lambda text: GOOD if len(server.prompts) == 24 else TOO_LONG
    message = prepare("--batch-size", batch_size, status=2).splitlines()[-1]
    assert "Most prompts get no answer, such as " in message
    assert all(part in message for part in ("counting.jsonl line", "too long", "--max-length"))
    server.answer = lambda text: GOOD
    prepare("--batch-size", batch_size)
    assert len(stored_answers(tmp_path)) == 24


@pytest.fixture
def second_round(prepare, tmp_path_factory):
    """After a round of 20 answers, it adds prompts and gives the flags that name them."""
    log = tmp_path_factory.mktemp("rounds") / "log.jsonl"

    def add(word, count):
        with log.open("a") as file:
            file.writelines(json.dumps({"prompt": f"{word} {n}"}) + "\n" for n in range(count))
        return "--data", log

    prepare(*add("old", 20))
    return add


@pytest.mark.parametrize("count", [1, LONGEST_LEAD - 1])
@pytest.mark.parametrize("bad", [(403, {}, {}), reply(token_ids=[10**6])])
def test_a_server_that_fails_a_small_later_round_loses_none_of_it(
    bad, count, second_round, prepare, server, tmp_path
):
    flags = second_round("new", count)
    server.answer = lambda text: bad
    assert "Most prompts get no answer" in prepare(*flags, status=2)
    server.answer = lambda text: GOOD
    assert f"Round 2 added {count} of them" in prepare(*flags)
    assert len(stored_answers(tmp_path)) == 20 + count


def test_a_later_round_whose_only_prompt_is_bad_ends(second_round, prepare, server):
    flags = second_round("new", 1)
    server.answer = lambda text: TOO_LONG if "new" in text else GOOD
    assert "1 skipped as the server refuses it" in prepare(*flags)
    server.prompts = []
    prepare(*flags)
    assert not server.prompts


def test_many_earlier_answers_do_not_hide_a_server_that_turns_wrong():
    failure = "line 1", Unanswered("it is refused", "no")
    failures = Failures(answered=10**6)
    for _ in range(100):
        failures.add(0, [failure] * 2)
        failures.stop_if_most(is_end=False)
        failures.add(3, [])
    failures.add(0, [failure] * LONGEST_LEAD)
    with pytest.raises(InputError, match="Most prompts"):
        failures.stop_if_most(is_end=False)


def test_a_wrong_key_is_not_taken_for_a_bad_prompt(server):
    server.answer = lambda text: (401, {}, {})
    with pytest.raises(InputError, match=f"status 401.*{client.KEY_VARIABLE}"):
        ask(server)


def test_eval_measures_the_prompts_that_the_server_takes(
    cli, server, target_folder, prompts, tmp_path
):
    server.answer = lambda text: TOO_LONG if "to 0<" in text else GOOD
    flags = "--server", server.url, "--target", target_folder, "--prompts", prompts, "--limit", 4
    shown = cli("eval", *flags, "--concurrency", 2, "--json", tmp_path / "out.json")
    assert "skipped prompt 1 (" in shown.err
    assert json.loads((tmp_path / "out.json").read_text())["domains"]["counting"]["prompts"] == 3
    server.answer = lambda text: TOO_LONG
    assert "Most prompts" in cli("eval", *flags, "--concurrency", 2, status=2).err


def test_an_aborted_answer_is_asked_for_again_and_never_stored(prepare, server, tmp_path):
    server.answer = lambda text: ABORT if server.prompts.count(text) == 1 else GOOD
    prepare("--max-prompts", 4)
    assert stored_answers(tmp_path) == [ANSWER] * 4


def test_a_server_that_aborts_everything_is_failing(server):
    server.answer = lambda text: ABORT
    with pytest.raises(OSError, match=r"keeps failing: .* finish_reason abort"):
        ask(server)


def test_sglangs_margin_under_its_context_is_advised_and_survived(prepare, server, tmp_path):
    """Its `get_request_length_limits` takes prompts of up to the context length less 6."""
    server.card = {"owned_by": "sglang", "max_model_len": 41}
    server.answer = lambda text: TOO_LONG if len(TOKENIZER.encode(text)) > 41 - 6 else GOOD
    assert "Set --max-length 35." in prepare(status=2)
    assert "skipped as the server refuses it" in prepare("--max-length", 41)
    assert max(each.start for each in tiny.stored_samples(tmp_path)) == 35


@pytest.fixture
def pauses(monkeypatch):
    """Recorded, in place of being waited out."""
    asked = []
    monkeypatch.setattr(client.Server, "_pause", lambda self, seconds: asked.append(seconds))
    return asked


def test_retry_after_sets_the_pause(server, pauses):
    values = ["7", formatdate(time() + 500, usegmt=True), "soon"]
    replies = [*((429, {}, {"Retry-After": value}) for value in values), GOOD]
    server.answer = lambda text: replies.pop(0)
    assert ask(server) == GOOD[1]
    assert pauses == [7, pytest.approx(500, abs=60), client.PAUSES[2]]


def test_a_retry_after_of_hours_stops_the_job_at_once(server, pauses):
    server.answer = lambda text: (503, {}, {"Retry-After": "7200"})
    with pytest.raises(OSError, match="asks to wait 120 minutes"):
        ask(server)
    assert (len(server.prompts), pauses) == (1, [])


def test_retries_are_told_once_for_all_the_requests_that_meet_a_fault(server, capsys):
    server.answer = lambda text: (503, {}, {}) if server.prompts.count(text) == 1 else GOOD
    bodies = [{"prompt": [token]} for token in range(8)]
    assert list(client.Server.at(server.url).complete_all(bodies, 8)) == [GOOD[1]] * 8
    (warning,) = capsys.readouterr().err.splitlines()
    assert "HTTP Error 503: Service Unavailable. Retrying in 0.001 s." in warning


def test_a_stall_is_told_and_retried_only_once(server, monkeypatch, capsys):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(client, "GREETING_SECONDS", 0.1)
    monkeypatch.setattr(client, "WAITING_SECONDS", 0.05)
    sent = []
    real = client.send
    monkeypatch.setattr(client, "send", lambda *given: sent.append(given[1]) or real(*given))
    server.answer = lambda text: STALL
    with pytest.raises(OSError, match=r"keeps failing: no reply within 0\.1 s"):
        list(client.Server.at(server.url).complete_all([{"prompt": [1, 2]}], 1))
    assert [body["prompt"] for body in sent] == [[1, 2], [1, 2], [1]]
    assert "Waiting for an answer" in capsys.readouterr().err


def test_sigterm_in_a_stall_leaves_nothing_for_the_interpreter_to_wait_for(prepare, server):
    first = threading.Lock()

    def stall(text):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGTERM)
        return STALL

    server.answer = stall
    before = set(threading.enumerate())
    assert "Interrupted" in prepare("--batch-size", 2, status=1)
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)

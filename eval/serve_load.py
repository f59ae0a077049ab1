"""Many clients, some of them rude, against a real `blockdraft serve`; then SIGTERM in mid-stream.

    python eval/serve_load.py [--target T] [flags of serve]

Each question is first answered alone, with its own seed. Under load it must get that text again.
It prints JSON, and its exit status is 1 if a request hangs or gets anything else, if memory grows,
or if SIGTERM cuts a stream or finds none open. The prefix cache is small, so that it soon fills.
"""

import argparse
import http.client
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from server_process import CHAT, PATIENCE, ServerProcess, chunks_of, serving

from blockdraft.config import DEFAULT_TARGET
from blockdraft.console import progress

TOPICS = ("rivers", "chess", "bread", "sorting", "Mars", "violins", "glass", "bees", "taxes")
MALFORMED = (
    b"",
    b'{"messages": [{"role": "user", "con',
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": NaN}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1e99}',
    b"\xff\xfe\xfd",
    b"[" * 100_000,
)
BODY_MB = 1
MOST_GROWTH = 0.03  # of resident memory, from the second quarter of the requests to the last
OPEN_STREAMS = 12  # at SIGTERM; more than a batch, so that some are still queued
OPEN_STREAM_TOKENS = 32


class Wrong(Exception):
    """A reply is not what its request should get."""


@dataclass
class Question:
    body: dict[str, Any]
    answer: str = ""


def question(number: int, tokens: int) -> Question:
    text = f"{number}: name one thing about {TOPICS[number % len(TOPICS)]}."
    messages = [{"role": "user", "content": text}]
    return Question({"messages": messages, "max_tokens": tokens, "seed": number})


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise Wrong(f"{found!r:.80} in place of {expected!r:.80}")


def whole_text(server: ServerProcess, body: dict[str, Any]) -> str:
    with server.send(body) as connection:
        response = connection.getresponse()
        expect(response.status, 200)
        return json.load(response)["choices"][0]["message"]["content"]


def streamed_text(response: http.client.HTTPResponse) -> str:
    expect(response.status, 200)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(response)]
    return "".join(delta.get("content", "") for delta in deltas)


def expect_refusal(server: ServerProcess, body: Any, status: int) -> None:
    with server.send(body) as connection:
        response = connection.getresponse()
        expect((response.status, list(json.load(response))), (status, ["error"]))


def whole(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    expect(whole_text(server, asked.body), asked.answer)


def streamed(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    with server.send(asked.body | {"stream": True}) as connection:
        expect(streamed_text(connection.getresponse()), asked.answer)


def leaves_in_mid_stream(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    with server.send(asked.body | {"stream": True, "max_tokens": 300}) as connection:
        response = connection.getresponse()
        expect(response.status, 200)
        next(chunks_of(response))
        response.close()


def leaves_before_the_reply(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    with server.send(asked.body | {"max_tokens": 300}):
        time.sleep(rng.uniform(0, 0.2))


def leaves_in_mid_body(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    headers = {"Content-Type": "application/json", "Content-Length": "1000"}
    with closing(server.connect()) as connection:
        connection.request("POST", CHAT, b'{"messages": ', headers)


def malformed(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    expect_refusal(server, rng.choice(MALFORMED), 400)


def oversized(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    pieces = [b" " * 100_000] * (20 * BODY_MB)
    expect_refusal(server, rng.choice([b"".join(pieces), iter(pieces)]), 413)


def past_the_context(server: ServerProcess, asked: Question, rng: random.Random) -> None:
    expect_refusal(server, {"messages": [{"role": "user", "content": "1 2 " * 100_000}]}, 400)


Client = Callable[[ServerProcess, Question, random.Random], None]
# Of every 20 requests:
MIX: dict[Client, int] = {
    whole: 6,
    streamed: 6,
    leaves_in_mid_stream: 2,
    leaves_before_the_reply: 1,
    leaves_in_mid_body: 1,
    malformed: 2,
    oversized: 1,
    past_the_context: 1,
}


def fault_of(name: str, attempt: Callable[[], None]) -> str | None:
    try:
        attempt()
    except (Wrong, OSError, ValueError, LookupError, http.client.HTTPException) as error:
        return f"{name}: {type(error).__name__}: {error}"  # a hang is a TimeoutError
    return None


def under_load(
    server: ServerProcess, questions: list[Question], requests: int, clients: int
) -> dict[str, Any]:
    kinds = [kind for kind, count in MIX.items() for _ in range(count)]
    plan = [kinds[number % len(kinds)] for number in range(requests)]
    random.Random(0).shuffle(plan)

    def run(number: int) -> tuple[str | None, float]:
        rng = random.Random(number)
        begun = time.monotonic()
        kind = plan[number]
        fault = fault_of(kind.__name__, partial(kind, server, rng.choice(questions), rng))
        return fault, time.monotonic() - begun

    memory = []  # after each request
    faults = []
    slowest = 0.0
    begun = time.monotonic()
    with ThreadPoolExecutor(clients) as threads, progress("Under load") as show:
        for fault, seconds in threads.map(run, range(requests)):
            if fault:
                faults.append(fault)
            slowest = max(slowest, seconds)
            memory.append(server.resident_mb())
            show(len(memory) / requests, f"{len(faults)} faults, {memory[-1]:.0f} MB")
    quarters = [np.median(part) for part in np.array_split(memory, 4)]
    return {
        "requests": Counter(kind.__name__ for kind in plan),
        "seconds": time.monotonic() - begun,
        "slowest_request_seconds": slowest,
        "faults": faults,
        "median_resident_mb_by_tenth": [round(np.median(x)) for x in np.array_split(memory, 10)],
        "peak_resident_mb": round(max(memory)),
        "memory_growth": float(quarters[3] / quarters[1] - 1),
    }


def open_answers(server: ServerProcess) -> int:
    return int(server.metric("num_requests_running") + server.metric("num_requests_waiting"))


def rows_left(server: ServerProcess) -> int:
    """Those of clients that have left are freed within a step."""
    deadline = time.monotonic() + 5
    while (rows := open_answers(server)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return rows


def terminated(server: ServerProcess, questions: list[Question]) -> dict[str, Any]:
    def read(asked: Question, response: http.client.HTTPResponse) -> None:
        expect(streamed_text(response), asked.answer)

    with ExitStack() as stack:
        bodies = [asked.body | {"stream": True} for asked in questions]
        connections = [stack.enter_context(server.send(body)) for body in bodies]
        responses = [connection.getresponse() for connection in connections]
        unfinished = open_answers(server)
        server.process.terminate()
        pairs = zip(questions, responses, strict=True)
        faults = [fault_of("sigterm", partial(read, *pair)) for pair in pairs]
    return {
        "streams": len(questions),
        "unfinished_at_the_signal": unfinished,
        "faults": [fault for fault in faults if fault],
        "exit_status": server.process.wait(PATIENCE),
    }


def failed_checks(results: dict[str, Any]) -> list[str]:
    sigterm = results["sigterm"]
    checks = {
        "right_replies": not results["faults"],
        "rows_freed": not results["rows_left"],
        "flat_memory": results["memory_growth"] <= MOST_GROWTH,
        "streams_open_at_sigterm": sigterm["unfinished_at_the_signal"] > 0,
        "streams_finished": not sigterm["faults"],
        "clean_exit": sigterm["exit_status"] == 0,
    }
    return [name for name, has_passed in checks.items() if not has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--questions", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=6)
    settings, others = parser.parse_known_args()
    flags = ["--precision", "fp32", "--max-body-mb", BODY_MB, "--prefix-cache-gb", 0.06, *others]

    questions = [question(number, settings.max_tokens) for number in range(settings.questions)]
    longer = [question(number, OPEN_STREAM_TOKENS) for number in range(OPEN_STREAMS)]
    with serving("--target", settings.target, *flags) as server:
        for asked in (*questions, *longer):
            asked.answer = whole_text(server, asked.body | {"cache_prompt": False})
        results = {
            "settings": vars(settings) | {"server_flags": " ".join(map(str, flags))},
            "distinct_answers": len({asked.answer for asked in questions}),
            **under_load(server, questions, settings.requests, settings.clients),
            "rows_left": rows_left(server),
            "sigterm": terminated(server, longer),
        }
    results["failed_checks"] = failed_checks(results)
    results["passed"] = not results["failed_checks"]
    print(json.dumps(results, indent=2))
    sys.exit(0 if results["passed"] else 1)


if __name__ == "__main__":
    main()

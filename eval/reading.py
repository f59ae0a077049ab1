"""Whether reading costs grow in line with the input: CPU seconds and memory at 1x and 10x its size.

Each input is read, split and tokenized as `prepare --answers keep`, `forecast` and
`eval --estimate --all-turns` do it, without the target's weights. Those that test a reader are only
read and split. Each measurement has a forked process of its own, and its memory is the peak above
that at its start.
"""

import argparse
import gzip
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, suppress
from functools import partial
from io import StringIO
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from blockdraft.config import (
    CPU_DEFAULTS,
    DEFAULT_LENGTH,
    DEFAULT_TARGET,
    ColumnSettings,
    Selection,
)
from blockdraft.data.encoding import encode_logged
from blockdraft.data.lengths import too_long_turns
from blockdraft.data.prepare import BATCHES_PER_SHARD
from blockdraft.eval.benchmarking import machine
from blockdraft.eval.prompts import Prompts
from blockdraft.eval.traffic import count_tokens, read_traffic
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.sources.reading import read_source
from blockdraft.sources.split import Split
from blockdraft.target.chat import Chat, Message, Refused
from blockdraft.target.loading import load_tokenizer

# Like those of current models, it has tools, and drops the reasoning before the last user message.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages if m.role == "user" %}{% set last.user = last.user + 1 %}{% endfor %}
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n
{%- if m.role == "user" %}{% set last.user = last.user - 1 %}{% endif %}
{%- if m.reasoning_content and not last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}
""".strip()
SENTENCE = "the test fails in a file of this module when we read each line and return its value"
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": PARAMETERS}}]
TURNS_PER_QUESTION = 20
WARM_UP = "warm-up.jsonl"  # is read first, so that fixed costs do not flatter the ratios
Record = dict[str, Any]


def text(choose: random.Random, words: int) -> str:
    return " ".join(choose.choices(SENTENCE.split(), k=words))


def session(turns: int, seed: int = 0) -> list[Message]:
    """An agent's messages, about 3 kB for each turn. They end with an answer."""
    choose = random.Random(seed)
    messages: list[Message] = []
    for turn in range(turns):
        if turn % TURNS_PER_QUESTION == 0:
            messages.append({"role": "user", "content": text(choose, 40)})
        answer = {"role": "assistant", "content": text(choose, 20)}
        messages.append(answer | {"reasoning_content": text(choose, 60)})
        if (turn + 1) % TURNS_PER_QUESTION and turn + 1 < turns:
            function = {"name": "shell", "arguments": json.dumps({"command": text(choose, 5)})}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages[-1] |= {"tool_calls": [call]}
            result = text(choose, 500)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages


def short_records(count: int) -> Iterator[Record]:
    choose = random.Random(0)
    for _ in range(count):
        yield {"prompt": text(choose, 30), "response": text(choose, 30)}


def conversations(turns: int, count: int = 1) -> Iterator[Record]:
    for seed in range(count):
        yield {"messages": session(turns, seed), "tools": TOOLS}


def request_log(turns: int) -> Iterator[Record]:
    messages = session(turns)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            request = {"messages": messages[:index], "tools": TOOLS}
            yield {"request": request, "response": {"choices": [{"message": message}]}}


def claude_code(turns: int) -> Iterator[Record]:
    for number, message in enumerate(session(turns)):
        line = {"sessionId": "s", "uuid": f"u{number}", "parentUuid": f"u{number - 1}"}
        blocks = [{"type": "text", "text": message["content"]}]
        if message["role"] == "tool":
            blocks = [
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}
            ]
        for call in message.get("tool_calls", ()):
            blocks.append({"type": "tool_use", "id": call["id"], "name": "shell", "input": {}})
        role = "assistant" if message["role"] == "assistant" else "user"
        yield line | {"type": role, "message": {"role": role, "content": blocks}}


def codex(turns: int) -> Iterator[Record]:
    yield {"type": "session_meta", "payload": {"id": "s"}}
    for message in session(turns):
        items = [{"type": "message", "role": message["role"], "content": message["content"]}]
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items = [{"type": "function_call_output", **result}]
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        yield from ({"type": "response_item", "payload": item} for item in items)


def anthropic_stream(deltas: int) -> Iterator[Record]:
    """One answer, with an event for each word."""
    block = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": " word"}
    events: list[Record] = [
        {"type": "message_start", "message": {"role": "assistant"}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *[{"type": "content_block_delta", "index": 0, "delta": delta}] * deltas,
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]
    stream = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    yield {"request": {"messages": [{"role": "user", "content": "Go on"}]}, "response": stream}


def wrapped(count: int) -> Iterator[Record]:
    yield {"data": list(short_records(count))}


class Input(NamedTuple):
    records: Callable[[int], Iterable[Record]]
    sizes: tuple[int, ...]  # each has ten times the bytes of the one before
    commands: tuple[str, ...] = ("read",)
    suffix: str = ".jsonl"


TOKENIZING = ("prepare", "forecast", "eval")
INPUTS = {
    "request_log": Input(request_log, (158, 500), TOKENIZING),
    "one_conversation": Input(conversations, (50, 500, 5000), TOKENIZING),
    "ten_conversations": Input(partial(conversations, count=10), (50, 500), ("prepare",)),
    "short_records": Input(short_records, (10_000, 100_000), TOKENIZING),
    "claude_code": Input(claude_code, (500, 5000)),
    "codex": Input(codex, (500, 5000)),
    "anthropic_stream": Input(anthropic_stream, (5000, 50_000)),
    "compressed": Input(short_records, (10_000, 100_000), suffix=".jsonl.gz"),
    "wrapped": Input(wrapped, (10_000, 100_000), suffix=".json"),
}


def write(name: str, size: int, path: Path) -> None:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in INPUTS[name].records(size))


def split_of(source: str, chat: Chat) -> Split:
    found = read_source(source, ColumnSettings(), RequestStyle(), Skips())
    return Split(found, True, 0, partial(too_long_turns, chat=chat, max_length=DEFAULT_LENGTH))


def read(source: str, chat: Chat) -> int:
    return split_of(source, chat).size


def prepare(source: str, chat: Chat) -> int:
    split = split_of(source, chat)
    chunk = BATCHES_PER_SHARD * CPU_DEFAULTS.batch_size
    encoded = 0
    for start in range(0, split.size, chunk):
        for example, _ in split.take(start, chunk):
            with suppress(Refused):
                encode_logged(example, chat, DEFAULT_LENGTH, {chat.tokenizer.eos_token_id})
                encoded += 1
    return encoded


def forecast(source: str, chat: Chat) -> int:
    domains = read_traffic(
        {"log": source}, ColumnSettings(), RequestStyle(), None, LoggedSampling(), set()
    )
    count_tokens(domains.values(), chat, {chat.tokenizer.eos_token_id}, CPU_DEFAULTS.block_size - 1)
    return len(domains["log"].counted)


def evaluate(source: str, chat: Chat) -> int:
    prompts = Prompts.read(Selection(prompts=[f"log={source}"], all_turns=True), ColumnSettings())
    return len(prompts.answered(chat, DEFAULT_LENGTH, {chat.tokenizer.eos_token_id})["log"])


# Each returns its count of prompts.
COMMANDS = {"read": read, "prepare": prepare, "forecast": forecast, "eval": evaluate}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak / 1e3


def measure(command: str, path: Path, target: str) -> dict[str, float]:
    chat = Chat(load_tokenizer(target), TEMPLATE)
    with redirect_stderr(StringIO()):
        COMMANDS[command](str(path.with_name(WARM_UP)), chat)
        memory = peak_megabytes()
        begun = time.process_time()
        prompts = COMMANDS[command](str(path), chat)
    seconds = time.process_time() - begun
    return {"cpu_seconds": seconds, "megabytes": peak_megabytes() - memory, "prompts": prompts}


def growth(values: list[float], least: float = 0.0) -> list[float]:
    """Each value as a multiple of the one before. Values under `least` count as that."""
    return [max(later, least) / max(earlier, least) for earlier, later in pairwise(values)]


def figures(measured: list[dict[str, float]]) -> dict[str, list[float]]:
    by_key = {key: [each[key] for each in measured] for key in measured[0]}
    return by_key | {
        "cpu_ratios": growth(by_key["cpu_seconds"]),
        "memory_ratios": growth(by_key["megabytes"], least=1.0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET, help="only its tokenizer is loaded")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--scale", type=float, default=1.0, help="of each input's sizes")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()

    inputs: dict[str, dict[str, Any]] = {}
    pending = {}
    pool = multiprocessing.get_context("fork").Pool(options.processes, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        write("one_conversation", 2, Path(folder) / WARM_UP)
        for name in options.inputs:
            kind = INPUTS[name]
            sizes = [ceil(size * options.scale) for size in kind.sizes]
            paths = [Path(folder) / f"{name}-{size}{kind.suffix}" for size in sizes]
            # Not in this process, whose freed memory would hide what a reading takes.
            pool.starmap(write, [(name, *each) for each in zip(sizes, paths, strict=True)])
            megabytes = [path.stat().st_size / 1e6 for path in paths]
            inputs[name] = {"sizes": sizes, "file_megabytes": megabytes}
            for command in kind.commands:
                tasks = [(command, path, options.target) for path in paths]
                pending[name, command] = pool.starmap_async(measure, tasks, chunksize=1)
        for (name, command), result in pending.items():
            inputs[name][command] = figures(result.get())
    print(json.dumps({"machine": machine(), "inputs": inputs}, indent=2))


if __name__ == "__main__":
    main()

"""Time `blockdraft serve` through HTTP, with llama.cpp's server beside it, in fp32 and greedily.

- conversation: the time to the first token in each turn, with the prefix cache and without.
- edits: whole requests that ask for a file with a change. No prefix is cached. The file is in
  the prompt, where lookup finds it too. A prediction is that file, another one ("wrong"), or the
  very answer ("exact").
- long_prompt: how long a stream and a short newcomer wait while a long prompt is prefilled.

One server runs at a time. Flags that this script does not know go to llama.cpp.
"""

import argparse
import json
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from engines import running
from openai import OpenAI

from blockdraft.config import DEFAULT_TARGET
from blockdraft.eval.benchmarking import machine
from blockdraft.target.chat import Chat
from blockdraft.target.loading import load_tokenizer

LIBRARY = Path(sysconfig.get_path("stdlib"))
SYSTEM_FILE = Path(__file__).parent.parent / "LICENSE"
READ_FILE = LIBRARY / "textwrap.py"  # each turn brings its next piece, as a tool's result would
PIECE_TOKENS = 60
TURN_TOKENS = 32  # of each answer
SPARE_TOKENS = 32  # that an edit's answer may be longer than its file
# Files of Python's standard library, fixed before any was measured. Each has its request, and
# what an answer no longer holds once the change is made.
EDITS = {
    "email/mime/base.py": ("Rename the class `MIMEBase` to `MimeRoot`.", "class MIMEBase"),
    "email/mime/text.py": ("Change the default subtype from 'plain' to 'html'.", "='plain'"),
    "email/mime/application.py": ("Rename the argument `_data` to `_payload`.", "self, _data"),
    "ctypes/macholib/dylib.py": ("Rename the variable `is_dylib` to `match`.", "is_dylib"),
    "importlib/metadata/_meta.py": ("Remove the method `read_text`.", "def read_text"),
    "asyncio/constants.py": ("Set `ACCEPT_RETRY_DELAY` to 5.", "ACCEPT_RETRY_DELAY = 1"),
}
UNCACHED: dict[str, Any] = {"cache_prompt": False}  # for llama.cpp


class Edit(NamedTuple):
    text: str
    prompt: str
    max_tokens: int
    replaced: str


@dataclass
class Reply:
    text: str = ""
    times: list[float] = field(default_factory=list)  # of its pieces, from the request on
    seconds: float = 0.0
    usage: Any = None


@dataclass
class Client:
    api: OpenAI
    model: str

    def ask(self, messages: list[Any], max_tokens: int, **fields: Any) -> Reply:
        reply = Reply()
        begun = time.perf_counter()
        chunks = self.api.chat.completions.create(
            model=self.model,
            messages=messages,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=fields,
        )
        for chunk in chunks:
            if chunk.choices and chunk.choices[0].delta.content:
                reply.times.append(time.perf_counter() - begun)
                reply.text += chunk.choices[0].delta.content
            reply.usage = chunk.usage or reply.usage
        reply.seconds = time.perf_counter() - begun
        return reply


@contextmanager
def serving(*command: object) -> Iterator[Client]:
    with (
        running(list(map(str, command))) as (server, model),
        OpenAI(base_url=server.url, api_key="none", max_retries=0) as api,
    ):
        client = Client(api, model)
        client.ask([user("Say hello.")], 8)  # the client's own first call is slow
        yield client


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def pieces_of(path: Path, chat: Chat, tokens: int) -> list[str]:
    """With single spaces, since llama.cpp's tokenizer splits some longer runs otherwise."""
    ids = chat.encode(" ".join(path.read_text().split()))
    return [chat.text(ids[start : start + tokens]) for start in range(0, len(ids), tokens)]


def edit_of(name: str, chat: Chat) -> Edit:
    text = (LIBRARY / name).read_text()
    request, replaced = EDITS[name]
    prompt = f"```python\n{text}```\n{request} Reply with the whole file."
    return Edit(text, prompt, len(chat.encode(text)) + SPARE_TOKENS, replaced)


def converse(client: Client, system: str, pieces: list[str], **fields: Any) -> list[Reply]:
    messages = [{"role": "system", "content": system}]
    replies = []
    for piece in pieces:
        messages.append(user(f"The file goes on:\n{piece}\nWhat does this part do?"))
        replies.append(client.ask(messages, TURN_TOKENS, **fields))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def make_edits(
    client: Client, edits: list[Edit], predictions: Sequence[str] = (), **fields: Any
) -> list[Reply]:
    replies = []
    for edit, prediction in zip_longest(edits, predictions):
        if prediction:
            fields["prediction"] = {"type": "content", "content": prediction}
        replies.append(client.ask([user(edit.prompt)], edit.max_tokens, **fields))
    return replies


def beside_long_prompt(client: Client, long_prompt: str) -> dict[str, float]:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(client.ask, [user("Write a long story about a lighthouse.")], 150)
        time.sleep(0.2)
        long = pool.submit(client.ask, [user(long_prompt)], 4)
        time.sleep(0.5)
        short = client.ask([user("Name a colour.")], 4)
    gaps = [later - earlier for earlier, later in pairwise(stream.result().times)]
    return {
        "long_first_token_seconds": long.result().times[0],
        "short_first_token_seconds": short.times[0],
        "longest_gap_in_stream_seconds": max(gaps, default=0.0),
    }


def same_texts(replies: list[Reply], expected: list[Reply]) -> int:
    return sum(one.text == other.text for one, other in zip(replies, expected, strict=True))


def conversation_figures(
    cached: list[Reply], uncached: list[Reply], expected: list[Reply]
) -> dict[str, Any]:
    with_cache, without = ([each.times[0] for each in replies] for replies in (cached, uncached))
    speedups = [slow / fast for slow, fast in zip(without[1:], with_cache[1:], strict=True)]
    return {
        "prompt_tokens": [each.usage.prompt_tokens for each in cached],
        "cached_tokens": [each.usage.prompt_tokens_details.cached_tokens for each in cached],
        "first_token_seconds": {"cache": with_cache, "no_cache": without},
        "later_turns": {
            "median_seconds": {"cache": median(with_cache[1:]), "no_cache": median(without[1:])},
            "median_speedup": median(speedups),
            "least_speedup": min(speedups),
        },
        "same_with_and_without_cache": same_texts(cached, uncached),
        "same_as_ours": same_texts(cached, expected),
    }


def edit_figures(replies: list[Reply], plain: list[Reply]) -> dict[str, Any]:
    """Speeds count the whole request, with its prefill, unless they are called decoding."""

    def speed(each: list[Reply]) -> float:
        return sum(r.usage.completion_tokens for r in each) / sum(r.seconds for r in each)

    def decoding_speed(each: list[Reply]) -> float:
        tokens = sum(r.usage.completion_tokens - 1 for r in each)
        return tokens / sum(r.seconds - r.times[0] for r in each)

    pairs = zip(replies, plain, strict=True)
    return {
        "tokens_per_second": speed(replies),
        "speedup": speed(replies) / speed(plain),
        "decoding_tokens_per_second": decoding_speed(replies),
        "decoding_speedup": decoding_speed(replies) / decoding_speed(plain),
        "speedup_by_file": [speed([one]) / speed([other]) for one, other in pairs],
        "same_as_plain": same_texts(replies, plain),
    }


def file_figures(edit: Edit, predicted: Reply) -> dict[str, Any]:
    details = predicted.usage.completion_tokens_details
    return {
        "answer_tokens": predicted.usage.completion_tokens,
        "accepted_prediction_tokens": details.accepted_prediction_tokens,
        "likeness": SequenceMatcher(None, edit.text, predicted.text, autojunk=False).ratio(),
        "old_code_is_gone": edit.replaced not in predicted.text,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--target", default=DEFAULT_TARGET)
    add("--llama-server", default="llama-server", help="its executable")
    add("--f32", help="the target as a GGUF file in f32, which llama.cpp computes as we do")
    add("--f16", help="and in f16, in which it reads as many bytes as we do, and rounds more")
    add("--system-tokens", type=int, default=2000)
    add("--turns", type=int, default=10)
    add("--files", type=int, default=len(EDITS))
    options, flags = parser.parse_known_args()

    chat = Chat(load_tokenizer(options.target))
    system = pieces_of(SYSTEM_FILE, chat, options.system_tokens)[0]
    pieces = pieces_of(READ_FILE, chat, PIECE_TOKENS)[: options.turns]
    names = list(EDITS)[: options.files]
    edits = [edit_of(name, chat) for name in names]
    other_file = pieces_of(READ_FILE, chat, edits[0].max_tokens)[0]

    ours = [sys.executable, "-m", "blockdraft", "serve", "--target", options.target]
    ours += ["--precision", "fp32"]
    ways = {}
    with serving(*ours) as client:
        cached = converse(client, system, pieces)
    with serving(*ours, "--prefix-cache-gb", 0) as client:
        uncached = converse(client, system, pieces)
        ways["lookup+prediction"] = make_edits(client, edits, [each.text for each in edits])
        ways["lookup"] = make_edits(client, edits)
        ways["lookup+wrong"] = make_edits(client, edits, [other_file] * len(edits))
        ways["lookup+exact"] = make_edits(client, edits, [each.text for each in ways["lookup"]])
        long_prompt = beside_long_prompt(client, system)
    with serving(*ours, "--prefix-cache-gb", 0, "--tree-nodes", 1) as client:
        ways["plain"] = make_edits(client, edits)
    conversations = {"blockdraft": conversation_figures(cached, uncached, cached)}

    for dtype, path in (("f32", options.f32), ("f16", options.f16)):
        if path is None:
            continue
        name = f"llama.cpp {dtype}"
        theirs = [options.llama_server, "-m", path, "-t", torch.get_num_threads()]
        theirs += ["-np", 1, "-c", 4096, "-ctk", dtype, "-ctv", dtype, *flags]
        with serving(*theirs) as client:
            turns = converse(client, system, pieces), converse(client, system, pieces, **UNCACHED)
            conversations[name] = conversation_figures(*turns, cached)
            ways[name] = make_edits(client, edits, **UNCACHED)
        with serving(*theirs, "--spec-type", "ngram-simple") as client:
            ways[f"{name} lookup"] = make_edits(client, edits, **UNCACHED)

    files = map(file_figures, edits, ways["lookup+prediction"])
    results = {
        "machine": machine(),
        "target": options.target,
        "llama_cpp_flags": flags,
        "conversation": conversations,
        "edits": {
            "files": dict(zip(names, files, strict=True)),
            "ways": {name: edit_figures(replies, ways["plain"]) for name, replies in ways.items()},
        },
        "long_prompt": long_prompt,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

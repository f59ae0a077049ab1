"""Serve a draft in a real engine, and compare it with the engine's plain text and with our eval.

The engine starts on this machine with the command of the draft's card. Flags that this script does
not know go to the engine.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from blockdraft.config import Sampling
from blockdraft.data.server import Server
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError
from blockdraft.eval.acceptance import acceptance
from blockdraft.eval.benchmarking import machine
from blockdraft.eval.estimate import Replayer
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.prompts import prompt_ids
from blockdraft.eval.served import request_bodies, served_round
from blockdraft.formats.card import Card
from blockdraft.formats.engines import ENGINES, TARGET_GGUF
from blockdraft.formats.export import export_draft
from blockdraft.inference.engine import SPECULATIVE_BATCH
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request

START_SECONDS = 1800
# vLLM and SGLang return token ids for the first field, and llama.cpp for the other two.
WITH_TOKENS = {"return_token_ids": True, "return_tokens": True, "verbose": True}


@contextmanager
def running(command: list[str]) -> Iterator[tuple[Server, str]]:
    """The server, once it answers, and the name of its model."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
    server, deadline = Server.at(f"http://127.0.0.1:{port}"), time.monotonic() + START_SECONDS
    try:
        model = None
        while model is None:
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start. Its log is above.")
            time.sleep(0.5)
            with suppress(InputError):
                model = server.model(None, 1)
        yield server, model
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def tokens_of(reply: dict[str, Any]) -> list[int]:
    return reply["choices"][0].get("token_ids") or reply["__verbose"]["tokens"]


def ours(models: Models, requests: list[Request]) -> float | None:
    """What `eval --engine` reports."""
    answers = models.chain_engine(SPECULATIVE_BATCH).generate(requests)
    return acceptance(answers, 0)["acceptance_length"]


def replayed(models: Models, prompts: list[list[int]], answers: list[list[int]]) -> float:
    """Greedy guesses over the engine's own answers: a comparison with no sampling noise."""
    assert models.draft is not None
    produced = []
    for prompt, answer in zip(prompts, answers, strict=True):
        sample = Sample(torch.tensor(prompt + answer), len(prompt))
        produced += Replayer(models.draft, models.target).teacher_forced(sample).answer.produced
    return sum(produced) / len(produced)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--engine", choices=ENGINES, required=True)
    add("--draft", required=True)
    add("--prompts", nargs="+", required=True)
    add("--format", help="of the export; by default the engine's own")
    add("--program", help="the engine's executable, if it is not on the path")
    add("--target-gguf", default=TARGET_GGUF, help="for llama.cpp")
    add("--limit", type=int, default=20, help="prompts of each file")
    add("--sampled-limit", type=int, help="the same above temperature 0, where noise needs more")
    add("--max-new-tokens", type=int, default=64)
    add("--temperatures", type=float, nargs="+", default=[0, 0.7])
    add("--concurrency", type=int, default=4)
    options, flags = parser.parse_known_args()

    engine = ENGINES[options.engine]
    tokens = options.max_new_tokens
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "export")
        export_draft(options.draft, options.format or engine.format, export)
        models = Models.load(str(export), precision="fp32")
        assert models.draft is not None
        words = engine.command(Card.read(str(export)).pairing(models.draft.config), str(export))
        words = [options.target_gguf if word == TARGET_GGUF else word for word in words]
        words[0] = options.program or words[0]
        first = next(n for n, word in enumerate(words) if word.startswith(("--spec", "-md")))

        def prompts_for(sampling: Sampling) -> list[list[int]]:
            limit = (sampling.temperature and options.sampled_limit) or options.limit
            max_length = models.target.shape.context_limit - tokens
            files = prompt_ids(options.prompts, models.chat, max_length, limit).values()
            return [ids for each in files for ids in each]

        def ask(server: Server, model: str, sampling: Sampling) -> tuple[list[list[int]], Any]:
            fields = [{"prompt": ids, **WITH_TOKENS} for ids in prompts_for(sampling)]
            bodies = request_bodies(model, fields, sampling, tokens)
            replies, figures = served_round(server, bodies, options.concurrency)
            return [tokens_of(reply) for reply in replies], figures

        samplings = [Sampling(each) for each in options.temperatures]
        with running([*words, *flags]) as served:
            drafted = {sampling: ask(*served, sampling) for sampling in samplings}
        with running([*words[:first], *flags]) as served:
            plain, plain_figures = ask(*served, Sampling())

    results = {}
    for sampling, (answers, figures) in drafted.items():
        prompts = prompts_for(sampling)
        requests = seeded_requests(prompts, engine.sampling(sampling, models.draft.config), tokens)
        figures["our_acceptance_length"] = ours(models, requests)
        figures["replayed_acceptance_length"] = replayed(models, prompts, answers)
        if not sampling.temperature:
            figures["same_as_plain"] = sum(a == b for a, b in zip(answers, plain, strict=True))
            figures["plain_tokens_per_second"] = plain_figures["tokens_per_second"]
        results[f"{sampling.temperature:g}"] = figures
    print(
        json.dumps(
            {"engine": options.engine, "machine": machine(), "temperatures": results}, indent=2
        )
    )


if __name__ == "__main__":
    main()

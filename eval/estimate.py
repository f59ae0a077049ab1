"""`eval --estimate` against the real loop: greedy acceptance on the same answers, and the time."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from blockdraft.data.shards import Sample
from blockdraft.eval.acceptance import acceptance
from blockdraft.eval.benchmarking import machine
from blockdraft.eval.estimate import Replayer
from blockdraft.eval.prompts import prompt_ids
from blockdraft.inference.engine import SPECULATIVE_BATCH
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    begun = time.perf_counter()
    return work(), time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=16, help="prompts of each file")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()

    models = Models.load(options.draft)
    assert models.draft is not None
    results: dict[str, Any] = {"machine": machine()}
    replayer = Replayer(models.draft, models.target, has_trees=False)
    limit = models.target.shape.context_limit
    for name, prompts in prompt_ids(options.prompts, models.chat, limit, options.limit).items():
        requests = [Request(ids, options.max_new_tokens) for ids in prompts]
        _, batched = timed(partial(models.chain_engine(SPECULATIVE_BATCH).generate, requests))
        answers, alone = timed(partial(models.chain_engine().generate, requests))
        samples = [
            Sample(torch.tensor(each.request.prompt + each.tokens), len(each.request.prompt))
            for each in answers
        ]
        found, seconds = timed(partial(replayer.estimate, name, samples))
        results[name] = {
            "decoded": acceptance(answers, 0)["acceptance_length"],
            "estimated": acceptance([each.answer for each in found], 0)["acceptance_length"],
            "times_faster": alone / seconds,
            "times_faster_than_batched": batched / seconds,
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""`eval --estimate` against the real loop: greedy acceptance on the same answers, and the time."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from blockdraft.config import Sampling
from blockdraft.data.shards import Sample
from blockdraft.eval.acceptance import acceptance
from blockdraft.eval.estimate import estimate
from blockdraft.inference.loop import SPECULATIVE_BATCH, Request
from blockdraft.inference.pair import Pair
from blockdraft.run.prompts import prompt_ids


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

    pair, results = Pair.load(options.draft, None, "auto", None, None), {}
    assert pair.draft is not None
    decoder, room = pair.decoder(Sampling(), chain=True), pair.target.shape.context_limit
    for name, prompts in prompt_ids(options.prompts, pair.chat, room, options.limit).items():
        requests = [Request(ids, options.max_new_tokens) for ids in prompts]
        _, batched = timed(partial(decoder.answers, requests, SPECULATIVE_BATCH))
        answers, alone = timed(partial(decoder.answers, requests))
        samples = [
            Sample(torch.tensor(each.request.prompt + each.tokens), len(each.request.prompt))
            for each in answers
        ]
        found, seconds = timed(partial(estimate, name, pair.draft, pair.target, samples))
        results[name] = {
            "decoded": acceptance(answers, 1)["acceptance_length"],
            "estimated": found.figures["acceptance_length"],
            "times_faster": alone / seconds,
            "times_faster_than_batched": batched / seconds,
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""Count the answers that differ from plain decoding of one prompt at a time, for the same seed."""

import argparse
import json
from dataclasses import replace
from typing import Any

import torch

from blockdraft.config import Sampling
from blockdraft.console import note
from blockdraft.draft.network import Draft
from blockdraft.inference.loop import SPECULATIVE_BATCH, Answer, Request
from blockdraft.inference.pair import Pair, for_decoding
from blockdraft.inference.planner import Planner
from blockdraft.run.prompts import prompt_ids

FIXED_NODES = 4  # a budget would turn off an untrained draft, and on a CPU any draft in a batch


def compare(answers: list[Answer], expected: list[Answer]) -> dict[str, Any]:
    produced = [count for answer in answers for count in answer.produced]
    return {
        "different": sum(a.tokens != b.tokens for a, b in zip(answers, expected, strict=True)),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "tokens_per_pass": round(sum(produced) / max(1, len(produced)), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.7, 1.0])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()

    pair = Pair.load(options.draft, None, options.precision, None, None)
    room = pair.target.shape.context_limit
    (prompts,) = prompt_ids([options.prompts], pair.chat, room, options.limit).values()
    requests = [Request(ids, options.max_new_tokens, seed) for seed, ids in enumerate(prompts)]
    assert pair.draft is not None
    torch.manual_seed(0)
    untrained = for_decoding(Draft(pair.draft.config).requires_grad_(False), pair.target)
    results: dict[float, dict[str, Any]] = {}
    for temperature in options.temperatures:
        trained = pair.decoder(Sampling(temperature))
        plain = replace(trained, draft=None, planner=None)
        fixed = replace(trained, planner=Planner(nodes=FIXED_NODES))
        ways = {
            "no draft, batched": (plain, SPECULATIVE_BATCH),
            "trained, alone": (trained, 1),
            "trained, batched": (trained, SPECULATIVE_BATCH),
            "trained, fixed tree, batched": (fixed, SPECULATIVE_BATCH),
            "untrained, alone": (replace(fixed, draft=untrained), 1),
            "untrained, batched": (replace(fixed, draft=untrained), SPECULATIVE_BATCH),
        }
        expected, found = plain.answers(requests), results.setdefault(temperature, {})
        for way, (decoder, size) in ways.items():
            found[way] = compare(decoder.answers(requests, size), expected)
            note(f"{way} at {temperature}: {found[way]['different']} differ.")
    settings = {"prompts": len(requests), "precision": options.precision}
    print(json.dumps({**settings, "temperatures": results}, indent=2))


if __name__ == "__main__":
    main()

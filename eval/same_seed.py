"""Count the answers that differ from plain decoding of one prompt at a time, for the same seed."""

import argparse
import json
from typing import Any

import torch

from blockdraft.config import Sampling
from blockdraft.console import note
from blockdraft.draft.network import Draft
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.prompts import prompt_ids
from blockdraft.inference.engine import SPECULATIVE_BATCH
from blockdraft.inference.models import Models, for_decoding
from blockdraft.inference.sequence import Sequence

FIXED_NODES = 4  # an adaptive width would turn off an untrained draft, and any in a CPU's batch


def compare(answers: list[Sequence], expected: list[Sequence]) -> dict[str, Any]:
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

    trained = Models.load(options.draft, precision=options.precision)
    target = trained.target
    files = prompt_ids([options.prompts], trained.chat, target.shape.context_limit, options.limit)
    (prompts,) = files.values()
    assert trained.draft is not None
    torch.manual_seed(0)
    random_draft = for_decoding(Draft(trained.draft.config).requires_grad_(False), target)
    untrained = Models(target, random_draft, trained.chat)
    ways = {
        "no draft, batched": trained.plain_engine(SPECULATIVE_BATCH),
        "trained, alone": trained.tree_engine(),
        "trained, batched": trained.tree_engine(None, SPECULATIVE_BATCH),
        "trained, fixed tree, batched": trained.tree_engine(FIXED_NODES, SPECULATIVE_BATCH),
        "untrained, alone": untrained.tree_engine(FIXED_NODES),
        "untrained, batched": untrained.tree_engine(FIXED_NODES, SPECULATIVE_BATCH),
    }
    results: dict[float, dict[str, Any]] = {}
    for temperature in options.temperatures:
        requests = seeded_requests(prompts, Sampling(temperature), options.max_new_tokens)
        expected = trained.plain_engine().generate(requests)
        found = results[temperature] = {}
        for way, engine in ways.items():
            found[way] = compare(engine.generate(requests), expected)
            note(f"{way} at {temperature}: {found[way]['different']} differ.")
    settings = {"prompts": len(prompts), "precision": options.precision}
    print(json.dumps({**settings, "temperatures": results}, indent=2))


if __name__ == "__main__":
    main()

"""Tokens per pass under each verification rule, at an equal width and with no n-gram lookup."""

import argparse
import json

from blockdraft.config import Sampling
from blockdraft.eval.acceptance import acceptance
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.prompts import prompt_ids
from blockdraft.inference.engine import SPECULATIVE_BATCH
from blockdraft.inference.models import Models
from blockdraft.inference.planner import FixedTreePlanner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()

    models = Models.load(options.draft)
    assert models.draft is not None
    guesses = models.draft.config.guesses
    temperature = options.temperature
    limit = models.target.shape.context_limit
    (prompts,) = prompt_ids([options.prompts], models.chat, limit, options.limit).values()
    results = {}
    for name, sampling, is_tree in (
        ("rejection, chain", Sampling(temperature, verify="rejection"), False),
        ("coupled, chain", Sampling(temperature), False),
        ("coupled, tree, noise ignored", Sampling(temperature, draft_temperature=0), True),
        ("coupled, tree", Sampling(temperature), True),
    ):
        engine = models.chain_engine(SPECULATIVE_BATCH)
        if is_tree:
            engine.planner = FixedTreePlanner(1 + guesses, uses_lookup=False)
        answers = engine.generate(seeded_requests(prompts, sampling, options.max_new_tokens))
        results[name] = acceptance(answers, guesses)["acceptance_length"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

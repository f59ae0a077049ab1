"""Tokens per pass under each verification rule, at an equal width and with no copying."""

import argparse
import json

from blockdraft.config import Sampling
from blockdraft.eval.acceptance import acceptance
from blockdraft.inference.loop import SPECULATIVE_BATCH, Decoder, Request
from blockdraft.inference.pair import Pair
from blockdraft.inference.planner import Planner
from blockdraft.inference.rules import rule_for
from blockdraft.run.prompts import prompt_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()

    pair, temperature = Pair.load(options.draft, None, "auto", None, None), options.temperature
    room = pair.target.shape.context_limit
    (prompts,) = prompt_ids([options.prompts], pair.chat, room, options.limit).values()
    requests = [Request(ids, options.max_new_tokens, seed) for seed, ids in enumerate(prompts)]
    results = {}
    for name, sampling, is_tree in (
        ("rejection, chain", Sampling(temperature, verify="rejection"), False),
        ("coupled, chain", Sampling(temperature), False),
        ("coupled, tree, noise ignored", Sampling(temperature, draft_temperature=0), True),
        ("coupled, tree", Sampling(temperature), True),
    ):
        decoder = Decoder(pair.target, rule_for(sampling), pair.draft)
        decoder.planner = Planner(nodes=decoder.block_size, copying=False) if is_tree else None
        answers = decoder.answers(requests, SPECULATIVE_BATCH)
        results[name] = acceptance(answers, decoder.block_size)["acceptance_length"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""What a long context costs a draft, with a sliding window and without: time, memory, acceptance.

The same weights run under each window. A long prompt is a request after a history of other
conversations, as in a chat that has gone on for a while.
"""

import argparse
import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import torch

from blockdraft.data.batches import Anchored, Batch
from blockdraft.data.domains import Domain
from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample
from blockdraft.draft.config import with_window
from blockdraft.draft.network import Draft
from blockdraft.eval.benchmarking import all_answers, machine, seconds
from blockdraft.eval.replay import replay_answer
from blockdraft.formats.reading import load_draft
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import for_decoding
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import Target
from blockdraft.target.cache import Span
from blockdraft.target.loading import load_target
from blockdraft.target.trace import Trace

BATCH = 8


def under_window(name: str, target: Target, window: int) -> Draft:
    draft = load_draft(name)
    draft.config = with_window(draft.config, window)
    return for_decoding(draft, target)


def draft_pass(draft: Draft, target: Target, context: int) -> tuple[Callable[[], object], int]:
    """One step's work for the draft, in the cache that an engine gives it. Also that cache's bytes.

    It scores only its shortlist, so that the LM head hides little of the attention's time.
    """
    proposer = DraftProposer(draft, target, use_shortlist=True)
    runner = Engine(target, proposer).runner
    width = 1 + proposer.guesses
    runner.reserve(1, context + width)
    span = Span.at(0, [context], width, target.device)
    features = torch.ones(1, width, draft.config.hidden_size * len(proposer.taps))
    features = features.to(target.device, target.dtype)
    one = torch.ones(1, dtype=torch.long, device=target.device)

    def run() -> object:
        with runner.no_grad():
            proposer.observe(features, span, runner.draft_cache)
            return proposer.propose(one, one + context, width * one, span, runner.draft_cache)

    run()
    return run, runner.draft_cache.nbytes()


def costs(drafts: dict[int, Draft], target: Target, contexts: list[int], rounds: int) -> Any:
    """All passes take turns, so that a busy moment falls on all alike."""
    passes = {
        (window, context): draft_pass(draft, target, context)
        for window, draft in drafts.items()
        for context in contexts
    }
    times: dict[tuple[int, int], list[float]] = {key: [] for key in passes}
    for _ in range(rounds):
        for key, (run, _) in passes.items():
            times[key].append(seconds(run))
    results = {}
    for window in drafts:
        medians = {context: median(times[window, context]) for context in contexts}
        results[window] = {
            "milliseconds": {context: 1000 * each for context, each in medians.items()},
            "longest_over_shortest": medians[max(contexts)] / medians[min(contexts)],
            "cache_mb": {context: passes[window, context][1] / 1e6 for context in contexts},
        }
    return results


def answered(
    target: Target, taps: tuple[int, ...], prompts: list[list[int]], limit: int
) -> list[tuple[Sample, Trace]]:
    """The target's answers that do not loop, with its features."""
    engine = Engine(target, max_batch_size=BATCH, trace_taps=taps)
    sequences = engine.generate(Request(prompt, limit) for prompt in prompts)
    return [
        (Sample(torch.tensor(each.ids), len(each.request.prompt)), Trace.join(each.traces))
        for each in sequences
        if len(each.tokens) > 1 and not loops(each.tokens)
    ]


def acceptance(draft: Draft, target: Target, answers: list[tuple[Sample, Trace]]) -> float | None:
    produced = []
    for sample, trace in answers:
        item = Anchored.everywhere(sample)
        positions, _ = item.logit_positions(draft.config.guesses)
        index = positions - (sample.start - 1)  # the logits begin with the prompt's last token
        by_guess = Trace(trace.features, trace.top_ids[index], trace.top_logits[index])
        batch = Batch.stack([Batch.of(item, by_guess)], target.device)
        produced += replay_answer(draft, target, batch)
    return sum(produced) / len(produced) if produced else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--data", type=Path, required=True, help="a prepared run, for prompts")
    parser.add_argument("--history", type=Path, required=True, help="another, for the history")
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 512, 2048], help="0 is none")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 8000], help="in tokens")
    parser.add_argument("--limit", type=int, default=48, help="prompts")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=300, help="of timing")
    options = parser.parse_args()

    target = load_target(Domain.open(options.data).manifest.origin.target.name, "auto")
    drafts = {window: under_window(options.draft, target, window) for window in options.windows}
    results = costs(drafts, target, options.contexts, options.rounds)

    requests = [sample.prompt for sample in all_answers(options.data)[: options.limit]]
    earlier = Domain.open(options.history).samples(held_out=True)
    history = list(chain.from_iterable(sample.ids.tolist() for sample in earlier))
    taps = drafts[options.windows[0]].config.target_layer_ids
    counts = {}
    for context in options.contexts:
        start = history[: max(0, context - int(median(map(len, requests))))]
        prompts = [start + request for request in requests]
        answers = answered(target, taps, prompts, options.max_new_tokens)
        counts[context] = {"median_prompt": median(map(len, prompts)), "answers": len(answers)}
        for window, draft in drafts.items():
            lengths = results[window].setdefault("acceptance_length", {})
            lengths[context] = acceptance(draft, target, answers)
    print(json.dumps({"machine": machine(), "contexts": counts, "windows": results}, indent=2))


if __name__ == "__main__":
    main()

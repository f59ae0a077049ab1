"""A run's draft against tables of n-grams, and what each source adds to a tree of equal size.

All figures are greedy tokens per pass, replayed over the answers of prepared runs, without those
that loop. A table guesses one chain, as long as the draft's: each guess is the most frequent
successor of the longest match.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from blockdraft.config import FeatureSettings
from blockdraft.console import progress
from blockdraft.data.domains import Domain, all_samples
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample
from blockdraft.eval.benchmarking import all_answers, replayed_length
from blockdraft.eval.tree_replay import context_of, lattices_along, replay_trees
from blockdraft.inference.models import Models
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.run.corpus import read_corpus
from blockdraft.run.folder import RunFolder

LONGEST_MATCH = 6  # of a table


class Table:
    """How often each token followed each n-gram."""

    def __init__(self) -> None:
        self.successors: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def count(self, ids: list[int], start: int, end: int) -> None:
        for position in range(start, end):
            for length in range(1, min(position, LONGEST_MATCH) + 1):
                self.successors[tuple(ids[position - length : position])][ids[position]] += 1


def guess(tables: list[Table], text: list[int]) -> int | None:
    """Of equally long matches, that of the earlier table wins."""
    for length in range(LONGEST_MATCH, 0, -1):
        for table in tables:
            if found := table.successors.get(tuple(text[-length:])):
                return found.most_common(1)[0][0]
    return None


def replay_tables(
    sample: Sample, guesses: int, uses_context: bool, training: Table | None
) -> list[int]:
    """The tokens that each pass produces."""
    ids = sample.ids.tolist()
    context = Table()
    tables = [context] if uses_context else []
    if training is not None:
        tables.append(training)

    produced = []
    counted = 1
    known = sample.start + 1  # the prefill gives the first token
    while known < len(ids):
        context.count(ids, counted, known)
        counted = known
        last = min(known + guesses, len(ids) - 1)
        position = known
        while position < last and guess(tables, ids[:position]) == ids[position]:
            position += 1
        produced.append(position + 1 - known)
        known = position + 1
    return produced


def per_pass(produced: list[int]) -> float:
    return round(sum(produced) / len(produced), 3)


def table_figures(samples: list[Sample], guesses: int, training: Table) -> dict[str, float]:
    ways = {
        "context": (True, None),
        "training_answers": (False, training),
        "both": (True, training),
    }
    return {
        name: per_pass([n for sample in samples for n in replay_tables(sample, guesses, *way)])
        for name, way in ways.items()
    }


def tree_figures(
    models: Models, features: Features, samples: list[Sample], sizes: list[int]
) -> dict[int, dict[str, float]]:
    assert models.draft is not None
    proposer = DraftProposer(models.draft, models.target, use_shortlist=True)
    produced: dict[int, defaultdict[str, list[int]]] = {size: defaultdict(list) for size in sizes}
    with progress("Replaying trees") as show:
        for number, sample in enumerate(samples, 1):
            lattices = lattices_along(proposer, sample, context_of(sample, features))
            for size, found in produced.items():
                without_corpus = FixedTreePlanner(size)
                with_corpus = FixedTreePlanner(size, corpus=models.corpus)
                found["lookup"] += replay_trees(without_corpus, sample, None)
                found["lookup+corpus"] += replay_trees(with_corpus, sample, None)
                found["draft+lookup"] += replay_trees(without_corpus, sample, lattices)
                found["draft+lookup+corpus"] += replay_trees(with_corpus, sample, lattices)
            show(number / len(samples), f"{number} answers")
    return {
        size: {name: per_pass(counts) for name, counts in found.items()}
        for size, found in produced.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True, help="with a draft and its answers")
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="runs to report on")
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 16], help="sizes of trees")
    options = parser.parse_args()

    run = RunFolder(options.run)
    corpus = read_corpus(str(run.path))
    models = Models.load(str(run.draft), corpus=corpus)
    draft = models.draft
    assert draft is not None
    training = Table()
    for sample in all_samples([Domain.open(place) for place in run.trained_on()]):
        training.count(sample.ids.tolist(), sample.start, len(sample.ids))

    domains: dict[str, Any] = {}
    for data in options.data:
        caches = [RunFolder(data).features]
        features = Features(models.target, draft.config.target_layer_ids, caches, FeatureSettings())
        samples = [sample for sample in all_answers(data) if not loops(sample.answer)]
        domains[str(data)] = {
            "answers": len(samples),
            "draft_chain": round(replayed_length(draft, features, samples), 3),
            "ngram_tables": table_figures(samples, draft.config.guesses, training),
            "trees": tree_figures(models, features, samples, options.nodes),
        }
    settings = {
        "target": models.target.identity.name,
        "guesses": draft.config.guesses,
        "corpus_tokens": corpus.ngrams.answer_tokens,
    }
    print(json.dumps({"settings": settings, "domains": domains}, indent=2))


if __name__ == "__main__":
    main()

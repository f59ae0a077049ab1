"""Whether new weights beat those in service, and what the run folder stores of them if they do."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from blockdraft.config import DEFAULT_NEW_TOKENS, Sampling
from blockdraft.data.features import Features
from blockdraft.data.shards import SERVED, Manifest, Sample
from blockdraft.eval.evaluation import Evaluation
from blockdraft.eval.prompts import HELD_OUT
from blockdraft.eval.results import read_results
from blockdraft.eval.tree_replay import context_of, lattices_along, replay_trees
from blockdraft.eval.verdict import judge
from blockdraft.formats.card import Card, Contexts, Source
from blockdraft.formats.reading import load_draft
from blockdraft.inference.models import Models
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.report.saving import draft_settings
from blockdraft.run.folder import RunFolder
from blockdraft.run.forecast import Data, needed_steps
from blockdraft.run.memory import draft_weights
from blockdraft.run.report import save_report
from blockdraft.train.state import TrainState

MOST_TOKENS = 1024  # of each answer


class Replayed(NamedTuple):
    tokens: int
    passes: list[int]  # of each answer

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / sum(self.passes)

    def beats(self, other: "Replayed") -> bool:
        """On the same answers, by more than the standard error of the passes that it saves."""
        saved = np.subtract(other.passes, self.passes)
        return bool(saved.mean() > saved.std(ddof=1) / len(saved) ** 0.5)


def replayed(models: Models, samples: list[Sample], features: Features, nodes: int) -> Replayed:
    """As the server would guess, with lookup, the corpus and any draft in one tree."""
    planner = FixedTreePlanner(nodes, corpus=models.corpus)
    may_branch = not models.target.shape.is_recurrent
    proposer = None
    if models.draft is not None:
        proposer = DraftProposer(models.draft, models.target, use_shortlist=True)
    produced = []
    for sample in samples:
        start = replace(sample, ids=sample.ids[: sample.start + MOST_TOKENS])
        lattices = None
        if proposer is not None:
            context = context_of(sample, features)[:, : len(start.ids) - 1]
            lattices = lattices_along(proposer, start, context)
        produced.append(replay_trees(planner, start, lattices, may_branch))
    return Replayed(sum(map(sum, produced)), [len(each) for each in produced])


def card_for(past: Card, state: TrainState, manifest: Manifest, samples: list[Sample]) -> Card:
    """Without the prompts that it has seen. `past` is the card of an earlier draft."""
    setup = state.setup
    needed = past.needed_steps
    if setup.init is None:
        tokens = sum(len(sample.ids) - sample.start for sample in samples)
        weights, _ = draft_weights(setup.config)
        needed = ceil(needed_steps(weights, setup.recipe, Data(len(samples), tokens)))
    lengths = np.quantile([len(sample.ids) for sample in samples], [0, 0.5, 1])
    counts = manifest.counts
    identity = manifest.origin.target
    answers = counts["prompts"] - counts["held_out"]
    return Card(
        **Card.target_facts(identity.name),
        digest=identity.digest,
        steps=state.step,
        data=[Source(SERVED, answers, counts["training_tokens"], state.best)],
        lineage=past.lineage,
        contexts=Contexts(*lengths.astype(int).tolist()),
        needed_steps=needed,
    )


def reported_step(run: RunFolder) -> int:
    """Of the draft that the folder's report is about, or 0."""
    if not run.report.exists() or run.report.stat().st_size == 0:
        return 0
    return read_results(run.report)["settings"].get("draft_step", 0)


def write_report(run: RunFolder, models: Models, samples: list[Sample], features: Features) -> None:
    """By replay alone. The models have the folder's draft."""
    place = str(run.draft)
    card = Card.read(place)
    named = draft_settings(place, load_draft(place))
    evaluation = Evaluation(
        models,
        Sampling(),
        DEFAULT_NEW_TOKENS,
        models.target.shape.context_limit,
        seen=card.seen,
        features=features,
    )
    answers = evaluation.replay(HELD_OUT, samples)
    settings = evaluation.decoding_settings() | named | {"replayed": True, "draft_step": card.steps}
    results = evaluation.results({HELD_OUT: answers}, settings)
    results["verdict"] = judge(results, card).to_json()
    save_report(run, results)

"""Fit the first weights of the acceptance models that have a corpus.

Each run's held-out answers are replayed with each run's draft and corpus, so that the weights suit
traffic that is like the corpus and traffic that is not. Give runs of one target, on different data.
The result goes into blockdraft/inference/acceptance_model.py.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from blockdraft.config import FeatureSettings
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.eval.tree_replay import context_of, lattices_along, replay_trees
from blockdraft.inference.acceptance_model import ANY_OTHER, AcceptanceModel, Evidence
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.models import Models
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.tree import Tree
from blockdraft.run.corpus import read_corpus
from blockdraft.run.folder import RunFolder

NODES = 12
WEIGHT_DECAY = 0.1  # against the log-likelihood of all tokens together

Outcome = tuple[Evidence, int]  # what was known at a node, and the token that followed it


class RecordingPlanner(FixedTreePlanner):
    def __init__(self, corpus: Corpus) -> None:
        super().__init__(NODES, corpus=corpus)
        self.with_draft: list[Outcome] = []
        self.without_draft: list[Outcome] = []

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        for estimate, token in tree.along(emitted):
            is_drafted = estimate.model is self.builder.with_draft
            outcomes = self.with_draft if is_drafted else self.without_draft
            outcomes.append((estimate.evidence, token if token in estimate.evidence else ANY_OTHER))


def record(trained: RunFolder, reported: list[RunFolder]) -> RecordingPlanner:
    corpus = read_corpus(str(trained.path))
    models = Models.load(str(trained.draft), corpus=corpus)
    assert models.draft is not None
    proposer = DraftProposer(models.draft, models.target, use_shortlist=True)
    planner = RecordingPlanner(corpus.ngrams)
    for run in reported:
        read_only = FeatureSettings(cache_gb=0)
        features = Features(models.target, proposer.taps, [run.features], read_only)
        for sample in run.held_out_samples():
            if not loops(sample.answer):
                lattices = lattices_along(proposer, sample, context_of(sample, features))
                replay_trees(planner, sample, lattices)
                replay_trees(planner, sample, None)
    return planner


def fit(outcomes: list[Outcome], shape: AcceptanceModel) -> AcceptanceModel:
    """The weights of the highest likelihood."""
    rows = [row for evidence, _ in outcomes for row in evidence.values()]
    one_hot = np.eye(len(shape.offsets))[[kind for kind, _ in rows]]
    padded = [values + (0.0,) * (len(shape.slopes) - len(values)) for _, values in rows]
    inputs = np.hstack([padded, one_hot])  # [rows, weights]
    is_chosen = np.array([token == chosen for evidence, chosen in outcomes for token in evidence])
    nodes = np.repeat(np.arange(len(outcomes)), [len(evidence) for evidence, _ in outcomes])

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(inputs @ weights)
        probabilities = odds / np.bincount(nodes, odds)[nodes]
        loss = WEIGHT_DECAY / 2 * weights @ weights - np.log(probabilities[is_chosen]).sum()
        return loss, WEIGHT_DECAY * weights + (probabilities - is_chosen) @ inputs

    found = minimize(loss_and_gradient, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B")
    weights = found.x.round(2).tolist()
    return AcceptanceModel(weights[: len(shape.slopes)], weights[len(shape.slopes) :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, nargs="+", required=True, help="each with a draft")
    runs = [RunFolder(path) for path in parser.parse_args().runs]

    planners = [record(run, runs) for run in runs]
    with_draft = [outcome for planner in planners for outcome in planner.with_draft]
    without_draft = [outcome for planner in planners for outcome in planner.without_draft]
    fitted = {
        "with_draft_and_corpus": fit(with_draft, AcceptanceModel.with_draft_and_corpus()),
        "with_corpus_alone": fit(without_draft, AcceptanceModel.with_corpus_alone()),
    }
    print(json.dumps({name: asdict(model) for name, model in fitted.items()}))


if __name__ == "__main__":
    main()

"""Acceptance from answers that exist: one pass of the target each, and no decoding."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.console import progress
from blockdraft.data.batches import Anchored, Batch
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.eval.answered import Answered
from blockdraft.eval.lookup import replay_lookup
from blockdraft.eval.replay import replay_answer
from blockdraft.eval.tree_replay import lattices_along, replay_trees
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target
from blockdraft.target.trace import Trace, traces

PROBED = 8  # tokens of each answer that are compared with the target's own choice
MOST_TREE_TOKENS = 40_000  # of one set of answers, as trees are slow to replay


@dataclass(frozen=True)
class Replayer:
    draft: Draft
    target: Target
    corpus: Corpus | None = None  # for the trees
    features: Features | None = None  # a run's cache or a server, in place of the target's pass
    has_trees: bool = True

    def estimate(self, name: str, samples: list[Sample]) -> list[Answered]:
        """All ranks' work, in the order of the samples."""
        return self._each(f"Replaying {name}", samples, [None] * len(samples))

    def with_baselines(self, name: str, decoded: list[Answered]) -> list[Answered]:
        samples = [each.sample for each in decoded]
        return self._each(f"Replaying lookup on {name}", samples, list(decoded))

    def teacher_forced(self, sample: Sample, trace: Trace | None = None) -> Answered:
        """With the passes in which greedy guesses would have produced the answer."""
        ids = sample.ids
        trace = trace or self._trace(sample)
        item = Anchored.everywhere(sample)
        produced = []
        if len(item.anchors):
            positions, _ = item.logit_positions(self.draft.config.guesses)
            logged = ids[positions + 1][..., None]  # in place of the target's likeliest tokens
            row = Batch.of(item, Trace(trace.features, logged, torch.zeros(logged.shape)))
            batch = Batch.stack([row], self.target.device)
            produced = replay_answer(self.draft, self.target, batch)
        request = Request(sample.prompt, len(sample.answer))
        answer = Sequence(request, remaining_tokens=0, tokens=sample.answer, produced=produced)
        agreeing = trace.top_ids[:, 0].cpu() == ids[probes_of(sample) + 1]
        return Answered(answer, agreeing=agreeing.tolist(), is_cut=sample.cut)

    def _each(
        self, label: str, samples: list[Sample], known: list[Answered | None]
    ) -> list[Answered]:
        tokens = torch.tensor([len(each.ids) - each.start for each in samples]).cumsum(0)
        with_trees = max(1, int((tokens <= MOST_TREE_TOKENS).sum())) if self.has_trees else 0
        own = ranks.share(range(len(samples)))
        replayed = {}
        proposer = self._proposer  # under a sharded target, all ranks must build it together
        traced = (samples[index] for index in own if known[index] is None or index < with_trees)
        with self.target.with_dummy_forwards(), self._ahead(traced), progress(label) as show:
            for index in own:
                trees = proposer if index < with_trees else None
                replayed[index] = self._replay(samples[index], known[index], trees)
                show(len(replayed) / len(own), f"{len(replayed)} answers")
        by_index = dict(ranks.concatenate(list(replayed.items())))
        return [by_index[index] for index in range(len(samples))]

    def _replay(
        self, sample: Sample, decoded: Answered | None, trees: DraftProposer | None
    ) -> Answered:
        trace = self._trace(sample) if decoded is None or trees else None
        answered = decoded or self.teacher_forced(sample, trace)
        guesses = self.draft.config.guesses
        answered.baselines["lookup"] = replay_lookup(sample.prompt, sample.answer, guesses)
        if trees and trace:
            # They verify as many tokens in a pass as the chain does.
            planner = FixedTreePlanner(1 + guesses, corpus=self.corpus)
            lattices = lattices_along(trees, sample, trace.features[None].to(self.target.dtype))
            answered.baselines["lookup_tree"] = replay_trees(planner, sample, None)
            answered.baselines["draft_tree"] = replay_trees(planner, sample, lattices)
        return answered

    def _ahead(self, samples: Iterable[Sample]) -> AbstractContextManager[None]:
        if self.features is None:
            return nullcontext()
        return self.features.ahead((sample, probes_of(sample)) for sample in samples)

    def _trace(self, sample: Sample) -> Trace:
        probes = probes_of(sample)
        if self.features is not None:
            return self.features.get([(sample, probes)])[0]
        return traces(self.target, [(sample.ids, probes)], self.draft.config.target_layer_ids)[0]

    @cached_property
    def _proposer(self) -> DraftProposer:
        return DraftProposer(self.draft, self.target, use_shortlist=True)


def probes_of(sample: Sample) -> Tensor:
    last = len(sample.ids) - 2
    probes = torch.linspace(sample.start - 1, last, PROBED).long().unique()
    probes[-1] = last  # so that the features reach the answer's end
    return probes

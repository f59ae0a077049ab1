"""Acceptance from logged answers: one pass of the target each, and no decoding."""

from typing import NamedTuple

import torch

from blockdraft import ranks
from blockdraft.console import progress
from blockdraft.data.batches import Anchored, Batch
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.eval.measure import Measured, domain_results
from blockdraft.eval.replay import replay_answer
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target
from blockdraft.target.trace import Trace, traces

PROBED = 8  # tokens of each answer that are compared with the target's own choice


class Replayed(NamedTuple):
    answer: Sequence  # with the passes in which greedy guesses would have produced it
    agreeing: list[bool]  # whether each probed token is the target's first choice


def teacher_forced(draft: Draft, target: Target, sample: Sample) -> Replayed:
    ids = sample.ids
    probes = torch.linspace(sample.start - 1, len(ids) - 2, PROBED).long().unique()
    probes[-1] = len(ids) - 2  # so that the features reach the answer's end
    (trace,) = traces(target, [(ids, probes)], draft.config.target_layer_ids)

    item = Anchored.everywhere(sample)
    produced = []
    if len(item.anchors):
        positions, _ = item.logit_positions(draft.config.guesses)
        logged = ids[positions + 1][..., None]  # in place of the target's likeliest tokens
        row = Batch.of(item, Trace(trace.features, logged, torch.zeros(logged.shape)))
        produced = replay_answer(draft, target, Batch.stack([row], target.device))
    request = Request(sample.prompt, len(sample.answer))
    answer = Sequence(request, remaining_tokens=0, tokens=sample.answer, produced=produced)
    return Replayed(answer, (trace.top_ids[:, 0].cpu() == ids[probes + 1]).tolist())


def estimate(name: str, draft: Draft, target: Target, samples: list[Sample]) -> Measured:
    own = ranks.share(list(enumerate(samples)))
    numbered = []
    with target.with_dummy_forwards(), progress(f"Estimating {name}") as show:
        for number, sample in own:
            numbered.append((number, teacher_forced(draft, target, sample)))
            show(len(numbered) / len(own), f"{len(numbered)} answers")
    by_number = dict(ranks.concatenate(numbered))
    replayed = [by_number[number] for number in range(len(samples))]

    answers = [each.answer for each in replayed]
    agreeing = [agrees for each in replayed for agrees in each.agreeing]
    results = domain_results(answers, [], draft.config.guesses)
    results["target_agreement"] = sum(agreeing) / len(agreeing)
    results["cut_short"] = sum(sample.cut for sample in samples)
    return Measured(results, answers)

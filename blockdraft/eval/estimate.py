"""Acceptance from answers that are already there: one pass of the target each, and no decoding."""

from collections.abc import Sequence
from typing import Any

import torch

from blockdraft import ranks
from blockdraft.console import progress
from blockdraft.data.batches import Anchored, Batch
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.eval.measure import Measured, joined, with_and_without_loops
from blockdraft.eval.replay import replay_answer
from blockdraft.inference.loop import Answer, Request
from blockdraft.target.adapter import Target
from blockdraft.target.trace import traces

PROBED = 8  # tokens of each answer that are compared with the target's own choice


@torch.no_grad()
def teacher_forced(draft: Draft, target: Target, sample: Sample) -> tuple[Answer, list[bool]]:
    """The passes in which greedy guesses would yield this answer, and the probes' verdicts."""
    ids = sample.ids
    probes = torch.linspace(sample.start - 1, len(ids) - 2, PROBED).long().unique()
    probes[-1] = len(ids) - 2
    (trace,) = traces(target, [(ids, probes)], draft.config.target_layer_ids)
    item = Anchored.everywhere(sample)
    produced = []
    if len(item.anchors):
        rows, _ = item.slots(draft.config.guesses)
        logged = ids[rows + 1][..., None]  # stands in for the target's likeliest tokens
        row = Batch.of(item, trace.features, logged, torch.zeros(logged.shape))
        produced = replay_answer(draft, target, Batch.stack([row], target.device))
    tokens = ids[sample.start :].tolist()
    answer = Answer(0, Request(sample.prompt, len(tokens)), 0, tokens, produced)
    return answer, (trace.top_ids[:, 0].cpu() == ids[probes + 1]).tolist()


def estimate(name: str, draft: Draft, target: Target, samples: Sequence[Sample]) -> Measured:
    answers: list[Answer] = []
    agreeing: list[bool] = []
    own = ranks.share(list(enumerate(samples)))
    with target.in_step(), progress(f"Estimating {name}") as show:
        for index, sample in own:
            answer, verdicts = teacher_forced(draft, target, sample)
            answer.index = index
            answers.append(answer)
            agreeing += verdicts
            show(len(answers) / len(own), f"{len(answers)} answers")
    answers, agreeing = sorted(joined(answers), key=lambda each: each.index), joined(agreeing)
    figures: dict[str, Any] = with_and_without_loops(answers, [], draft.config.block_size)
    figures["target_agreement"] = sum(agreeing) / len(agreeing)
    figures["cut_short"] = sum(sample.cut for sample in samples)
    return Measured(figures, answers)

"""CUDA graphs against eager steps, and sampling against its full formula."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.doctor.checks.measuring import device_of, dtype_of, speed
from blockdraft.doctor.checks.models import random_draft, random_ids, random_model
from blockdraft.doctor.findings import Difference, Finding, Site
from blockdraft.eval.decoding_checks import MOST_LOGIT_GAP, decode_and_compare
from blockdraft.inference import survivors
from blockdraft.inference.engine import Engine
from blockdraft.inference.graphs import Graphs, Step
from blockdraft.inference.models import for_decoding
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sampling import Stream, draw, warp
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import Target

PROMPT_LENGTHS = (5, 90, 33)
NEW_TOKENS = 16
TREE_NODES = 8
QWEN3_VOCABULARY = 151_936
# Between them they take every route of `survivors.sample`. The first is Qwen3's own, and is timed.
DRAFT_WINDOW = 16
SAMPLINGS = Sampling(0.7, top_p=0.8, top_k=20), Sampling(0.7, top_p=0.9, min_p=0.01)


class EagerSteps(Graphs):
    """Pads a step as for a graph, and records nothing. So the same kernels round alike."""

    def record(self, step: Step, buffers: list[Tensor]) -> Callable[[], Any]:
        return partial(step, *buffers)


def graphs(site: Site, width: int, layers: int, temperature: float) -> Finding:
    target = Target(random_model(site, width, layers), "random")
    target.uses_graphs = True
    # Between them, the greedy and the sampled check cover both heads, and a window.
    settings = {"architecture": "dspark", "draft_window": DRAFT_WINDOW} if temperature else {}
    proposer = DraftProposer(for_decoding(random_draft(target, **settings), target), target)
    engine = Engine(target, proposer, FixedTreePlanner(TREE_NODES), len(PROMPT_LENGTHS))
    requests = [
        Request(random_ids(n, seed=n).tolist(), NEW_TOKENS, Sampling(temperature, 0.9, seed=n))
        for n in PROMPT_LENGTHS
    ]

    def tokens_with(steps: Graphs | None) -> Tensor:
        engine.runner.graphs = steps
        answers = engine.generate(requests)
        assert steps is None or engine.runner.graphs is steps, "the cache was made anew"
        return torch.tensor([answer.tokens for answer in answers])

    while_recording = tokens_with(None)
    recorded = engine.runner.graphs
    if recorded is None or not recorded.recorded:
        return Finding("failed", reason="No graph was recorded.")
    eager = EagerSteps(target.device)
    found = torch.stack([while_recording, tokens_with(recorded)])
    differences = [Difference("tokens", share_unlike(found, tokens_with(eager)), 0)]
    if not temperature:  # batches that grow and shrink, in engines that come and go
        gap = decode_and_compare(target.device, target.dtype).logit_gap
        differences.append(Difference("gap to transformers' logits", gap, MOST_LOGIT_GAP))
    ratio = speed(site, partial(tokens_with, recorded), partial(tokens_with, eager))
    return Finding.of(differences, ratio)


@torch.inference_mode()
def sampling(site: Site, rows: int, graphed: bool) -> Finding:
    """If `graphed`, as a GPU samples: in compiled passes, inside a CUDA graph."""
    device = device_of(site)
    torch.manual_seed(0)
    inputs = [
        (4 * torch.randn(rows, QWEN3_VOCABULARY)).to(dtype_of(site)),
        torch.randint(2**62, (rows,)),
    ]
    on_device = [each.to(device) for each in inputs]
    recorded = Graphs(device)

    def ours(settings: Sampling, logits: Tensor, keys: Tensor) -> Tensor:
        step = partial(survivors.sample, sampling=settings, may_sync=not graphed)
        return recorded.run(settings, step, [logits, keys]) if graphed else step(logits, keys)

    def in_full(settings: Sampling, logits: Tensor, keys: Tensor) -> Tensor:
        return draw(warp(logits, settings), keys, Stream.TARGET)

    found = []
    for settings in SAMPLINGS:
        ours(settings, *(each.flip(0) for each in on_device))  # a replay must read its new inputs
        found.append(ours(settings, *on_device).cpu())
    fused = survivors.ties_by_run, survivors.relative_probabilities, survivors.best_by_run
    if any(each.device_type is None for each in fused):
        return Finding("failed", reason="Its passes do not compile. The log in --json says why.")
    expected = torch.stack([in_full(settings, *inputs) for settings in SAMPLINGS])
    path, baseline = (partial(each, SAMPLINGS[0], *on_device) for each in (ours, in_full))
    return Finding.of(
        [Difference("tokens", share_unlike(torch.stack(found), expected), 0)],
        speed(site, path, baseline),
    )


def share_unlike(found: Tensor, expected: Tensor) -> float:
    return float((found != expected).float().mean())

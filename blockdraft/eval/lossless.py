"""Checks that a draft changes nothing of what its target says."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.special import kolmogorov
from torch import Tensor

from blockdraft.config import CHECK_TEMPERATURE, Sampling, Verify
from blockdraft.console import progress
from blockdraft.eval.results import (
    SCHEMA_VERSION,
    CheckResults,
    Difference,
    DistributionCheck,
    EqualityCheck,
    PythonCounts,
    sampling_to_json,
)
from blockdraft.inference.engine import SPECULATIVE_BATCH, Engine
from blockdraft.inference.models import Models
from blockdraft.inference.sampling import Stream, draw, noise_keys, penalized, warp
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target
from blockdraft.target.chat import Chat

NUDGES = 16  # random ones, for a token at the edge of top-p
FALSE_ALARMS = 0.001  # how often a correct loop fails the distribution test
FENCED = re.compile(r"^```(\w*)[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


def run_checks(models: Models, requests: list[Request], nodes: int | None) -> CheckResults:
    """Decode with the draft and without, greedily and sampled, and compare."""
    target = models.target
    asked = requests[0].sampling
    asked = replace(asked, temperature=asked.temperature or CHECK_TEMPERATURE)
    checks: dict[str, EqualityCheck | DistributionCheck] = {}
    python = {}
    for name, temperature in (("greedy", 0.0), ("same_seed", asked.temperature)):
        coupled = sampled_with(requests, temperature, "coupled")
        plain = decode(f"{name}, plain", models.plain_engine(SPECULATIVE_BATCH), coupled)
        chain = decode(f"{name}, chain", models.chain_engine(SPECULATIVE_BATCH), coupled)
        drafted = decode(f"{name}, tree", models.tree_engine(nodes), coupled)
        checks[f"{name}_chain"] = equality(target, chain, plain)
        checks[f"{name}_tree"] = equality(target, drafted, plain)
        if temperature and asked.verify != "coupled":
            engine = models.engine(asked, nodes, batch_size=SPECULATIVE_BATCH)
            drafted = decode(
                asked.verify, engine, sampled_with(requests, temperature, asked.verify)
            )
        python["sampled" if temperature else "greedy"] = {
            "draft": python_share([code_of(each, models.chat) for each in drafted]),
            "plain": python_share([code_of(each, models.chat) for each in plain]),
        }
    checks["distribution"] = distribution(target, asked, drafted)

    setup = {"target": target.identity.name, "dtype": str(target.dtype).removeprefix("torch.")}
    return {
        "schema_version": SCHEMA_VERSION,
        "settings": sampling_to_json(asked) | setup,
        "passed": all(each["passed"] for each in checks.values()),
        "checks": checks,
        "python": python,
    }


def sampled_with(requests: list[Request], temperature: float, verify: Verify) -> list[Request]:
    return [
        replace(each, sampling=replace(each.sampling, temperature=temperature, verify=verify))
        for each in requests
    ]


def decode(label: str, engine: Engine, requests: list[Request]) -> list[Sequence]:
    answers = [engine.submit(request) for request in requests]
    done = 0
    with progress(f"Checking {label}") as show:
        for sequence in engine.run():
            if sequence.finished:
                done += 1
                show(done / len(answers), f"{done} answers")
    return answers


def equality(target: Target, ours: list[Sequence], plain: list[Sequence]) -> EqualityCheck:
    differences = []
    for number, (one, other) in enumerate(zip(ours, plain, strict=True), 1):
        if found := first_difference(target, number, one, other):
            differences.append(found)
    return {
        "passed": all(each["near_tie"] for each in differences),
        "answers": len(ours),
        "equal": len(ours) - len(differences),
        "differences": differences,
    }


def distribution(target: Target, sampling: Sampling, answers: list[Sequence]) -> DistributionCheck:
    """Kolmogorov and Smirnov's test of sampled tokens against the target's exact probabilities.

    Line up the vocabulary by probability along the unit interval, and take a random point of each
    token's stretch. The points are uniform and independent if the target's sampling drew them.
    """
    random = np.random.default_rng(0)
    points = []
    for answer in answers:
        rows = logits_along(target, sampling, answer.request.prompt, answer.tokens)
        for token, logits in zip(answer.tokens, rows, strict=True):
            probabilities = warp(logits, sampling).softmax(dim=-1)
            own = probabilities[token]
            likelier = probabilities[probabilities > own].sum()
            tied_before = own * (probabilities[:token] == own).sum()
            points.append(float(likelier + tied_before + random.random() * own))
    count = len(points)
    gaps = np.sort(points) - (np.arange(count) + 0.5) / count
    distance = float(np.abs(gaps).max() + 0.5 / count)
    p_value = float(kolmogorov(distance * count**0.5))
    passed = p_value >= FALSE_ALARMS
    return {"passed": passed, "tokens": count, "distance": distance, "p_value": p_value}


def rounding(dtype: torch.dtype) -> float:
    """How far a logit may move with the order of sums, as a share of the largest."""
    steps = 1 if dtype.itemsize == 2 else 128  # sums in 16 bits are accumulated in 32
    return torch.finfo(dtype).eps * steps


@torch.no_grad()
def logits_along(
    target: Target, sampling: Sampling, prompt: list[int], tokens: list[int]
) -> Iterator[Tensor]:
    """What each token was chosen from, in one pass with no draft. [vocabulary] each"""
    ids = torch.tensor([prompt + tokens], device=target.device)
    passes = target.prefill(ids[:, :-1], 0, None, ())
    hidden = torch.cat([states[0] for _, states, _ in passes])[len(prompt) - 1 :]
    seen = torch.zeros(target.shape.vocab_size, dtype=torch.bool, device=target.device)
    seen[prompt] = True
    rows = (row for chunk in hidden.split(64) for row in target.logits(chunk))
    for token, logits in zip(tokens, rows, strict=True):
        yield penalized(logits, seen, sampling.repetition_penalty)
        seen[token] = True


def first_difference(
    target: Target, number: int, ours: Sequence, plain: Sequence
) -> Difference | None:
    """For the prompt with this number."""
    if ours.tokens == plain.tokens:
        return None
    shared = min(len(ours.tokens), len(plain.tokens))
    position = next((n for n in range(shared) if ours.tokens[n] != plain.tokens[n]), shared)
    rivals = [each.tokens[position] for each in (ours, plain) if position < len(each.tokens)]
    request = plain.request
    context = request.prompt + plain.tokens[:position]
    (logits,) = logits_along(target, request.sampling, context, rivals[:1])
    best, second = logits.topk(2).values.tolist()

    near_tie = False
    if len(rivals) == 2:  # otherwise one answer stopped early
        winners = possible_winners(logits, rivals, request.sampling, len(context), target.dtype)
        near_tie = set(rivals) <= winners
    return {
        "prompt": number,
        "position": position,
        "logit_gap": best - second,
        "near_tie": near_tie,
    }


def possible_winners(
    logits: Tensor, rivals: list[int], sampling: Sampling, position: int, dtype: torch.dtype
) -> set[int]:
    """The tokens that are chosen when the logits move within their rounding."""
    generator = torch.Generator().manual_seed(0)
    nudges = (2 * torch.rand(NUDGES, len(logits), generator=generator) - 1).to(logits.device)
    # The first two each favour one rival as far as rounding can.
    nudges[:2] = -1
    nudges[[0, 1], rivals] = 1
    moved = logits + nudges * rounding(dtype) * logits.abs().max()
    if sampling.temperature == 0:
        return set(moved.argmax(dim=-1).tolist())
    seeds = torch.tensor([sampling.seed or 0], device=logits.device)
    (keys,) = noise_keys(seeds, torch.tensor([[position]], device=logits.device))
    return set(draw(warp(moved, sampling), keys.expand(NUDGES), Stream.TARGET).tolist())


def code_of(answer: Sequence, chat: Chat) -> str:
    """A target with no chat template continues the prompt's own code."""
    return chat.text(answer.request.prompt + answer.tokens if chat.is_raw else answer.tokens)


def parses(code: str) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse(textwrap.dedent(code))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    return True


def python_share(texts: list[str]) -> PythonCounts:
    """How many answers hold Python, and in how many all of it parses. Nothing is run."""
    verdicts = []
    for text in texts:
        fenced = FENCED.findall(text)
        blocks = [code for tag, code in fenced if tag.lower() in ("python", "python3", "py", "")]
        if not fenced and re.search(r"^\s*(def|class|import) \w", text, re.MULTILINE):
            blocks = [text]
        if blocks:
            verdicts.append(all(map(parses, blocks)))
    return {"with_code": len(verdicts), "parse": sum(verdicts)}

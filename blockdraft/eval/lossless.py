"""Checks that a draft changes nothing of what its target says."""

import ast
import re
import textwrap
import warnings
from dataclasses import replace

import numpy as np
from scipy.special import kolmogorov

from blockdraft.config import CHECK_TEMPERATURE, Sampling, Verify
from blockdraft.console import progress
from blockdraft.eval.results import (
    SCHEMA_VERSION,
    CheckResults,
    DistributionCheck,
    EqualityCheck,
    PythonCounts,
    sampling_to_json,
)
from blockdraft.eval.ties import first_difference, logits_along
from blockdraft.inference.engine import SPECULATIVE_BATCH, Engine
from blockdraft.inference.models import Models
from blockdraft.inference.sampling import warp
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target
from blockdraft.target.chat import Chat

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

"""Checks that a draft changes nothing of what its target says."""

import ast
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import kolmogorov

from blockdraft.config import Sampling
from blockdraft.eval.ties import first_difference, logits_along
from blockdraft.inference.loop import Answer
from blockdraft.inference.sampling import warp
from blockdraft.target.adapter import Target

FALSE_ALARMS = 0.001  # how often a correct loop fails the distribution test
FENCED = re.compile(r"^```(\w*)[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


def equality(
    target: Target, sampling: Sampling, ours: Sequence[Answer], plain: Sequence[Answer]
) -> dict[str, Any]:
    differences = [
        {"prompt": number, **found}
        for number, pair in enumerate(zip(ours, plain, strict=True), 1)
        if (found := first_difference(target, sampling, *pair))
    ]
    return {
        "passed": all(each["near_tie"] for each in differences),
        "answers": len(ours),
        "equal": len(ours) - len(differences),
        "differences": differences,
    }


def distribution(target: Target, sampling: Sampling, answers: Sequence[Answer]) -> dict[str, Any]:
    """Kolmogorov and Smirnov's test of sampled tokens against the target's exact chances.

    Line up the vocabulary by chance along the unit interval, and take a random point of each
    token's stretch. The points are uniform and independent if the target's sampling drew them.
    """
    random, points = np.random.default_rng(0), []
    for answer in answers:
        rows = logits_along(target, sampling, answer.request.prompt, answer.tokens)
        for token, logits in zip(answer.tokens, rows, strict=True):
            chances = warp(logits, sampling).softmax(dim=-1)
            own = chances[token]
            ahead = chances[chances > own].sum() + own * (chances[:token] == own).sum()
            points.append(float(ahead + random.random() * own))
    count = len(points)
    gaps = np.sort(points) - (np.arange(count) + 0.5) / count
    distance = float(np.abs(gaps).max() + 0.5 / count)
    p_value = float(kolmogorov(distance * count**0.5))
    passed = p_value >= FALSE_ALARMS
    return {"passed": passed, "tokens": count, "distance": distance, "p_value": p_value}


def parses(code: str) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse(textwrap.dedent(code))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    return True


def python_share(texts: Sequence[str]) -> dict[str, int]:
    """How many answers hold Python, and in how many all of it parses. Nothing is run."""
    verdicts = []
    for text in texts:
        fenced = FENCED.findall(text)
        blocks = [code for tag, code in fenced if tag.lower() in ("python", "python3", "py", "")]
        if not fenced and re.search(r"^\s*(def|class|import) \w", text, re.MULTILINE):
            blocks = [text]
        verdicts += [all(map(parses, blocks))] if blocks else []
    return {"with_code": len(verdicts), "parse": sum(verdicts)}

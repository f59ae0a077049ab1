"""Decode one domain's prompts with the draft, and time it beside plain decoding."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.console import progress
from blockdraft.eval.acceptance import acceptance, loops, ratio
from blockdraft.inference.loop import SPECULATIVE_BATCH, Answer, Decoder, Request
from blockdraft.inference.rules import Coupled
from blockdraft.model.target import Target
from blockdraft.model.trace import traces

TIMED_SHARE = 0.5  # of a budget


@dataclass(frozen=True)
class Timing:
    answer: Answer
    seconds: float


def timed(decoder: Decoder, request: Request) -> Timing:
    """One request alone, its prefill included."""
    begun = time.perf_counter()
    (answer,) = decoder.decode([request])
    return Timing(answer, time.perf_counter() - begun)


def speed(timings: Sequence[Timing]) -> float | None:
    return ratio(sum(len(t.answer.tokens) for t in timings), sum(t.seconds for t in timings))


def first_difference(target: Target, ours: Answer, plain: Answer) -> dict[str, Any] | None:
    """Where two answers part, with the gap between the top two logits: near 0 in a near tie."""
    pairs = enumerate(zip(ours.tokens, plain.tokens, strict=False))
    position = next((index for index, (one, other) in pairs if one != other), None)
    if position is None:
        return None
    ids = torch.tensor(plain.request.prompt + plain.tokens[:position])
    (trace,) = traces(target, [(ids, torch.tensor([len(ids) - 1]))], ())
    best, second = trace.top_logits[0, :2].tolist()
    return {"position": position, "logit_gap": best - second}


def figures(
    answers: Sequence[Answer], pairs: Sequence[tuple[Timing, Timing]], block_size: int
) -> dict[str, Any]:
    ours, plain = speed([pair[0] for pair in pairs]), speed([pair[1] for pair in pairs])
    return {
        **acceptance(answers, block_size),
        "timed_prompts": len(pairs),
        "tokens_per_second": ours,
        "plain_tokens_per_second": plain,
        "speedup": ours and plain and ours / plain,
    }


def joined(own: Any) -> list[Any]:
    return [item for items in ranks.gather(own) for item in items]


def decode_share(
    name: str, decoder: Decoder, requests: Sequence[Request], most_timed: int | None, budget: Budget
) -> tuple[list[Answer], list[tuple[Timing, Timing]]]:
    """Time this rank's first prompts one by one, then batch its others while time is left."""
    to_time, requests = ranks.share(requests[:most_timed]), ranks.share(requests)
    if not requests:
        return [], []
    plain = replace(decoder, draft=None)
    for each in (decoder, plain):  # a kernel's first call is slow
        timed(each, replace(requests[0], max_new_tokens=min(3, requests[0].max_new_tokens)))
    pairs: list[tuple[Timing, Timing]] = []
    answers: list[Answer] = []
    begun, allowed = time.monotonic(), budget.left()
    work = len(requests) + 3 * len(to_time)  # a timed prompt costs about four batched ones

    with progress(f"Evaluating {name}") as show:

        def report() -> None:
            share = (len(answers) + 3 * len(pairs)) / work
            show(
                max(share, (time.monotonic() - begun) / max(allowed, 1)), f"{len(answers)} prompts"
            )

        for request in to_time:
            spent = time.monotonic() - begun
            if pairs and spent * (1 + 1 / len(pairs)) > TIMED_SHARE * allowed:
                break
            pairs.append((timed(decoder, request), timed(plain, request)))
            answers.append(pairs[-1][0].answer)
            report()
        rest = requests[len(answers) :]
        if pairs and budget.minutes is not None:
            # In a batch, a prompt takes at most about half of its time alone.
            each_seconds = sum(pair[0].seconds for pair in pairs) / len(pairs) / 2
            rest = rest[: max(0, int(budget.left() / each_seconds))]
        for answer in decoder.decode(rest, SPECULATIVE_BATCH):
            answers.append(answer)
            report()
    return answers, pairs


def measure(
    name: str, decoder: Decoder, requests: Sequence[Request], most_timed: int | None, budget: Budget
) -> dict[str, Any]:
    """The figures of all ranks together. Speeds are those of one device."""
    with decoder.target.in_step():
        answers, pairs = decode_share(name, decoder, requests, most_timed, budget)
        numbers = ranks.share(range(1, len(requests) + 1))
        differences = [
            {"prompt": number, **found}
            for number, (ours, plain) in zip(numbers, pairs, strict=False)
            if isinstance(decoder.rule, Coupled)
            and (found := first_difference(decoder.target, ours.answer, plain.answer))
        ]
    answers, pairs, differences = map(joined, (answers, pairs, differences))
    clean = [answer for answer in answers if not loops(answer.tokens)]
    clean_pairs = [pair for pair in pairs if not loops(pair[0].answer.tokens)]
    result = figures(answers, pairs, decoder.block_size)
    result["looping_answers"] = len(answers) - len(clean)
    result["without_loops"] = figures(clean, clean_pairs, decoder.block_size)
    if isinstance(decoder.rule, Coupled):
        result["differences"] = sorted(differences, key=lambda found: found["prompt"])
    return result

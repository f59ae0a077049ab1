"""Decode a domain's prompts, and time the chain and the tuned loop beside plain decoding."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.console import progress
from blockdraft.eval.acceptance import acceptance, loops, ratio
from blockdraft.eval.intervals import interval
from blockdraft.eval.ties import first_difference
from blockdraft.inference.loop import SPECULATIVE_BATCH, Answer, Decoder, Request

TIMED_SHARE = 0.5  # of a budget


@dataclass(frozen=True)
class Timing:
    answer: Answer
    seconds: float


class Measured(NamedTuple):
    figures: dict[str, Any]
    answers: list[Answer]  # of the chain; those of this rank at least


class Round(NamedTuple):
    chain: Timing
    tuned: Timing
    plain: Timing


def timed(decoder: Decoder, request: Request) -> Timing:
    """One request alone, its prefill included."""
    begun = time.perf_counter()
    (answer,) = decoder.decode([request])
    return Timing(answer, time.perf_counter() - begun)


def speed(timings: Sequence[Timing]) -> float | None:
    return ratio(sum(len(t.answer.tokens) for t in timings), sum(t.seconds for t in timings))


def speedup_interval(pairs: Sequence[tuple[Timing, Timing]]) -> list[float] | None:
    tokens = [[len(pair[side].answer.tokens) for pair in pairs] for side in (0, 1)]
    seconds = [[pair[side].seconds for pair in pairs] for side in (0, 1)]
    return interval([tokens[0], seconds[1]], [seconds[0], tokens[1]])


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
        "speedup_interval": speedup_interval(pairs),
    }


def with_and_without_loops(
    answers: Sequence[Answer], pairs: Sequence[tuple[Timing, Timing]], block_size: int
) -> dict[str, Any]:
    clean = [answer for answer in answers if not loops(answer.tokens)]
    clean_pairs = [pair for pair in pairs if not loops(pair[0].answer.tokens)]
    return figures(answers, pairs, block_size) | {
        "looping_answers": len(answers) - len(clean),
        "without_loops": figures(clean, clean_pairs, block_size),
    }


def joined(own: Any) -> list[Any]:
    return [item for items in ranks.gather(own) for item in items]


def decode_share(
    name: str,
    decoder: Decoder,
    tuned: Decoder,
    requests: Sequence[Request],
    most_timed: int | None,
    budget: Budget,
) -> tuple[list[Answer], list[Round]]:
    """Time this rank's first prompts one by one, then batch its others while time is left."""
    to_time, requests = ranks.share(requests[:most_timed]), ranks.share(requests)
    if not requests:
        return [], []
    plain = replace(decoder, draft=None)
    # A kernel's first call is slow, and on a GPU each new shape is recorded.
    warm = requests[0].max_new_tokens if decoder.target.device.type == "cuda" else 3
    for each in (decoder, tuned, plain) if to_time else ():
        timed(each, replace(requests[0], max_new_tokens=min(warm, requests[0].max_new_tokens)))
    rounds: list[Round] = []
    answers: list[Answer] = []
    begun, allowed = time.monotonic(), budget.left()
    work = len(requests) + 4 * len(to_time)  # a timed prompt costs about five batched ones

    with progress(f"Evaluating {name}") as show:

        def report() -> None:
            share = (len(answers) + 4 * len(rounds)) / work
            show(
                max(share, (time.monotonic() - begun) / max(allowed, 1)), f"{len(answers)} prompts"
            )

        for request in to_time:
            spent = time.monotonic() - begun
            if rounds and spent * (1 + 1 / len(rounds)) > TIMED_SHARE * allowed:
                break
            chain = timed(decoder, request)
            fast = chain if tuned is decoder else timed(tuned, request)
            rounds.append(Round(chain, fast, timed(plain, request)))
            answers.append(rounds[-1].chain.answer)
            report()
        rest = requests[len(answers) :]
        if rounds and budget.minutes is not None:
            # In a batch, a prompt takes at most about half of its time alone.
            each_seconds = sum(each.chain.seconds for each in rounds) / len(rounds) / 2
            rest = rest[: max(0, int(budget.left() / each_seconds))]
        for answer in decoder.decode(rest, SPECULATIVE_BATCH):
            answers.append(answer)
            report()
    answers[len(rounds) :] = sorted(answers[len(rounds) :], key=lambda answer: answer.index)
    return answers, rounds


def summary(
    decoder: Decoder, answers: list[Answer], pairs: list[tuple[Timing, Timing]], slots: int
) -> dict[str, Any]:
    """The figures of all ranks together, from each one's answers and timings beside plain ones."""
    differences, sampling = [], decoder.rule.sampling
    with decoder.target.in_step():
        for index, (ours, plain) in enumerate(() if decoder.rule.draws_chain else pairs):
            if found := first_difference(decoder.target, sampling, ours.answer, plain.answer):
                differences.append({"prompt": 1 + ranks.rank() + index * ranks.count(), **found})
    answers, pairs, differences = map(joined, (answers, pairs, differences))
    result = with_and_without_loops(answers, pairs, slots)
    if not decoder.rule.draws_chain:
        result["differences"] = sorted(differences, key=lambda found: found["prompt"])
    return result


def measure(
    name: str,
    decoder: Decoder,
    tuned: Decoder,
    requests: Sequence[Request],
    most_timed: int | None,
    budget: Budget,
) -> Measured:
    """Speeds are those of one device. The tuned loop answers only the timed prompts."""
    with decoder.target.in_step():
        answers, rounds = decode_share(name, decoder, tuned, requests, most_timed, budget)
    result = summary(decoder, answers, [(r.chain, r.plain) for r in rounds], decoder.block_size)
    if tuned is not decoder:
        fast, pairs = [r.tuned.answer for r in rounds], [(r.tuned, r.plain) for r in rounds]
        result["tuned"] = summary(tuned, fast, pairs, decoder.block_size)
    return Measured(result, answers)


def batched_speed(decoder: Decoder, requests: Sequence[Request], rows: int) -> dict[str, Any]:
    """The chain beside plain decoding, with this many requests at once on each device."""
    share, speeds = ranks.share(requests), []
    for each in (decoder, replace(decoder, draft=None)):
        with decoder.target.in_step():
            each.answers([replace(request, max_new_tokens=2) for request in share[:rows]], rows)
            begun = time.perf_counter()
            tokens = sum(len(answer.tokens) for answer in each.decode(share, rows))
            spent = time.perf_counter() - begun
        counts, seconds = zip(*ranks.gather((tokens, spent)), strict=True)
        speeds.append(sum(counts) / sum(seconds))
    return {
        "batch_size": rows,
        "prompts": len(requests),
        "tokens_per_second": speeds[0],
        "plain_tokens_per_second": speeds[1],
        "speedup": speeds[0] / speeds[1],
    }

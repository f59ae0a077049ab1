"""Answered prompts to the figures of a domain, and to those of all traffic together."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from blockdraft.eval.acceptance import acceptance, interval, ratio
from blockdraft.eval.answered import Answered
from blockdraft.eval.results import (
    Baseline,
    Baselines,
    DomainResults,
    Figures,
    Interval,
    Overall,
    Timed,
)
from blockdraft.files import digest

Passes = Sequence[list[int]]  # for each answer, the tokens that each of its passes produced


def domain_results(answers: list[Answered], guesses: int) -> DomainResults:
    results = with_and_without_loops(answers, "chain", guesses)
    timed = [each for each in answers if each.timings]
    if timed and "tree" in timed[0].timings:
        results["tuned"] = with_and_without_loops(decoded_by("tree", timed), "tree", guesses)
    if timed and (way := "tree_without_draft") in timed[0].timings:
        results["tuned_without_draft"] = with_and_without_loops(decoded_by(way, timed), way, 0)
    if agreeing := [agrees for each in answers for agrees in each.agreeing]:
        results["target_agreement"] = fmean(agreeing)
        results["cut_short"] = sum(each.is_cut for each in answers)

    unseen = [each for each in answers if not each.is_seen]
    is_known = all(each.is_seen is not None for each in answers)
    results["seen_prompts"] = len(answers) - len(unseen) if is_known else None
    results["unseen"] = with_and_without_loops(unseen, "chain", guesses)
    results["prompts_digest"] = digest(sorted(each.sample.fingerprint for each in answers))
    return results


def decoded_by(way: str, timed: list[Answered]) -> list[Answered]:
    return [replace(each, answer=each.timings[way].answer, baselines={}) for each in timed]


def with_and_without_loops(answers: list[Answered], way: str, guesses: int) -> DomainResults:
    clean = [each for each in answers if not each.loops]
    results: DomainResults = {
        **figures(answers, way, guesses),
        "looping_answers": len(answers) - len(clean),
        "without_loops": figures(clean, way, guesses),
    }
    # A rejection rule may give other tokens, and a replayed answer has nothing to differ from.
    is_compared = any(each.differences for each in answers) or not any(
        each.agreeing or each.answer.rule.draws_chain for each in answers
    )
    if is_compared:
        results["differences"] = [found for each in answers if (found := each.differences.get(way))]
    return results


def figures(answers: list[Answered], way: str, guesses: int) -> Figures:
    timed = [each for each in answers if each.timings]
    speed = tokens_per_second(timed, way)
    plain_speed = tokens_per_second(timed, "plain")
    return {
        **acceptance([each.answer for each in answers], guesses),
        **baselines(answers, [1.0] * len(answers)),
        "timed_prompts": len(timed),
        "tokens_per_second": speed,
        "plain_tokens_per_second": plain_speed,
        "speedup": speed / plain_speed if speed and plain_speed else None,
        "speedup_interval": speed_interval(timed, way, "plain"),
    }


def tokens_per_second(timed: list[Answered], way: str) -> float | None:
    timings = [each.timings[way] for each in timed]
    tokens = sum(len(each.answer.tokens) for each in timings)
    return ratio(tokens, sum(each.seconds for each in timings))


def speed_interval(timed: list[Answered], way: str, other: str) -> Interval:
    """Of one way's speed over the other's."""

    def tokens(name: str) -> list[float]:
        return [len(each.timings[name].answer.tokens) for each in timed]

    def seconds(name: str) -> list[float]:
        return [each.timings[name].seconds for each in timed]

    return interval([tokens(way), seconds(other)], [seconds(way), tokens(other)])


def weighted_counts(passes: Passes, weights: Sequence[float]) -> list[float]:
    return [weight * len(each) for each, weight in zip(passes, weights, strict=True)]


def mean_length(passes: Passes, weights: Sequence[float]) -> tuple[float | None, Interval]:
    """The acceptance length, and its interval."""
    tokens = [weight * sum(each) for each, weight in zip(passes, weights, strict=True)]
    counts = weighted_counts(passes, weights)
    bounds = interval([tokens], [counts])
    return ratio(sum(tokens), sum(counts)), bounds and [max(1.0, bounds[0]), bounds[1]]


def paired_ratio(
    passes: Passes, others: Passes, weights: Sequence[float]
) -> tuple[float | None, Interval]:
    """Of two acceptance lengths on the same answers, where fewer passes make the longer one."""
    counts = weighted_counts(passes, weights)
    other_counts = weighted_counts(others, weights)
    return ratio(sum(other_counts), sum(counts)), interval([other_counts], [counts])


def baseline(
    own: Passes, with_draft: Passes, without: Passes, weights: Sequence[float]
) -> Baseline:
    length, bounds = mean_length(own, weights)
    gain, gain_bounds = paired_ratio(with_draft, without, weights)
    return {
        "prompts": len(own),
        "acceptance_length": length,
        "acceptance_length_interval": bounds,
        "ratio": gain,
        "ratio_interval": gain_bounds,
    }


def baselines(answers: list[Answered], weights: list[float]) -> Baselines:
    """Each over the answers on which it was replayed."""
    found: Baselines = {}
    if answers and "lookup" in answers[0].baselines:
        lookups = [each.baselines["lookup"] for each in answers]
        chains = [each.answer.produced for each in answers]
        found["lookup"] = baseline(lookups, chains, lookups, weights)
    if indices := [n for n, each in enumerate(answers) if "draft_tree" in each.baselines]:
        with_draft = [answers[n].baselines["draft_tree"] for n in indices]
        without = [answers[n].baselines["lookup_tree"] for n in indices]
        own_weights = [weights[n] for n in indices]
        found["lookup_tree"] = baseline(without, with_draft, without, own_weights)
        found["draft_tree"] = baseline(with_draft, with_draft, without, own_weights)
    return found


def overall_results(
    domains: dict[str, list[Answered]], traffic: dict[str, int], guesses: int
) -> Overall:
    """An answer stands for as many of its domain's records as there are for each one measured."""
    answers = []
    weights = []
    for name, own in domains.items():
        fair = [each for each in own if not (each.is_seen or each.loops)]
        answers += fair
        weights += [traffic.get(name, len(own)) / max(1, len(fair))] * len(fair)

    passes = [each.answer.produced for each in answers]
    total = sum(weighted_counts(passes, weights))
    shares = []
    for guess in range(1, guesses + 1):
        keeping = [[count for count in each if count > guess] for each in passes]
        shares.append(ratio(sum(weighted_counts(keeping, weights)), total) or 0.0)
    overall: Overall = {
        "prompts": len(answers),
        "acceptance_length": mean_length(passes, weights)[0],
        "acceptance_by_position": shares,
        **baselines(answers, weights),
    }
    if timed := [each for each in answers if "tree_without_draft" in each.timings]:
        overall["timed"] = timed_gain(timed)
    if agreeing := [agrees for each in answers for agrees in each.agreeing]:
        overall["target_agreement"] = fmean(agreeing)
    return overall


def timed_gain(timed: list[Answered]) -> Timed:
    speed = tokens_per_second(timed, "tree") or 0
    return {
        "prompts": len(timed),
        "ratio": ratio(speed, tokens_per_second(timed, "tree_without_draft") or 0),
        "ratio_interval": speed_interval(timed, "tree", "tree_without_draft"),
    }

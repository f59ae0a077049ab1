"""From eval results to a verdict. Each choice needs an interval that lies wholly on its side."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from blockdraft.draft.config import DraftConfig
from blockdraft.eval.results import EvalResults, Interval, Overall
from blockdraft.eval.weak import TOO_LOW
from blockdraft.formats.card import Card
from blockdraft.formats.verdict import PROMPTS_FOR_VERDICT, Verdict
from blockdraft.target.shape import TargetShape

LEAST_DRAFT_COST = 0.1  # of a target pass; however small the draft, its pass must be launched
USEFUL_LOOKUP = 1.1  # tokens a pass
PAYING_SHARE = 0.05  # of the passes must keep a guess, for it to be worth verifying
FEWEST_TIMED = 5
OVERFIT = 2.0  # accepted guesses in training, over those in validation
LEAST_OVERFIT = 0.5  # and their difference
LEAST_AGREEMENT = 0.5


def break_even(config: DraftConfig, target: TargetShape) -> float:
    """The time of a step with the draft over one without, if time goes by the weights read."""

    def layer(heads: int, kv_heads: int, head_dim: int, mlp_size: int) -> int:
        return target.hidden_size * (2 * (heads + kv_heads) * head_dim + 3 * mlp_size)

    head = target.vocab_size * target.hidden_size  # both passes end with it
    drafts = len(config.windows) * layer(
        config.heads, config.kv_heads, config.head_dim, config.mlp_size
    )
    drafts += len(config.target_layer_ids) * target.hidden_size**2
    targets = target.layers * layer(target.heads, target.kv_heads, target.head_dim, target.mlp_size)
    return 1 + max(LEAST_DRAFT_COST, (drafts + head) / (targets + head))


def judge(results: EvalResults, card: Card) -> Verdict:
    overall = results["overall"]
    threshold = results["settings"]["break_even"]
    warnings = warnings_on(results, card)
    lookup = overall.get("lookup")
    if lookup is None:
        return Verdict(None, None, overall["prompts"], warnings=warnings)

    has_evidence = "few_prompts" not in warnings
    timed = overall.get("timed")
    by_timing = None
    if timed and timed["prompts"] >= FEWEST_TIMED:
        by_timing = side(timed["ratio_interval"], 1)
    with_draft = overall.get("draft_tree")
    without = overall.get("lookup_tree")
    by_replay = side(with_draft["ratio_interval"], threshold) if with_draft else None
    shares = overall["acceptance_by_position"]
    return Verdict(
        engine=engine_choice(overall, threshold) if has_evidence else None,
        loop=(by_timing or by_replay) if has_evidence else None,
        prompts=overall["prompts"],
        guesses=max(1, sum(share >= PAYING_SHARE for share in shares)) if has_evidence else None,
        draft=overall["acceptance_length"],
        lookup=lookup["acceptance_length"],
        draft_tree=with_draft["acceptance_length"] if with_draft else None,
        lookup_tree=without["acceptance_length"] if without else None,
        has_corpus=bool(results["settings"]["baseline_corpus_tokens"]),
        break_even=threshold,
        timed_ratio=timed["ratio"] if timed and by_timing and has_evidence else None,
        warnings=warnings,
    )


def side(bounds: Interval, threshold: float) -> str | None:
    """Of a ratio of the draft to lookup."""
    if bounds is None or bounds[0] <= threshold <= bounds[1]:
        return None
    return "draft" if bounds[0] > threshold else "lookup"


def engine_choice(overall: Overall, threshold: float) -> str | None:
    lookup = overall["lookup"]
    choice = side(lookup["ratio_interval"], threshold)
    if (overall["acceptance_length"] or 1) < TOO_LOW:
        choice = "lookup"
    if choice == "lookup" and (lookup["acceptance_length"] or 1) < USEFUL_LOOKUP:
        return "plain"
    return choice


def warnings_on(results: EvalResults, card: Card) -> list[str]:
    overall = results["overall"]
    warnings = []
    if card.is_untrained:
        warnings.append("untrained")
    elif card.has_few_steps:
        warnings.append("few_steps")
    if overfits(results.get("training", {}), card):
        warnings.append("overfit")
    if overall["prompts"] < PROMPTS_FOR_VERDICT:
        warnings.append("few_prompts")
    if overall.get("target_agreement", 1) < LEAST_AGREEMENT:
        warnings.append("foreign_answers")
    return warnings


def overfits(curves: Mapping[str, Any], card: Card) -> bool:
    """By its run's curves at the draft's step. Away from its run, as the card says."""
    step = math.inf if card.steps is None else card.steps
    training, validation = (
        [length for at, length in curves.get(name, []) if at <= step]
        for name in ("training", "validation")
    )
    if not (training and validation):
        return card.verdict is not None and "overfit" in card.verdict.warnings
    trained = fmean(training[-5:]) - 1
    validated = validation[-1] - 1
    return trained > max(OVERFIT * validated, validated + LEAST_OVERFIT)

"""Verdicts on made-up passes, whose truth is known."""

import pytest

from blockdraft.eval.answered import Answered, Timing
from blockdraft.eval.figures import overall_results
from blockdraft.eval.verdict import judge
from blockdraft.formats.card import Ancestor, Card
from blockdraft.formats.verdict import Verdict
from blockdraft.inference.sequence import Request, Sequence

TOKENS = 120
TRAINED = Card(steps=1000, needed_steps=500)


def passes(length):
    count = round(TOKENS / length)
    return [TOKENS // count + (n < TOKENS % count) for n in range(count)]


def answers(count, draft, lookup, both=None, spread=0.02, is_seen=False, seconds=None):
    made = []
    for n in range(count):
        noise = 1 + spread * (n % 3 - 1)
        answer = Sequence(Request([n], 1), 0, list(range(1 + TOKENS)), passes(draft * noise))
        lengths = {"lookup": lookup, "lookup_tree": lookup, "draft_tree": (both or draft) * noise}
        made.append(Answered(answer, {way: passes(each) for way, each in lengths.items()}, is_seen))
        if seconds:
            with_draft = Timing(answer, seconds * noise)
            made[-1].timings = {"tree": with_draft, "tree_without_draft": Timing(answer, 1)}
    return made


def verdict(domains, traffic=None, card=TRAINED, **results):
    settings = {"break_even": 1.2, "baseline_corpus_tokens": None}
    overall = overall_results(domains, traffic or {}, guesses=7)
    return judge({"settings": settings, "overall": overall, **results}, card)


@pytest.mark.parametrize(
    ("made", "engine", "loop"),
    [
        (answers(30, 2.5, 1.3), "draft", "draft"),
        (answers(30, 1.6, 2.7, both=4), "lookup", "draft"),
        (answers(30, 2.2, 2.0), "lookup", "lookup"),  # ahead, but not by its own cost
        (answers(30, 1.3, 1.02), "plain", "draft"),
        (answers(30, 2.6, 2.0, spread=0.5), None, None),
        (answers(19, 2.5, 1.3), None, None),
        (answers(30, 2.5, 1.3, is_seen=True), None, None),
        (answers(30, 2.5, 1.3, seconds=1.1), "draft", "lookup"),  # a timing outranks the replay
        ([], None, None),
    ],
)
def test_a_choice_needs_evidence(made, engine, loop):
    found = verdict({"a": made})
    assert (found.engine, found.loop, found.is_green) == (engine, loop, engine == "draft")
    assert Verdict.from_json(found.to_json()) == found


def test_domains_count_by_their_traffic_and_not_by_the_prompts_measured():
    domains = {"chat": answers(40, 3, 1.2), "edits": answers(20, 1.5, 4)}
    assert verdict(domains, {"chat": 950, "edits": 50}).engine == "draft"
    assert verdict(domains, {"chat": 50, "edits": 950}).engine == "lookup"


def test_guesses_that_no_pass_keeps_do_not_pay():
    assert verdict({"a": answers(30, 2.5, 1.3)}).guesses == 2


@pytest.mark.parametrize(
    ("card", "training", "warnings"),
    [
        (TRAINED, 2.9, []),
        (TRAINED, 5.0, ["overfit"]),
        (Card(steps=200, needed_steps=500), 2.9, ["few_steps"]),
        (Card(steps=20, needed_steps=500), 2.9, ["untrained"]),
        (Card(steps=20, needed_steps=500, lineage=[Ancestor("a", 600)]), 2.9, []),
        (Card(steps=20, lineage=[Ancestor("published", None)]), 2.9, []),
    ],
)
def test_a_fault_of_training_is_named_and_keeps_the_verdict_from_being_green(
    card, training, warnings
):
    curves = {"training": [[20, training], [2000, 7]], "validation": [[20, 2.5], [2000, 1]]}
    found = verdict({"a": answers(30, 2.5, 1.3)}, card=card, training=curves)
    assert (found.warnings, found.is_green) == (warnings, not warnings)
    assert len(found.sentences()) == 2 + len(warnings)

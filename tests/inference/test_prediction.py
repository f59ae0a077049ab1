"""A prediction as a source of the tree. The answers are random, so lookup finds little."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import InputError
from blockdraft.eval.tree_replay import verified
from blockdraft.inference.costs import CostTable
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import AdaptivePlanner, FixedTreePlanner
from blockdraft.inference.prediction import Prediction
from blockdraft.inference.sequence import Request, Sequence
from tests import tiny

COSTS = CostTable((1, 4, 8, 16, 32), (1.0, 1.15, 1.3, 2.0, 4.0), 0.0, 1)
ANSWER = tiny.ids(200, 0, 100).tolist()
OTHER = tiny.ids(200, 1, 100).tolist()


def replayed(prediction, answer=ANSWER):
    """The sequence, and what its steps cost, in plain ones."""
    planner = AdaptivePlanner(lambda _: COSTS, uses_lookup=False)
    sequence = Sequence(Request([0], len(answer)), len(answer), prediction=Prediction(prediction))
    sequence.extend(answer[:1], frozenset())
    cost = 0
    while not sequence.finished:
        (tree,), width = planner.plan([sequence], may_branch=True)
        emitted = verified(tree, answer[len(sequence.tokens) :])
        sequence.produced.append(sequence.extend(emitted, frozenset()))
        cost += COSTS.by_width(1, False)[width]
    return sequence, cost


@cache
def cost_when_right():
    return replayed(ANSWER)[1]


def test_a_right_prediction_is_trusted_from_the_first_pass():
    sequence, cost = replayed(ANSWER)
    assert sequence.produced[0] >= 8
    assert sequence.predicted_tokens == len(ANSWER) - 1 - len(sequence.produced)
    assert cost < len(ANSWER) / 6


@given(start=st.integers(0, 150), inserted=st.integers(0, 12), deleted=st.integers(0, 60))
def test_it_realigns_within_a_few_passes_of_an_edit(start, inserted, deleted):
    _, cost = replayed(ANSWER[:start] + OTHER[:deleted] + ANSWER[start + inserted :])
    assert cost < cost_when_right() + 1.15 * inserted + 10


def test_among_like_lines_it_goes_on_with_the_one_after_the_edit():
    lines = [[1, 2, 3, 4, 5, 10 + n, 6, 7, 50 + n] for n in range(20)]
    old = [token for line in lines for token in line]
    new = [99 if token == 20 else token for token in old]
    sequence, _ = replayed(old, new)
    assert sequence.predicted_tokens == len(new) - 1 - len(sequence.produced)
    assert len(sequence.produced) <= len(replayed(old, old)[0].produced) + 4


def test_a_wrong_prediction_costs_little():
    sequence, cost = replayed(OTHER)
    assert cost < 1.03 * len(ANSWER)
    assert sequence.predicted_tokens < 5


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_engine_takes_an_edited_prediction_and_gives_the_answer_of_transformers(family):
    model = tiny.model(family)
    expected = tiny.reference_answer(model, [1, 2], 40)
    prediction = [*expected[:12], 7, 7, 7, *expected[13:]]
    engine = Engine(tiny.target(model), planner=FixedTreePlanner(10))
    (answer,) = engine.generate([Request([1, 2], 40, prediction=prediction)])
    assert answer.tokens == expected
    assert len(answer.produced) <= 7


def test_a_prediction_outside_the_vocabulary_is_refused():
    with pytest.raises(InputError, match="token ids below 259"):
        Engine(tiny.target()).submit(Request([1], 4, prediction=[259]))

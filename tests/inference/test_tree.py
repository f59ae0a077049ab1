from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference.copying import History
from blockdraft.inference.costs import Costs
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.odds import WITHOUT_DRAFT, Odds, options_from
from blockdraft.inference.planner import Planner, Start
from blockdraft.inference.tree import Sources, Tree, grow

SAMPLED = Sampling(1.0)


def lattice_of(seed, sureness=1.0, others=-99.0, noise=0.0, sampling=SAMPLED):
    """Three slots of three candidates, with a selector."""
    scores = sureness * np.random.default_rng(seed).random((3, 4, 3))
    candidates = np.arange(9).reshape(3, 3)
    return Lattice(candidates, scores, np.full(3, others), np.zeros((3, 3)) + noise, sampling)


def trusting():
    return Odds([1.0, 0, -99, -99, *[0.0] * 7])


def paths(tree):
    found = [()]
    for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
        found.append((*found[parent], token))
    return found[1:]


@given(st.integers(0, 999), st.integers(1, 30))
def test_a_tree_holds_the_likeliest_paths_under_its_budget(seed, width):
    lattice, chances = lattice_of(seed, 3), {}
    for places in (each for depth in (1, 2, 3) for each in product(range(3), repeat=depth)):
        steps = zip(range(3), (0, *places), places, strict=False)
        path = tuple(3 * slot + place for slot, place in enumerate(places))
        chances[path] = np.exp(sum(lattice.log_chances[step] for step in steps))
    tree = grow(Tree([0]), Sources(lattice, None, trusting(), Odds()), width, 3, 0)
    assert paths(tree) == sorted(chances, key=chances.get, reverse=True)[: width - 1]
    assert tree.chances[1:] == pytest.approx([chances[path] for path in paths(tree)])


def test_known_noise_decides_which_candidates_enter_the_tree():
    lattice = lattice_of(0, noise=np.array([0, 0, 9.0]))
    tree = grow(Tree([0]), Sources(lattice, None, Odds(), Odds()), 4, 3, 0)
    assert tree.tokens == [0, 2, 5, 8]


def test_a_chain_keeps_to_the_filters():
    noise = np.array([0, 0, 9.0])
    assert lattice_of(0, noise=noise).chain() == [2, 2, 2]
    narrow = lattice_of(0, noise=noise, sampling=Sampling(1.0, top_k=1))
    assert narrow.chain() == lattice_of(0, sampling=Sampling()).chain() != [2, 2, 2]
    assert (narrow.chances(narrow.chain()).max(axis=-1) == 1).all()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 30))
def test_the_history_finds_the_longest_match_before_each_continuation(tokens, cut):
    history, expected = History(tokens[:cut]), {}
    history.extend(tokens[cut:])
    for end in range(1, len(tokens)):
        length = max(
            n for n in range(end + 1) if tokens[end - n : end] == tokens[len(tokens) - n :]
        )
        if length:
            expected[tokens[end]] = max(length, expected.get(tokens[end], 0))
    found = history.continuations(history.matches)
    assert {token: length for token, (length, _) in found.items()} == expected


def test_a_copy_joins_the_drafts_tree_and_outruns_its_block():
    history = History([*range(20, 40), 0, 3, 6, *range(50, 70), *range(20, 40)])
    sources = Sources(lattice_of(0), history, Odds(), Odds(list(WITHOUT_DRAFT)))
    found = paths(grow(Tree([39]), sources, 64, 8, 0))
    assert (0, 3, 6, 50, 51, 52) in found
    assert len(set(found)) == len(found)
    assert {(1,), (2,)} & set(found)


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_the_odds_of_a_match_follow_how_often_it_is_accepted(rate):
    odds, options = Odds(list(WITHOUT_DRAFT)), options_from(None, {7: (3, 1.0)}, True)
    for taken in np.random.default_rng(0).choice([7, 8], 1500, p=[rate, 1 - rate]):
        odds.learn(options, taken)
    assert odds.chances(options)[7] == pytest.approx(rate, abs=0.07)


def test_the_budget_grows_with_confidence_and_shrinks_with_cost_and_batch():
    def width(slope, others, rows=1):
        planner = Planner(costs=Costs((1, 65), (1.0, 1 + 64 * slope), 0.1, 4))
        return planner.plan([Start(0, 99, lattice_of(0, 5, others), None)] * rows, False).width

    assert width(0.001, 0) > width(0.05, 0) > width(0.05, 5) > width(0.05, 20) == 1
    assert width(0.05, 0, rows=1) > width(0.05, 0, rows=16)
    assert width(1.0, 0) == 1

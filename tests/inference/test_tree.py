from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference.acceptance_model import AcceptanceModel, gather_evidence
from blockdraft.inference.costs import CostTable
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.planner import AdaptivePlanner, fastest_width
from blockdraft.inference.proposer import Lattice
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.tree import Tree, TreeBuilder

SAMPLED = Sampling(1.0)


def lattice_of(seed, sureness=1.0, others=-99.0, noise=0.0, sampling=SAMPLED):
    """Three slots of three candidates, with a selector."""
    scores = sureness * np.random.default_rng(seed).random((3, 4, 3))
    candidates = np.arange(9).reshape(3, 3)
    return Lattice(candidates, scores, np.full(3, others), np.zeros((3, 3)) + noise, sampling)


def trusting():
    """It takes the draft's probabilities as they are."""
    builder = TreeBuilder()
    builder.with_draft = AcceptanceModel([1.0, 0.0], [-99, -99, *[0.0] * 7])
    return builder


def paths(tree):
    found = [()]
    for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
        found.append((*found[parent], token))
    return found[1:]


@given(st.integers(0, 999), st.integers(1, 30))
def test_a_tree_holds_the_likeliest_paths_under_its_budget(seed, width):
    lattice, probabilities = lattice_of(seed, 3), {}
    for places in (each for depth in (1, 2, 3) for each in product(range(3), repeat=depth)):
        steps = zip(range(3), (0, *places), places, strict=False)
        path = tuple(3 * slot + place for slot, place in enumerate(places))
        probabilities[path] = np.exp(sum(lattice.log_probabilities[step] for step in steps))
    tree = trusting().grow(Tree([0]), lattice, None, width=width, max_depth=3)
    assert paths(tree) == sorted(probabilities, key=probabilities.get, reverse=True)[: width - 1]
    assert [node.probability for node in tree.estimates[1:]] == pytest.approx(
        [probabilities[path] for path in paths(tree)]
    )


def test_known_noise_decides_which_candidates_enter_the_tree():
    lattice = lattice_of(0, noise=np.array([0, 0, 9.0]))
    tree = TreeBuilder().grow(Tree([0]), lattice, None, width=4, max_depth=3)
    assert tree.tokens == [0, 2, 5, 8]


def test_a_chain_keeps_to_the_filters():
    noise = np.array([0, 0, 9.0])
    assert lattice_of(0, noise=noise).chain() == [2, 2, 2]
    narrow = lattice_of(0, noise=noise, sampling=Sampling(1.0, top_k=1))
    assert narrow.chain() == lattice_of(0, sampling=Sampling()).chain() != [2, 2, 2]
    assert (narrow.probabilities(narrow.chain()).max(axis=-1) == 1).all()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 30))
def test_the_lookup_finds_the_longest_match_before_each_continuation(tokens, cut):
    lookup, expected = NgramLookup(tokens[:cut]), {}
    lookup.extend(tokens[cut:])
    for end in range(1, len(tokens)):
        length = max(
            n for n in range(end + 1) if tokens[end - n : end] == tokens[len(tokens) - n :]
        )
        if length:
            expected[tokens[end]] = max(length, expected.get(tokens[end], 0))
    found = lookup.continuations(lookup.matches)
    assert {token: length for token, (length, _) in found.items()} == expected


def test_a_looked_up_continuation_joins_the_drafts_tree_and_outruns_its_block():
    lookup = NgramLookup([*range(20, 40), 0, 3, 6, *range(50, 70), *range(20, 40)])
    found = paths(TreeBuilder().grow(Tree([39]), lattice_of(0), lookup, width=64, max_depth=8))
    assert (0, 3, 6, 50, 51, 52) in found
    assert len(set(found)) == len(found)
    assert {(1,), (2,)} & set(found)


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_the_probability_of_a_match_follows_how_often_it_is_accepted(rate):
    model, evidence = AcceptanceModel.without_draft(), gather_evidence(None, {7: (3, 1.0)}, True)
    for taken in np.random.default_rng(0).choice([7, 8], 1500, p=[rate, 1 - rate]):
        model.learn(evidence, taken)
    assert model.probabilities(evidence)[7] == pytest.approx(rate, abs=0.07)


def test_the_width_grows_with_confidence_and_shrinks_with_cost_and_batch():
    def width(slope, others, rows=1):
        planner = AdaptivePlanner(lambda _: CostTable((1, 65), (1.0, 1 + 64 * slope), 0.1, 4))
        lattice = lattice_of(0, 5, others)
        sequences = [Sequence(Request([0], 100), 99, [0], lattice=lattice) for _ in range(rows)]
        _, width = planner.plan(sequences, may_branch=True)
        return width

    assert width(0.001, 0) > width(0.05, 0) > width(0.05, 5) > width(0.05, 20) == 1
    assert width(0.05, 0, rows=1) > width(0.05, 0, rows=16)
    assert width(1.0, 0) == 1


@given(
    seeds=st.lists(st.integers(0, 999), min_size=1, max_size=3),
    steps=st.lists(st.sampled_from([0, 0.01, 0.1, 0.5]), min_size=12, max_size=12),
)
def test_growth_that_stops_early_finds_the_fastest_width_under_any_costs(seeds, steps):
    seconds = dict(zip(range(1, 37, 3), 1 + np.cumsum(steps), strict=True))

    def speed(width):
        lattices = [lattice_of(seed, 3) for seed in seeds]
        trees = [trusting().grow(Tree([0]), x, None, width=width, max_depth=3) for x in lattices]
        return sum(node.probability for tree in trees for node in tree.estimates) / seconds[width]

    growths = [
        trusting().start(Tree([0]), lattice_of(seed, 3), None, max_depth=3) for seed in seeds
    ]
    width, found = fastest_width(growths, seconds)
    assert found == pytest.approx(speed(width))
    assert found == pytest.approx(max(map(speed, seconds)))


def test_a_tree_grows_no_further_than_can_pay():
    growth = trusting().start(Tree([0]), lattice_of(0, 3), None, max_depth=3)
    width, _ = fastest_width([growth], {1: 1.0, 4: 1.0, 8: 1.0, 16: 2.0, 32: 4.0})
    assert width == len(growth.tree.tokens) == 8

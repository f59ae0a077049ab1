"""Whatever the draft proposes, the output must follow the target's distribution."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from blockdraft.config import Sampling
from blockdraft.draft.config import MarkovConfig
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import Lattice
from blockdraft.inference.sampling import gumbel, noise_keys, warp
from blockdraft.inference.sequence import Request
from blockdraft.inference.tree import Tree, as_nodes
from blockdraft.inference.verification import RULES, Nodes, Rejection, Rule, rule_for
from tests import tiny

VERIFY = ["coupled", "rejection", "tokenwise"]
TOKENS, LENGTH, PROMPT = 4, 4, [1, 3, 2]
DRAFTS = {  # two guesses each
    "dflash": {"architecture": "dflash", "block_size": 3},
    "dflash2": {"block_size": 3},
    "dspark": {"architecture": "dspark", "block_size": 2},
    "reduced dspark": {
        "architecture": "dspark",
        "block_size": 3,
        "sample_from_anchor": False,
        "head": MarkovConfig(4, "rnn"),
        "own_lm_head": True,
        "draft_vocab_size": TOKENS - 1,
    },
}


def reference_probabilities(logits, sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, logits.double())
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return MinPLogitsWarper(sampling.min_p)(None, scores).softmax(dim=-1)


def p_value(outcomes, probabilities):
    """Pearson's test, with the rare outcomes pooled. An impossible one fails it outright."""
    observed = outcomes.bincount(minlength=len(probabilities)).double()
    expected = probabilities.double() / probabilities.double().sum() * len(outcomes)
    if observed[expected == 0].any():
        return 0.0
    rare = expected < 5
    observed, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (observed, expected))
    return chisquare(observed[expected > 0], expected[expected > 0]).pvalue


def sequence_p_value(sampling, architecture="dflash2", nodes=None):
    """Sample whole answers through the loop, against every sequence's exact probability."""
    model = tiny.model(vocab_size=TOKENS, initializer_range=0.15, num_hidden_layers=1)
    sequences = torch.tensor(list(product(range(TOKENS), repeat=LENGTH)))
    inputs = torch.cat([torch.tensor(PROMPT).expand(len(sequences), -1), sequences], dim=1)
    logits = model(inputs).logits[:, len(PROMPT) - 1 : -1].detach()
    steps = reference_probabilities(logits.flatten(0, 1), sampling)
    exact = steps.gather(-1, sequences.view(-1, 1)).view(-1, LENGTH).prod(dim=1)

    target = tiny.target(model)
    draft = tiny.draft(target, layers=1, **DRAFTS[architecture])
    for weight in draft.head.parameters() if draft.head else ():
        weight *= 0.4  # a draft that is sure of itself would hardly be sampled
    requests = [Request(PROMPT, LENGTH, replace(sampling, seed=seed)) for seed in range(2000)]
    answers = tiny.engine(target, draft, nodes and FixedTreePlanner(nodes), 1900).generate(requests)
    assert {count for answer in answers for count in answer.produced} == {1, 2, 3}
    tokens = torch.tensor([answer.tokens for answer in answers])
    return p_value(tokens @ TOKENS ** torch.arange(LENGTH).flip(0), exact)


@pytest.mark.parametrize("verify", VERIFY)
@pytest.mark.parametrize(
    ("architecture", "nodes", "filters"),
    [
        ("dflash2", None, {"temperature": 1.0, "draft_temperature": 0.6}),
        ("dflash2", 6, {"temperature": 1.2, "top_k": 3, "top_p": 0.9}),
        ("dspark", None, {"temperature": 1.0}),
        ("dspark", 6, {"temperature": 1.2, "top_k": 3, "top_p": 0.9}),
        ("reduced dspark", None, {"temperature": 1.0, "draft_temperature": 0.6}),
        ("dflash", None, {"temperature": 0.8, "top_k": 3, "top_p": 0.9, "min_p": 0.3}),
    ],
)
def test_sampled_sequences_follow_the_exact_distribution(verify, architecture, nodes, filters):
    assert sequence_p_value(Sampling(verify=verify, **filters), architecture, nodes) > 0.001


class GuessesByArgmax(Rejection):
    """Wrong: the acceptance test uses a q that the guess was not drawn from."""

    def draft_noise(self, keys, anchors, candidates):
        return torch.full(candidates.shape, 0.5)


class KeepsEveryFirstGuess(Rule):
    """Wrong: the first guess stands whatever the target chose."""

    def decided(self, logits, nodes, keys):
        tokens = super().decided(logits, nodes, keys)
        tokens[:, : nodes.tokens[:, 1:2].shape[1]] = nodes.tokens[:, 1:2]
        return tokens


@pytest.mark.parametrize("wrong", [GuessesByArgmax, KeepsEveryFirstGuess])
def test_the_same_test_fails_for_a_wrong_rule(wrong, monkeypatch):
    monkeypatch.setitem(RULES, "coupled", wrong)
    assert sequence_p_value(Sampling(temperature=1.0)) < 1e-6


def one_round(rule, p, q, candidates, draws, slots=1):
    """A chain of guesses and its verification, for many seeds. p and q hold at every position."""
    keys = noise_keys(torch.arange(draws), torch.arange(slots + 1).expand(draws, -1))
    candidates = torch.tensor(candidates).expand(draws, slots, -1)
    noise = gumbel(rule.draft_noise(keys[:, :-1], torch.zeros_like(keys[:, 0]), candidates))
    scores = torch.tensor(q).log()[candidates].double()
    places = (warp(scores, rule.draft_sampling) + noise).argmax(dim=-1, keepdim=True)
    parts = candidates[0], scores[0, :, None], torch.zeros(slots), noise[0]
    lattice = Lattice(*(part.numpy() for part in parts), rule.draft_sampling)
    assert lattice.chain() == places[0, :, 0].tolist()
    fields = as_nodes([Tree.chain(0, lattice, is_drawn=True)], slots + 1)
    nodes = Nodes(*(x.expand(draws, *x.shape[1:]) for x in fields))
    nodes = nodes._replace(
        tokens=torch.cat([nodes.tokens[:, :1], candidates.gather(-1, places)[..., 0]], dim=1)
    )
    chosen = rule.verify(torch.tensor(p).log().expand(draws, slots + 1, -1), nodes, keys, False)
    return chosen, nodes.path(chosen)[1]


@pytest.mark.parametrize(("verify", "kept"), [("rejection", 11 / 9), ("tokenwise", 10 / 9)])
def test_block_verification_keeps_more_than_verifying_token_by_token(verify, kept):
    """The example of Sun et al."""
    rule = rule_for(Sampling(1.0, verify=verify))
    _, counts = one_round(rule, (1 / 3, 2 / 3), (2 / 3, 1 / 3), [0, 1], 100_000, slots=2)
    assert float(counts.float().mean()) - 1 == pytest.approx(kept, abs=0.01)


@pytest.mark.parametrize("verify", VERIFY)
@pytest.mark.parametrize(
    ("p", "q", "candidates"),
    [
        ((0.5, 0.3, 0.2), (0.2, 0.3, 0.5), [2]),
        ((0.5, 0.3, 0.2), (0.2, 0.3, 0.5), [2, 1]),
        ((0.5, 0.3, 0.2), (0.2, 0.3, 0.5), [1, 2, 0]),
        ((0.1, 0.5, 0.4), (0.6, 0.35, 0.05), [0, 1, 2]),
    ],
)
def test_a_token_follows_the_target_however_the_guess_is_drawn(verify, p, q, candidates):
    tokens, _ = one_round(rule_for(Sampling(1.0, verify=verify)), p, q, candidates, 100_000)
    assert p_value(tokens[:, 0], torch.tensor(p)) > 0.001


@pytest.mark.parametrize(("verify", "agreement"), [("coupled", 0.63), ("rejection", 0.70)])
def test_guesses_stand_as_often_as_theory_says(verify, agreement):
    rule = rule_for(Sampling(1.0, verify=verify, draft_temperature=1))
    _, counts = one_round(rule, (0.5, 0.3, 0.2), (0.2, 0.3, 0.5), [2, 0, 1], 100_000)
    assert float((counts == 2).float().mean()) == pytest.approx(agreement, abs=0.01)


@pytest.mark.parametrize("verify", VERIFY)
@pytest.mark.parametrize(("q", "count"), [((0.01, 0.01, 0.98), 1), ((0.41, 0.39, 0.2), 2)])
def test_top_p_keeps_tokens_in_the_nucleus_after_rejection_and_acceptance(verify, q, count):
    rule = rule_for(Sampling(0.1, top_p=0.9, verify=verify, draft_temperature=0.1))
    tokens, counts = one_round(rule, (0.41, 0.39, 0.2), q, [0, 1, 2], 1000)
    assert (counts == count).all()
    assert set(tokens[:, :count].flatten().tolist()) == {0, 1}


@given(
    st.integers(0, 999),
    st.floats(0.05, 3),
    st.floats(0.01, 1),
    st.integers(0, 60),
    st.floats(0, 0.9),
)
def test_filters_equal_those_of_transformers(seed, temperature, top_p, top_k, min_p):
    logits = 3 * torch.randn(4, 50, generator=torch.Generator().manual_seed(seed))
    sampling = Sampling(temperature, top_p, top_k, min_p=min_p)
    ours = warp(logits, sampling).softmax(dim=-1)
    torch.testing.assert_close(ours, reference_probabilities(logits, sampling))

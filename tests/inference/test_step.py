"""One step on the device: what it leaves in the caches, and whether a graph can hold it."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from blockdraft.config import Sampling
from blockdraft.inference.graphs import Graphs
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.planner import Planner
from blockdraft.inference.rules import rule_for
from blockdraft.inference.step import Row, Stepper
from blockdraft.inference.tree import Tree
from tests import tiny


@cache
def pair(family):
    window = {"sliding_window": 3} if family in ("mistral", "gemma2") else {}
    sizes = {"vocab_size": 3, "initializer_range": 0.1, "num_hidden_layers": 2}
    target = tiny.target(tiny.model(family, **sizes, **window).double())
    return target, tiny.draft(target, layers=1)


@st.composite
def shapes(draw):
    """Each node's parent and token. No two children of a node are alike."""
    edges = []
    for token in draw(st.lists(st.integers(0, 2), max_size=14)):
        edge = draw(st.integers(0, len(edges))), token
        edges += [] if edge in edges else [edge]
    return edges


@given(
    st.sampled_from(["qwen3", "mistral", "gemma2"]), st.lists(shapes(), max_size=4), st.booleans()
)
def test_the_caches_after_any_trees_equal_those_of_a_fresh_prefill(family, trees, lazy):
    target, draft = pair(family)
    used, fresh = (Stepper(target, rule_for(Sampling(1.0)), (1, 64), draft) for _ in range(2))
    used.lazy, ids = lazy, [0, 2, 1]
    (outcome,) = used.prefill([ids], 0, [Row(2, 0, 50)], True)
    for edges in trees:
        ids += outcome.tokens
        tree = Tree([ids[-1], *(token for _, token in edges)], [0, *(node for node, _ in edges)])
        (outcome,) = used.step([tree], [Row(len(ids) - 1, 0, 50)], len(edges) + 2, True)
    ids += outcome.tokens[:-1]
    (expected,) = fresh.prefill([ids], 0, [Row(len(ids) - 1, 0, 50)], True)
    assert outcome.tokens[-1:] == expected.tokens
    torch.testing.assert_close(outcome.lattice.ranks, expected.lattice.ranks, atol=1e-4, rtol=0)
    for ours, theirs in ((used.cache, fresh.cache), (used.proposer.cache, fresh.proposer.cache)):
        held = ([pool[..., : len(ids), :] for pool in each.pools] for each in (ours, theirs))
        torch.testing.assert_close(*held, atol=1e-6, rtol=0)


def test_a_recurrent_state_is_that_of_the_last_accepted_token_after_every_round():
    model = tiny.model("qwen3_5_text", initializer_range=0.1).double()
    target, ids = tiny.target(model), tiny.ids(5).tolist()
    truth = ids + tiny.reference_answer(model, ids, 20)
    stepper, seen = Stepper(target, rule_for(Sampling()), (1, 64)), []
    target.head.register_forward_hook(lambda *call: seen.append(call[-1][0]))
    (outcome,) = stepper.prefill([ids], 0, [Row(4, 0, 50)], False)
    for right, wrong in ((3, 2), (0, 5), (5, 0), (0, 0), (1, 1)):
        ids += outcome.tokens
        anchor, width = len(ids) - 1, 1 + right + wrong
        tokens = [abs(truth[anchor + n] - (n > right)) for n in range(width)]
        tree = Tree(tokens, [0, *range(width - 1)])
        (outcome,) = stepper.step([tree], [Row(anchor, 0, 50)], width, False)
        assert outcome.tokens == truth[anchor + 1 : anchor + right + 2]
        expected = model(torch.tensor([truth[: anchor + right + 1]])).logits[0, anchor:]
        torch.testing.assert_close(seen[-1][: right + 1], expected, atol=1e-5, rtol=0)


class Traced(Graphs):
    """Records a step's operators as a CUDA graph would: with no look at any value."""

    def __init__(self, stepper):
        super().__init__(stepper.device)
        self.stepper, self.replays = stepper, 0

    def record(self, step, buffers):
        stepper = self.stepper
        state = [stepper.seen, *stepper.cache.pools, *stepper.proposer.cache.pools]
        before = [tensor.clone() for tensor in state]
        graph = make_fx(step)(*buffers)  # raises at a read of a value
        operators = {str(node.target) for node in graph.graph.nodes}
        assert not [name for name in operators if "nonzero" in name or "lift_fresh" in name]
        for tensor, earlier in zip(state, before, strict=True):  # recording runs nothing
            tensor.copy_(earlier)

        def replay():
            self.replays += 1
            return graph(*buffers)

        return replay


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_a_recorded_step_gives_the_tokens_of_eager_ones(verify):
    target, draft = pair("qwen3")
    rule = rule_for(Sampling(0.8, 0.9, 2, verify, min_p=0.1, repetition_penalty=1.2))
    requests = [Request([0, 1, 2, 1][: 2 + seed % 2], 20, seed) for seed in range(4)]
    eager, graphed = (Decoder(target, rule, draft, Planner(nodes=7)) for _ in range(2))
    stepper = graphed.idle = Stepper(target, rule, (2, 100), draft)
    stepper.graphs, stepper.lazy = Traced(stepper), False
    stepper.running = torch.no_grad
    found = [[(a.tokens, a.produced) for a in d.answers(requests, 2)] for d in (eager, graphed)]
    assert found[0] == found[1]
    assert stepper.graphs.replays > 10
    assert len(stepper.graphs.recorded) <= 2  # for two rows, and for one


def test_a_step_is_recorded_again_as_the_context_grows(monkeypatch):
    monkeypatch.setattr("blockdraft.inference.step.GRAPHED_LENGTH", 12)
    (target, draft), rule = pair("qwen3"), rule_for(Sampling(1.0))
    graphed, requests = Decoder(target, rule, draft), [Request([0, 1], 18)]
    stepper = graphed.idle = Stepper(target, rule, (1, 24), draft)
    stepper.graphs, stepper.lazy, stepper.running = Traced(stepper), False, torch.no_grad
    assert graphed.answers(requests)[0].tokens == Decoder(target, rule).answers(requests)[0].tokens
    assert len(stepper.graphs.recorded) == 2

"""One step on the device: what it leaves in the caches, and whether a graph can hold it."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from blockdraft.config import Sampling
from blockdraft.inference.engine import Engine
from blockdraft.inference.graphs import Graphs
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.runner import ModelRunner
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.tree import Tree
from blockdraft.target.cache import KVCache
from tests import tiny

SAMPLED = Sampling(1.0)


def at_end_of(ids, sampling):
    return Sequence(Request(list(ids), 50, sampling), 50)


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
def test_the_caches_after_any_trees_equal_those_of_a_fresh_prefill(family, trees, may_sync):
    target, draft = pair(family)
    used, fresh = (ModelRunner(target, DraftProposer(draft, target)) for _ in range(2))
    used.reserve(1, 64)
    fresh.reserve(1, 64)
    used.may_sync = may_sync
    ids = [0, 2, 1]
    (result,) = used.prefill([Prefill(at_end_of(ids, SAMPLED))], 0, True)
    for edges in trees:
        ids += result.tokens
        tree = Tree([ids[-1], *(token for _, token in edges)], [0, *(node for node, _ in edges)])
        (result,) = used.decode([at_end_of(ids, SAMPLED)], [tree], len(edges) + 2, True)
    ids += result.tokens[:-1]
    (expected,) = fresh.prefill([Prefill(at_end_of(ids, SAMPLED))], 0, True)
    assert result.tokens[-1:] == expected.tokens
    scores = result.lattice.noisy_scores, expected.lattice.noisy_scores
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    for ours, theirs in ((used.cache, fresh.cache), (used.draft_cache, fresh.draft_cache)):
        held = ([pool[..., : len(ids), :] for pool in each.pools] for each in (ours, theirs))
        torch.testing.assert_close(*held, atol=1e-6, rtol=0)


def test_a_recurrent_state_is_that_of_the_last_accepted_token_after_every_round():
    model = tiny.model("qwen3_5_text", initializer_range=0.1).double()
    target = tiny.target(model)
    ids = tiny.ids(5).tolist()
    truth = ids + tiny.reference_answer(model, ids, 20)
    runner = ModelRunner(target)
    runner.reserve(1, 64)
    seen = []
    target.lm_head.register_forward_hook(lambda *call: seen.append(call[-1][0]))
    (result,) = runner.prefill([Prefill(at_end_of(ids, Sampling()))], 0, False)
    for right, wrong in ((3, 2), (0, 5), (5, 0), (0, 0), (1, 1)):
        ids += result.tokens
        anchor = len(ids) - 1
        width = 1 + right + wrong
        tokens = [abs(truth[anchor + n] - (n > right)) for n in range(width)]
        tree = Tree(tokens, [0, *range(width - 1)])
        (result,) = runner.decode([at_end_of(ids, Sampling())], [tree], width, False)
        assert result.tokens == truth[anchor + 1 : anchor + right + 2]
        expected = model(torch.tensor([truth[: anchor + right + 1]])).logits[0, anchor:]
        torch.testing.assert_close(seen[-1][: right + 1], expected, atol=1e-5, rtol=0)


class Traced(Graphs):
    """Records a step's operators as a CUDA graph would: with no look at any value."""

    def __init__(self, runner):
        super().__init__(runner.device)
        self.runner = runner
        self.replays = 0

    def record(self, step, buffers):
        runner = self.runner
        state = [runner.seen, *runner.cache.pools, *runner.draft_cache.pools]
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


def with_graphs(engine, rows, capacity):
    runner = engine.runner
    runner.no_grad = torch.no_grad
    runner.may_sync = False
    runner.reserve(rows, capacity)
    runner.graphs = Traced(runner)
    return runner.graphs


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_a_recorded_step_gives_the_tokens_of_eager_ones(verify):
    target, draft = pair("qwen3")
    requests = [
        Request([0, 1, 2, 1][: 2 + seed % 2], 20, Sampling(0.8, 0.9, 2, verify, seed, 0.1, 1.2))
        for seed in range(4)
    ]
    eager, graphed = (tiny.engine(target, draft, FixedTreePlanner(7), 2) for _ in range(2))
    graphs = with_graphs(graphed, 2, 100)
    found = [[(a.tokens, a.produced) for a in each.generate(requests)] for each in (eager, graphed)]
    assert found[0] == found[1]
    assert graphs.replays > 10
    assert len(graphs.recorded) <= 2  # for two rows, and for one


def test_a_recording_serves_only_the_sampling_that_it_was_made_for():
    target, draft = pair("qwen3")
    graphed = tiny.engine(target, draft)
    graphs = with_graphs(graphed, 1, 100)
    requests = [Request([0, 1], 18, Sampling(temperature)) for temperature in (0, 0.3, 2)]
    expected = [each.tokens for each in Engine(target).generate(requests)]
    assert [each.tokens for each in graphed.generate(requests)] == expected
    assert graphs.replays > 10
    assert len(graphs.recorded) == 1


def test_an_idle_cache_is_freed_before_a_larger_one_is_made(monkeypatch):
    target, draft = pair("qwen3")
    engine = tiny.engine(target, draft)
    with_graphs(engine, 1, 8)  # which keep the cache between requests
    sizes = []
    resized = KVCache.resized

    def noted(cache, rows, capacity):
        sizes.append(cache.capacity)
        return resized(cache, rows, capacity)

    monkeypatch.setattr(KVCache, "resized", noted)
    engine.generate([Request([0, 1], 18)])
    assert sizes == [0, 0]


def test_a_step_is_recorded_again_as_the_context_grows(monkeypatch):
    monkeypatch.setattr("blockdraft.inference.runner.GRAPHED_LENGTH", 12)
    target, draft = pair("qwen3")
    graphed = tiny.engine(target, draft)
    graphs = with_graphs(graphed, 1, 24)
    requests = [Request([0, 1], 18, SAMPLED)]
    assert graphed.generate(requests)[0].tokens == Engine(target).generate(requests)[0].tokens
    assert len(graphs.recorded) == 2

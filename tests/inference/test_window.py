"""A draft with a sliding window keeps a ring, and guesses as if it kept every token."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference import prefill, runner
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import PREFILL_CHUNK
from tests import tiny

NODES = 6
SHARED = tiny.ids(60, 0, 5).tolist()


@cache
def small_target():
    sizes = {"vocab_size": 5, "initializer_range": 0.1, "num_hidden_layers": 2}
    return tiny.target(tiny.model(**sizes).double())


def lattices(proposer, requests, batch_size):
    """Every score that the draft gives in each request."""
    engine = Engine(proposer.target, proposer, FixedTreePlanner(NODES), batch_size)
    found = {engine.submit(request): [] for request in requests}
    for sequence in engine.run():
        if not sequence.finished:
            found[sequence].append(torch.from_numpy(sequence.lattice.scores))
    return [torch.stack(each) for each in found.values()]


@settings(max_examples=12)
@given(
    window=st.integers(1, 20),
    chunk=st.sampled_from([7, 512]),
    asked=st.lists(
        st.tuples(st.integers(0, 60), st.integers(1, 12), st.integers(2, 25)),
        min_size=2,
        max_size=5,
    ),
)
@example(window=8, chunk=512, asked=[(50, 9, 25), (30, 2, 5), (0, 3, 4), (0, 11, 4), (0, 30, 4)])
def test_a_ring_gives_the_scores_of_a_whole_cache(window, chunk, asked):
    """Prompts share a prefix that their source may have forgotten, and are padded in a batch."""
    target = small_target()
    draft = tiny.draft(target, windows=(window, window))
    requests = [
        Request(SHARED[:shared] + tiny.ids(own, n, 5).tolist(), limit, Sampling(1.0, seed=n))
        for n, (shared, own, limit) in enumerate(asked)
    ]
    whole = DraftProposer(draft, target)
    whole.window = None
    expected = lattices(whole, requests, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "MAX_WIDTH", NODES)
        patch.setitem(PREFILL_CHUNK, "cpu", chunk)
        patch.setitem(prefill.MOST_PADDING, "cpu", 2.0)
        found = lattices(DraftProposer(draft, target), requests, 3)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_cache_of_a_draft_with_a_window_does_not_grow_with_the_context():
    target = small_target()
    sizes = {}
    for window in (None, 16):
        for length in (100, 400):
            engine = tiny.engine(target, tiny.draft(target, windows=(window, window)))
            engine.submit(Request(tiny.ids(length, 0, 5).tolist(), 5))
            engine.step()
            sizes[window, length] = engine.runner.draft_cache.nbytes()
    assert sizes[16, 100] == sizes[16, 400] < sizes[None, 100] < sizes[None, 400] / 3

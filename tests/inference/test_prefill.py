"""Prefills that copy a shared prefix, and that take prompts of unequal length together."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference import prefill
from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import PREFILL_CHUNK
from blockdraft.target.trace import Trace
from tests import tiny
from tests.inference.test_engine import FAMILIES, few_tokens

SYSTEM = tiny.ids(24, 0, 4).tolist()
prompts = st.builds(
    lambda shared, own: SYSTEM[:shared] + own,
    st.sampled_from([0, 3, 24]),
    st.lists(st.integers(0, 3), min_size=1, max_size=9),
)


def passes_of(engine, requests, monkeypatch):
    """The shape of each prefill."""
    shapes = []
    run = engine.target.prefill

    def noted(ids, *arguments):
        shapes.append(tuple(ids.shape))
        return run(ids, *arguments)

    monkeypatch.setattr(engine.target, "prefill", noted)
    engine.generate(requests)
    return shapes


@given(
    family=st.sampled_from(FAMILIES),
    asked=st.lists(st.tuples(prompts, st.integers(1, 6)), min_size=2, max_size=7),
    padding=st.sampled_from([0.1, 9]),
    chunk=st.sampled_from([7, 512]),
)
def test_tokens_guesses_and_traces_are_those_of_each_prompt_alone(family, asked, padding, chunk):
    target = few_tokens(family)
    draft = tiny.draft(target)
    sampling = Sampling(1.0, repetition_penalty=1.5)
    requests = [Request(prompt, limit, sampling) for prompt, limit in asked]
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(prefill.MOST_PADDING, "cpu", padding)
        patch.setitem(PREFILL_CHUNK, "cpu", chunk)
        for rows in (1, 4):
            drafted = tiny.engine(target, draft, None, rows).generate(requests)
            traced = Engine(target, max_batch_size=rows, trace_taps=(1,)).generate(requests)
            traces = [Trace.join(each.traces) for each in traced]
            found.append(([(each.tokens, each.produced) for each in drafted], traces))
    (alone, alone_traces), (batched, batched_traces) = found
    assert batched == alone
    torch.testing.assert_close(batched_traces, alone_traces)


def test_a_shared_prefix_is_computed_once(monkeypatch):
    engine = Engine(few_tokens(end=None), max_batch_size=4)
    requests = [Request([*SYSTEM, first, 1, 2], 3) for first in range(4)]
    assert passes_of(engine, requests, monkeypatch) == [(1, 27), (3, 3)]


def test_prompts_of_unequal_length_share_a_pass_unless_that_pads_too_much(monkeypatch):
    monkeypatch.setitem(prefill.MOST_PADDING, "cpu", 0.2)
    engine = Engine(few_tokens(end=None), max_batch_size=4)
    requests = [Request([first] * length, 3) for first, length in enumerate((8, 9, 10, 30))]
    assert passes_of(engine, requests, monkeypatch) == [(3, 10), (1, 30)]

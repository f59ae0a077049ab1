"""An engine that serves: the prefix cache, chunked prefill, room on demand, and traces."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference import admission, chunked, on_demand, prefix_cache, runner
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target import packing
from blockdraft.target.adapter import Target
from blockdraft.target.trace import Trace
from tests import tiny

NODES = 6
PLENTY = 2**30
SYSTEM = tiny.ids(30, 0, 4).tolist()
KINDS = ["rows", "sliding", "recurrent", "flat"]


@pytest.fixture(autouse=True, scope="module")
def small_steps():
    """So that short texts meet every split, move and growth."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_cache, "NODE_TOKENS", 9)
        patch.setattr(chunked, "OPENING_TOKENS", 3)
        patch.setattr(chunked, "WORTH_A_STATE", 6)
        patch.setattr(on_demand, "ROW_STEP", 4)
        patch.setattr(on_demand, "GROWTH", 5)
        patch.setattr(on_demand, "FEWEST_SLOTS", 1)
        patch.setattr(admission, "FEWEST_SLOTS", 1)
        patch.setattr(admission, "TILE", 4)
        patch.setattr(packing, "TILE", 4)
        patch.setattr(runner, "MAX_WIDTH", NODES)
        patch.setattr(FixedTreePlanner, "max_width", NODES)
        yield


@cache
def small(kind):
    """With so few tokens, a random draft is often right."""
    sizes = {"vocab_size": 5, "initializer_range": 0.1}
    if kind == "recurrent":
        return tiny.target(tiny.model("qwen3_5_text", **sizes).double())
    window = 5 if kind == "sliding" else None
    model = tiny.model("mistral", sliding_window=window, num_hidden_layers=2, **sizes)
    return Target(model.double(), "tiny", flat=kind == "flat")


def serving(target, prefixes=None, chunk=7, rows=4, window=None, seed=0):
    proposer = DraftProposer(tiny.draft(target, seed, layers=1, windows=(window,)), target)
    return Engine(target, proposer, FixedTreePlanner(NODES), rows, proposer.taps, prefixes, chunk)


def assert_as_plain_decoding(engine, sequences):
    """In its tokens and its traces. An aborted sequence has the start of both."""
    plain = Engine(engine.target, trace_taps=engine.runner.taps)
    for ours in sequences:
        if ours.tokens:
            (expected,) = plain.generate([replace(ours.request, max_new_tokens=len(ours.tokens))])
            assert ours.tokens == expected.tokens
            torch.testing.assert_close(Trace.join(ours.traces), Trace.join(expected.traces))


def ends_early(tokens):
    return tokens[-2:] == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_traces_under_speculation_are_those_of_plain_decoding(kind):
    engine = serving(small(kind), chunk=None)
    requests = [Request(SYSTEM[:n], 20, Sampling(1.0, seed=n), ends_early) for n in range(1, 9)]
    answers = engine.generate(requests)
    assert max(count for each in answers for count in each.produced) > 2
    assert_as_plain_decoding(engine, answers)


def limit_memory(patch, engine, tokens):
    target = engine.target
    if target.is_flat:
        patch.setattr(engine.runner, "slots_that_fit", lambda *_: tokens)
    else:
        patch.setattr(target, "row_cache_budget", lambda _: target.row_bytes(tokens))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 2**32),
    max_bytes=st.sampled_from([PLENTY, 40_000, 0]),
    window=st.sampled_from([None, 4]),
    memory=st.sampled_from([130, 10_000]),
)
def test_random_submits_aborts_and_evictions_change_no_token_and_no_trace(
    kind, seed, max_bytes, window, memory
):
    rng = random.Random(seed)
    prefixes = PrefixCache(max_bytes)
    engine = serving(small(kind), prefixes, rng.choice([3, 11]), window=window)
    sequences = []
    with pytest.MonkeyPatch.context() as patch:
        limit_memory(patch, engine, memory)
        while len(sequences) < 9 or engine.has_work:
            if len(sequences) < 9 and rng.random() < 0.3:
                earlier = rng.choice([SYSTEM, *(each.ids for each in sequences)])
                kept = rng.choice([len(earlier), rng.randrange(len(earlier))])
                prompt = earlier[:kept] + rng.choices(range(5), k=rng.randint(1, 6))
                sampling = Sampling(1.0, seed=len(sequences), repetition_penalty=1.2)
                prediction = rng.choice([None, rng.choices(range(5), k=12)])
                request = Request(prompt, rng.randint(1, 14), sampling, ends_early, prediction)
                sequences.append(engine.submit(request))
            if sequences and rng.random() < 0.1:
                engine.abort(rng.choice(sequences))
            engine.step()
            assert prefixes.nbytes <= max_bytes
    assert not any(each.features for each in sequences)
    assert all(each.cached_tokens < len(each.request.prompt) for each in sequences)
    assert_as_plain_decoding(engine, sequences)

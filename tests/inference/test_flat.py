"""A GPU's decoding, run on a CPU: the flat cache, packed prefills, admission and graphs."""

import copy
import gc
import weakref
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.eval import decoding_checks
from blockdraft.inference import admission, costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.graphs import Graphs, pool_of
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.planner import AdaptivePlanner, ChainPlanner, FixedTreePlanner
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target import cache as kv
from blockdraft.target import packing
from blockdraft.target.adapter import PREFILL_CHUNK, Target
from blockdraft.target.trace import Trace
from tests import tiny
from tests.inference import recording

SYSTEM = tiny.ids(20, 0, 4).tolist()
PENALIZED = Sampling(1.0, repetition_penalty=1.3)


@pytest.fixture(autouse=True, scope="module")
def small_caches():
    """The CPU's stand-in for the kernel reads all slots."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(admission, "FEWEST_SLOTS", 1)
        patch.setattr(packing, "TILE", 4)
        patch.setattr(admission, "TILE", 4)
        patch.setattr(kv, "MOVED_AT_ONCE", 7)
        yield


@pytest.fixture
def captures(monkeypatch):
    with recording.stand_in(monkeypatch) as found:
        yield found


@cache
def both(window=None):
    """One model over rows and over a flat cache. With few tokens, a random draft is often right."""
    sizes = {"vocab_size": 5, "initializer_range": 0.1, "num_hidden_layers": 2}
    model = tiny.model("mistral", sliding_window=window, **sizes).double()
    return tiny.target(model), Target(copy.deepcopy(model), "tiny", flat=True)


def graphed(target):
    target = copy.copy(target)
    target.uses_graphs = True
    return target


def outcome(sequences):
    return [(each.tokens, each.produced) for each in sequences]


def mixed(count, sampling=PENALIZED):
    return [
        Request(
            SYSTEM[: 20 * (n % 2)] + tiny.ids(1 + n * 5 % 13, n, 4).tolist(),
            3 + n * 7 % 11,
            sampling,
        )
        for n in range(count)
    ]


@settings(max_examples=15)
@given(
    window=st.sampled_from([None, 3, 9]),
    draft_windows=st.sampled_from([(None, None), (2, None), (7, 7)]),
    architecture=st.sampled_from(["dflash2", "dspark"]),
    nodes=st.sampled_from([None, 7]),
    verify=st.sampled_from(["coupled", "rejection"]),
    chunk=st.sampled_from([7, 512]),
)
def test_tokens_and_accepted_guesses_are_those_of_the_row_cache(
    window, draft_windows, architecture, nodes, verify, chunk
):
    requests = mixed(5, Sampling(1.0, verify=verify, repetition_penalty=1.3))
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PREFILL_CHUNK, "cpu", chunk)
        for target in both(window):
            draft = tiny.draft(target, architecture=architecture, windows=draft_windows)
            planner = FixedTreePlanner(nodes) if nodes else ChainPlanner()
            found.append(outcome(tiny.engine(target, draft, planner, 3).generate(requests)))
    assert target.is_flat
    assert found[0] == found[1]


@pytest.mark.parametrize("windows", [(None, None), (2, 9)])
def test_the_drafts_scores_are_those_of_the_row_cache(windows):
    found = []
    for target in both():
        engine = tiny.engine(target, tiny.draft(target, windows=windows), FixedTreePlanner(6), 2)
        sequences = [engine.submit(Request(prompt, 30)) for prompt in ([3], SYSTEM)]
        while min(len(each.produced) for each in sequences) < 3:
            engine.step()
        found.append([each.lattice.scores for each in sequences])
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_recorded_traces_are_those_of_the_row_cache_also_from_graphs(captures, monkeypatch):
    monkeypatch.setitem(PREFILL_CHUNK, "cpu", 16)
    rows, flat = both()
    found = []
    for target in (rows, graphed(flat)):
        answers = Engine(target, max_batch_size=5, trace_taps=(0,)).generate(mixed(8))
        found.append([Trace.join(each.traces) for each in answers])
    assert sum(each.graph.replays for each in captures) > 5
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("cache_kind", ["rows", "flat"])
def test_graphs_of_padded_batches_give_the_tokens_of_eager_steps(cache_kind, captures):
    rows, flat = both()
    draft = tiny.draft(rows, layers=1)
    engine = tiny.engine(
        graphed(flat if cache_kind == "flat" else rows), draft, FixedTreePlanner(5), 8
    )
    batches = []
    sequences = [engine.submit(request) for request in mixed(12)]
    while engine.has_work:
        batches.append(len(engine.step()))
    expected = tiny.engine(rows, draft, FixedTreePlanner(5)).generate(mixed(12))
    assert outcome(sequences) == outcome(expected)
    assert {5, 7} & set(batches)
    assert {len(buffers[0]) for buffers, _ in engine.runner.graphs.recorded.values()} <= {
        1,
        2,
        3,
        4,
        6,
        8,
    }
    assert sum(each.graph.replays for each in captures) > 3


def test_all_graphs_share_one_pool_that_outlives_every_engine(captures):
    target = graphed(both()[1])
    for temperature in (0, 1):
        engine = Engine(target)
        engine.generate([Request([1, 2], 3, Sampling(temperature))])
        engine.generate([Request([1, 2], 3, Sampling(0.5))])
        engine.close()
    assert len(captures) == 5
    assert {each.pool for each in captures} == {pool_of(target.device).handle}

    graphs = [weakref.ref(each.graph) for each in captures]
    captures.clear()
    gc.collect()
    assert [each() is not None for each in graphs] == [True, False, False, False, False]
    assert engine.runner.cache.nbytes() == 0


def test_no_garbage_is_collected_during_a_capture(captures):
    """It may hold a graph or a Triton kernel, whose destruction would spoil the capture."""
    collections = []

    def step(tensor):
        before = gc.get_stats()[0]["collections"]
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        collections.append(gc.get_stats()[0]["collections"] - before)
        return tensor + 1

    graphs = Graphs(torch.device("cpu"))
    for key in range(2):
        graphs.run(key, step, [torch.zeros(1)])
    assert [count > 0 for count in collections] == [True, False, True, False]  # run, then record


def test_in_little_memory_sequences_wait_and_are_moved_and_keep_their_tokens(monkeypatch):
    rows, flat = both()
    draft = tiny.draft(rows, layers=1)
    requests = [*mixed(10), Request(tiny.ids(120, 0, 4).tolist(), 4), *mixed(3)]
    engine = tiny.engine(flat, draft, batch_size=8)
    monkeypatch.setattr(engine.runner, "slots_that_fit", lambda rows, width: 110)
    sequences = [engine.submit(request) for request in requests[:10]]
    starts = {each: set() for each in sequences}
    while engine.waiting:
        engine.step()
        assert engine.runner.cache.capacity == 110
        slots = [slot for each in engine.rows for slot in each.slots]
        assert len(set(slots)) == len(slots)
        for each in engine.rows:
            starts[each].add(each.slots.start)
    assert max(map(len, starts.values())) > 1

    # A request that is larger than the whole cache waits until it can have its own.
    sequences += engine.generate(requests[10:])
    assert outcome(sequences) == outcome(tiny.engine(rows, draft).generate(requests))


def test_answers_that_outgrow_their_slots_are_moved_or_preempted_and_lose_nothing(monkeypatch):
    rows, flat = both()
    monkeypatch.setattr(admission, "GROWTH", 5)
    sampling = Sampling(1.0, verify="rejection", repetition_penalty=1.3)
    requests = [Request(each.prompt, 30, sampling) for each in mixed(6)]
    engine = Engine(flat, max_batch_size=6, trace_taps=(0,))
    monkeypatch.setattr(engine.runner, "slots_that_fit", lambda rows, width: 130)
    sequences = [engine.submit(request) for request in requests]
    preempted = set()
    most_rows = 0
    while engine.has_work:
        engine.step()
        preempted.update(each for each in engine.waiting if each.tokens)
        most_rows = max(most_rows, len(engine.rows))
    assert preempted
    assert sum(each.max_length for each in sequences[:most_rows]) > 130

    expected = Engine(rows, trace_taps=(0,)).generate(requests)
    assert outcome(sequences) == outcome(expected)
    traces = ([Trace.join(each.traces) for each in found] for found in (sequences, expected))
    torch.testing.assert_close(*traces)


def test_the_cache_grows_under_running_sequences():
    rows, flat = both()
    draft = tiny.draft(rows, layers=1)
    requests = [Request(tiny.ids(3 + 9 * n, n, 4).tolist(), 20, PENALIZED) for n in range(4)]
    engine = tiny.engine(flat, draft, batch_size=4)
    sequences = []
    capacities = set()
    for request in requests:
        sequences.append(engine.submit(request))
        engine.step()
        engine.step()
        capacities.add(engine.runner.cache.capacity)
    list(engine.run())
    assert len(capacities) > 2
    assert outcome(sequences) == outcome(tiny.engine(rows, draft).generate(requests))


def test_the_check_of_a_machine_finds_tokens_that_lie_one_slot_off(monkeypatch):
    monkeypatch.setattr(decoding_checks, "PROMPT_LENGTHS", (3, 20, 1))
    arguments = torch.device("cpu"), torch.float32, True
    found = decoding_checks.decode_and_compare(*arguments)
    assert found.is_flat
    assert found.logit_gap < 1e-3

    monkeypatch.setattr(
        Sequence, "anchor_position", property(lambda each: len(each.ids) - 1 - bool(each.tokens))
    )
    assert decoding_checks.decode_and_compare(*arguments).logit_gap > decoding_checks.MOST_LOGIT_GAP


def test_a_long_context_makes_the_planner_choose_by_what_it_adds(monkeypatch):
    target = both()[1]
    monkeypatch.setitem(costs.LONG_CONTEXT, "cpu", 400)

    def seconds(width, propose, context):
        return 1 + context * (1e-3 * width + 0.5 * propose)

    found = costs.measure_context(target, seconds)
    assert (*found.target, found.draft) == pytest.approx((1e-3, 16e-3, 64e-3, 0.5))

    table = costs.CostTable((1, 64), (1.0, 1.01), 0.0, 1, context=found)
    widths = []
    for repeats in (5, 2000):
        sequence = Sequence(Request([1, 2, 3, 4, 1, 2, 4, 3] * repeats, 99), 99, [1])
        sequence.lookup = NgramLookup([*sequence.request.prompt, 1])
        widths.append(AdaptivePlanner(lambda _: table).plan([sequence], may_branch=True)[1])
    assert widths[0] > widths[1]

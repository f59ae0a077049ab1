"""An engine that serves: the prefix cache, chunked prefill, room on demand, and traces."""

import copy
import mmap
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference import admission, chunked, graphs, on_demand, prefix_cache, runner
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target import packing
from blockdraft.target.adapter import Target
from blockdraft.target.cache import FlatCache, lazy_zeros
from blockdraft.target.loading import load_target
from blockdraft.target.trace import Trace
from tests import families, tiny
from tests.inference import recording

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


def computed_tokens(engine, monkeypatch):
    """A list that gains the length of each chunk."""
    lengths = []
    run = engine.runner.run_chunk

    def noted(sequence, row, start, stop):
        lengths.append(stop - start)
        return run(sequence, row, start, stop)

    monkeypatch.setattr(engine.runner, "run_chunk", noted)
    return lengths


def scores_of(engine, request):
    sequence = engine.submit(request)
    scores = [each.lattice.scores for each in engine.run() if not each.finished]
    return sequence, scores


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_pays_for_its_new_tokens_and_a_new_draft_guesses_as_without_the_cache(
    kind, window, monkeypatch
):
    target = small(kind)
    prefixes = PrefixCache(PLENTY)
    (first,) = serving(target, prefixes, window=window).generate([Request(SYSTEM, 12)])
    request = Request([*first.ids, 3], 10, Sampling(1.0))
    engine = serving(target, prefixes, window=window, seed=1)
    computed = computed_tokens(engine, monkeypatch)
    ours, scores = scores_of(engine, request)
    assert computed == [2]
    assert ours.cached_tokens == len(first.ids) - 1

    expected, fresh = scores_of(serving(target, chunk=None, window=window, seed=1), request)
    assert (ours.tokens, ours.produced) == (expected.tokens, expected.produced)
    torch.testing.assert_close(scores, fresh, atol=1e-4, rtol=0)


def test_a_recurrent_target_resumes_near_a_prompts_end_and_where_prompts_have_parted():
    engine = serving(small("recurrent"), PrefixCache(PLENTY))
    prompts = [SYSTEM, [*SYSTEM[:-1], 4, 4], [*SYSTEM[:15], 4] * 2, [*SYSTEM[:15], 4, 4, 4]]
    answers = [engine.generate([Request(prompt, 3)])[0] for prompt in prompts]
    assert [each.cached_tokens for each in answers] == [0, 27, 0, 15]
    assert_as_plain_decoding(engine, answers)


def test_prompts_that_arrive_together_compute_their_shared_start_once(monkeypatch):
    engine = serving(small("rows"), PrefixCache(PLENTY))
    computed = computed_tokens(engine, monkeypatch)
    engine.generate([Request([*SYSTEM, n, n], 3) for n in range(4)])
    assert sum(computed) == len(SYSTEM) + 4 * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_can_be_aborted_and_its_retry_goes_on_from_there(kind):
    engine = serving(small(kind), PrefixCache(PLENTY))
    aborted = engine.submit(Request(SYSTEM, 5))
    assert engine.step() == engine.step() == []
    engine.abort(aborted)
    assert not engine.has_work
    (retry,) = engine.generate([aborted.request])
    assert retry.cached_tokens == 14
    assert_as_plain_decoding(engine, [retry])


def test_no_prefix_passes_to_another_salt_or_to_an_engine_with_other_taps():
    prefixes = PrefixCache(PLENTY)
    engine = serving(small("rows"), prefixes)
    requests = [Request(SYSTEM, 2, cache_salt=salt) for salt in (None, "a", "b", "a")]
    assert [engine.generate([each])[0].cached_tokens for each in requests] == [0, 0, 0, 29]
    plain = Engine(engine.target, prefix_cache=prefixes)
    assert [plain.generate(requests[:1])[0].cached_tokens for _ in range(2)] == [0, 29]


def test_a_long_prefill_stalls_neither_a_stream_nor_a_short_prompt_and_is_not_starved():
    engine = Engine(small("rows"), max_batch_size=3, prefill_chunk=5)
    stream = engine.submit(Request([1], 100))
    engine.step()
    long = engine.submit(Request(SYSTEM * 2, 1))
    shorts = []
    while not long.finished:
        if all(each.finished for each in shorts):
            shorts.append(engine.submit(Request([2, 3], 1)))
        assert stream in engine.step() + engine.step()
    assert 10 <= len(shorts) <= 13  # one after each of the long prompt's 12 chunks


@pytest.mark.parametrize("kind", ["rows", "flat"])
def test_answers_without_a_limit_run_side_by_side_in_a_cache_that_is_kept(kind, monkeypatch):
    """Memory holds no sequence of the context's 512 tokens."""
    engine = Engine(small(kind), max_batch_size=4, prefill_chunk=7)
    limit_memory(monkeypatch, engine, 300)
    caches = []
    for _ in range(3):
        for n in range(4):
            engine.submit(Request(SYSTEM[: 3 + n], 512, stops=lambda tokens: len(tokens) == 12))
        assert max(len(engine.step()) for _ in range(40)) == 4
        assert not engine.has_work
        caches.append(engine.runner.cache)
    assert caches[0] is caches[2]
    assert 0 < caches[0].rows * caches[0].capacity <= 300


def test_on_a_cpu_the_rows_of_a_long_context_take_memory_only_as_they_fill():
    target = tiny.target(tiny.model(max_position_embeddings=2**18))
    engine = Engine(target, max_batch_size=8, prefill_chunk=7)
    process = psutil.Process()
    before = process.memory_info().rss
    engine.generate([Request(SYSTEM, 2**18, stops=lambda tokens: len(tokens) == 3)] * 8)
    assert engine.runner.cache.nbytes() > 2**30
    assert process.memory_info().rss - before < 2**29


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux only")
def test_lazy_rows_take_small_pages_where_the_system_would_give_huge_ones(monkeypatch):
    def with_huge_pages(*args, **options):
        pages = allocate(*args, **options)
        pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    allocate = mmap.mmap
    monkeypatch.setattr(mmap, "mmap", with_huge_pages)
    process = psutil.Process()
    before = process.memory_info().rss
    rows = lazy_zeros((128, 2**21), torch.uint8)
    rows[:, 0] = 1
    assert process.memory_info().rss - before < rows.nbytes / 4


@pytest.mark.parametrize("prefix_bytes", [0, PLENTY])
@pytest.mark.parametrize("kind", ["rows", "recurrent", "flat"])
def test_answers_that_outgrow_the_memory_are_preempted_and_lose_nothing(
    kind, prefix_bytes, monkeypatch
):
    engine = serving(small(kind), PrefixCache(prefix_bytes), window=4)
    limit_memory(monkeypatch, engine, 80)
    sequences = [engine.submit(Request([n], 36, Sampling(1.0, seed=n))) for n in range(3)]
    preempted = {each for _ in engine.run() for each in engine.waiting if each.tokens}
    assert preempted
    assert sequences[0] not in preempted
    assert all(sum(each.produced) == 35 for each in sequences)
    assert_as_plain_decoding(engine, sequences)


def test_a_lone_answer_fills_the_memory_and_never_needs_two_flat_caches_past_it(monkeypatch):
    memory = 80  # slots
    engine = serving(small("flat"), PrefixCache(PLENTY))
    flat = engine.runner
    monkeypatch.setattr(flat, "slots_that_fit", lambda *_: memory - flat.cache.capacity)
    held_at_once = []
    resized = FlatCache.resized

    def noted(cache, rows, capacity):
        held_at_once.append(cache.capacity + capacity)
        return resized(cache, rows, capacity)

    monkeypatch.setattr(FlatCache, "resized", noted)
    answers = engine.generate([Request([1], 60, Sampling(1.0))])
    assert max(held_at_once) == memory
    assert len(answers[0].tokens) == 60
    assert_as_plain_decoding(engine, answers)


@pytest.mark.parametrize("kind", ["rows", "flat"])
def test_a_graphs_padding_spares_a_prompt_that_is_half_prefilled(kind, monkeypatch):
    """Five rows are padded to six."""
    target = copy.copy(small(kind))
    target.uses_graphs = True
    with recording.stand_in(monkeypatch) as captures:
        engine = serving(target, PrefixCache(PLENTY), rows=6)
        sequences = [engine.submit(Request([n], 40, Sampling(1.0, seed=n))) for n in range(5)]
        while not sequences[-1].tokens:
            engine.step()
        sequences.append(engine.submit(Request([4, *SYSTEM], 3, Sampling(1.0))))
        while not sequences[-1].finished:
            engine.step()
        assert not any(each.finished for each in sequences[:5])
        assert sum(each.graph.replays for each in captures) > 0
    engine.target = small(kind)
    assert_as_plain_decoding(engine, sequences)


def test_clients_that_take_turns_with_their_sampling_keep_their_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "KEPT_VARIANTS", 2)
    target = copy.copy(small("rows"))
    target.uses_graphs = True
    sequences = []
    counts = []
    with recording.stand_in(monkeypatch) as captures:
        engine = Engine(target, prefill_chunk=7)
        for temperature in (0, 1, 0, 1, 2, 1, 0):
            sequences += engine.generate([Request([1], 4, Sampling(temperature))])
            counts.append(len(captures) - 1)  # one is the pool's own
    assert counts == [1, 2, 2, 2, 3, 3, 4]
    expected = Engine(small("rows")).generate(each.request for each in sequences)
    assert [each.tokens for each in sequences] == [each.tokens for each in expected]


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_resumes_from_a_cached_prefix_as_transformers_would(name, tmp_path):
    model = families.publish(families.FAMILIES[name], tmp_path)
    target = load_target(str(tmp_path), "fp32")
    target.stop_ids = frozenset()
    engine = Engine(target, prefix_cache=PrefixCache(PLENTY), prefill_chunk=12)
    (first,) = engine.generate([Request(tiny.ids(20, 0, 200).tolist(), 2)])
    engine.generate([Request([1] * 12, 1)])  # it overwrites the row
    (second,) = engine.generate([Request([*first.ids, 5, 6], 4)])
    assert second.cached_tokens == len(first.ids) - 1
    with torch.no_grad():
        logits = model(torch.tensor([second.ids[:-1]]), use_cache=False).logits
    assert second.tokens == logits[0, -4:].argmax(dim=-1).tolist()

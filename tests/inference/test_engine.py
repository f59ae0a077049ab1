from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import InputError
from blockdraft.config import Sampling
from blockdraft.draft.config import MarkovConfig
from blockdraft.inference.costs import CostTable
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import AdaptivePlanner, ChainPlanner, FixedTreePlanner
from blockdraft.inference.proposer import Proposal
from blockdraft.inference.sequence import Request
from tests import tiny

PROMPT = tiny.ids(6).tolist()
FAMILIES = ["llama", "mistral", "gpt2", "qwen3_5_text"]
DRAFTS = [
    {"architecture": "dflash2"},
    {"architecture": "dspark"},
    {"architecture": "dspark", "sample_from_anchor": False, "head": MarkovConfig(4, "gated", None)},
    {"architecture": "dspark", "own_lm_head": True, "draft_vocab_size": 3, "windows": (3, 3)},
]


def sloped_costs(sampling):
    return CostTable((1, 8, 32), (1.0, 1.2, 3.0), 0.1, 4)


@cache
def few_tokens(family="llama", limit=512, end=4):
    """With so few tokens, a random draft is right often enough to exercise every rollback."""
    sizes = {"vocab_size": 5, "max_position_embeddings": limit, "initializer_range": 0.1}
    window = {"sliding_window": 3} if family == "mistral" else {}
    return tiny.target(tiny.model(family, eos_token_id=end, **sizes, **window).double())


def tokens_of(sequences):
    return [sequence.tokens for sequence in sequences]


planners = st.one_of(
    st.builds(ChainPlanner),
    st.builds(FixedTreePlanner, st.integers(1, 20), st.booleans()),
    st.builds(AdaptivePlanner, st.just(sloped_costs), st.booleans()),
)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.7, 1.5]),
    top_p=st.sampled_from([1, 0.95]),
    min_p=st.sampled_from([0, 0.3]),
    repetition_penalty=st.sampled_from([1, 1.7]),
    draft_temperature=st.sampled_from([None, 0, 3]),
    seed=st.integers(0, 2**63 - 1),
)


@given(
    family=st.sampled_from(FAMILIES),
    draft_seed=st.integers(0, 99),
    planner=planners,
    block_size=st.integers(2, 6),
    kind=st.sampled_from(DRAFTS),
    batch_size=st.integers(1, 4),
    asked=st.lists(
        st.tuples(st.integers(1, 9), st.integers(1, 14), samplings), min_size=1, max_size=5
    ),
)
def test_same_seed_gives_same_tokens_with_any_draft_tree_and_batch(
    family, draft_seed, planner, block_size, kind, batch_size, asked
):
    """Some answers meet an end token, some a stop, and some the context limit of 16."""
    target = few_tokens(family, 16)
    requests = [
        Request(tiny.ids(length, limit, 4).tolist(), limit, sampling, lambda t: t[-3:] == [1, 2, 0])
        for length, limit, sampling in asked
    ]
    draft = tiny.draft(target, draft_seed, block_size=block_size, **kind)
    plain = Engine(target).generate(requests)
    ours = tiny.engine(target, draft, planner, batch_size).generate(requests)
    assert tokens_of(ours) == tokens_of(plain)
    assert all(sum(answer.produced) == len(answer.tokens) - 1 for answer in ours)
    assert all(len(answer.request.prompt) + len(answer.tokens) <= 16 for answer in ours)
    assert all(count == 1 for answer in plain for count in answer.produced)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("llama", "dflash2"), ("llama", "dspark"), ("qwen3_5_text", "dflash2")],
)
@pytest.mark.parametrize(
    "make_planner",
    [ChainPlanner, lambda: FixedTreePlanner(6), lambda: AdaptivePlanner(sloped_costs)],
    ids=["chain", "fixed", "adaptive"],
)
def test_requests_that_join_in_mid_decoding_get_the_tokens_that_they_get_alone(
    family, architecture, make_planner
):
    """Later ones are longer, so the caches grow under the running ones. One is aborted."""
    target = few_tokens(family, end=None)
    draft = tiny.draft(target, architecture=architecture)
    samplings = [
        Sampling(),
        Sampling(0.7, seed=1),
        Sampling(1.0, seed=2),
        Sampling(1.5, top_k=3, repetition_penalty=1.4, seed=3),
        Sampling(1.0, verify="rejection", seed=4),
        Sampling(0.7, seed=5),
        Sampling(0.9, 0.9, verify="tokenwise", seed=6),
        Sampling(repetition_penalty=1.7),
    ]
    requests = [
        Request(tiny.ids(3 + 2 * n, n, 5).tolist(), 40 + 7 * n, sampling)
        for n, sampling in enumerate(samplings)
    ]
    engine = tiny.engine(target, draft, make_planner(), batch_size=5)
    sequences = []
    for request in requests:
        sequences.append(engine.submit(request))
        widest = max(len(engine.step()) for _ in range(3))
        if len(sequences) == 5:
            assert widest == 5
            aborted = sequences[2]
            engine.abort(aborted)
            tokens_at_abort = list(aborted.tokens)
    while engine.has_work:
        engine.step()

    alone = [tiny.engine(target, draft, make_planner()).generate([each])[0] for each in requests]
    assert aborted.finish_reason == "abort"
    assert 1 < len(aborted.tokens) < aborted.request.max_new_tokens
    assert aborted.tokens == tokens_at_abort == alone[2].tokens[: len(tokens_at_abort)]
    del sequences[2], alone[2]
    assert tokens_of(sequences) == tokens_of(alone)
    assert [each.finish_reason for each in sequences] == ["length"] * 7
    assert max(count for each in sequences for count in each.produced) > 1


def test_a_waiting_request_can_be_aborted_and_an_idle_engine_frees_its_cache():
    engine = Engine(few_tokens(end=None))
    first, second = (engine.submit(Request([1, 2], 9)) for _ in range(2))
    assert engine.step() == [first]
    engine.abort(second)
    assert engine.step() == [first]
    engine.abort(first)
    assert (second.tokens, len(first.tokens)) == ([], 2)
    assert engine.step() == []
    assert engine.runner.cache.rows == 0


def test_a_long_request_waits_until_the_running_ones_leave_it_memory(monkeypatch):
    target = few_tokens(end=None)
    monkeypatch.setattr(target, "rows_that_fit", lambda capacity, _: 100 // capacity)
    requests = [Request([n, 1], 6 + n, Sampling(1.0, seed=n)) for n in range(3)]
    requests.append(Request(tiny.ids(40, 0, 5).tolist(), 5))
    engine = Engine(target, max_batch_size=4)
    sequences = [engine.submit(request) for request in requests[:3]]
    engine.step()
    sequences.append(engine.submit(requests[3]))
    while engine.has_work:
        assert engine.runner.cache.rows * engine.runner.cache.capacity <= 100
        engine.step()
    assert tokens_of(sequences) == tokens_of(Engine(target).generate(requests))


@pytest.mark.parametrize("request_", [Request([], 4), Request([1] * 16, 4), Request([1], 0)])
def test_a_request_that_cannot_be_answered_is_refused_when_it_is_submitted(request_):
    engine = Engine(few_tokens(limit=16))
    with pytest.raises(InputError, match="1 to 15 tokens"):
        engine.submit(request_)
    assert not engine.has_work


def test_a_batch_accepts_as_much_as_each_prompt_alone():
    target = few_tokens()
    draft = tiny.draft(target)
    requests = [
        Request(tiny.ids(n, n, 4).tolist(), 5 + n, Sampling(1.0, seed=n)) for n in range(1, 20)
    ]
    alone = [each.produced for each in tiny.engine(target, draft).generate(requests)]
    batched = [each.produced for each in tiny.engine(target, draft, None, 5).generate(requests)]
    assert batched == alone
    assert max(map(max, filter(None, alone))) > 1


@pytest.mark.parametrize("nodes", [None, 6])
def test_a_recurrent_target_rolls_back_to_any_token_of_a_chain(nodes):
    model = tiny.model("qwen3_5_text", vocab_size=3, initializer_range=0.1).double()
    target = tiny.target(model)
    engine = tiny.engine(target, tiny.draft(target), nodes and FixedTreePlanner(nodes), 3)
    requests = [
        Request(tiny.ids(n, n, 3).tolist(), 20 + 5 * n, Sampling(1.0, seed=n)) for n in range(1, 6)
    ]
    answers = engine.generate(requests)
    assert tokens_of(answers) == tokens_of(Engine(target).generate(requests))
    assert {1, 2, 3, 4} <= {count for answer in answers for count in answer.produced}


class PerfectProposer:
    """It knows the text, and needs no network."""

    taps = ()
    guesses = 7
    bytes_per_token = 0
    window = None

    def __init__(self, text):
        self.text = torch.tensor(text)

    def observe(self, features, span, cache):
        pass

    def propose(self, tokens, anchors, max_guesses, span, cache):
        right = self.text[anchors[:, None] + 1 + torch.arange(self.guesses)]
        scores = torch.zeros(*right.shape, 1, 1)
        return Proposal(right[..., None], scores, torch.full(right.shape, -99.0))


@cache
def target_and_answer():
    model = tiny.model()
    return tiny.target(model), tiny.reference_answer(model, PROMPT, 40)


@given(
    limit=st.integers(1, 20),
    stop_slot=st.none() | st.integers(1, 12),
    by_end_token=st.booleans(),
    nodes=st.sampled_from([None, 8]),
)
def test_a_perfect_proposer_stops_exactly_where_plain_decoding_does(
    limit, stop_slot, by_end_token, nodes
):
    target, endless = target_and_answer()
    is_token = stop_slot and by_end_token and endless[stop_slot] not in endless[:stop_slot]
    target.stop_ids = frozenset([endless[stop_slot]] if is_token else [])
    stops = None if is_token else lambda tokens: len(tokens) - 1 == stop_slot
    planner = nodes and FixedTreePlanner(nodes, uses_lookup=False)
    engine = Engine(target, PerfectProposer(PROMPT + endless), planner)
    (answer,) = engine.generate([Request(PROMPT, limit, stops=stops)])
    verified = min(limit - 1, stop_slot or limit)
    assert answer.tokens == endless[: verified + 1]
    assert answer.produced == [min(8, verified - done) for done in range(0, verified, 8)]
    assert answer.finish_reason == ("stop" if verified == stop_slot else "length")


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_200_greedy_tokens_in_fp64_equal_transformers_generate(penalty):
    model = tiny.model(vocab_size=40, initializer_range=0.1).double()
    model.generation_config.repetition_penalty = penalty
    target = tiny.target(model)
    prompt = tiny.ids(6, 0, 40).tolist()
    engine = tiny.models(target, tiny.draft(target)).tree_engine()
    (answer,) = engine.generate([Request(prompt, 200, Sampling(repetition_penalty=penalty))])
    assert answer.tokens == tiny.reference_answer(model, prompt, 200)


def test_an_answer_ends_at_the_context_limit():
    model = tiny.model("gpt2", max_position_embeddings=16)
    target = tiny.target(model)
    requests = [Request(PROMPT, 100), Request(PROMPT[:1], 100)]
    answers = tiny.engine(target, tiny.draft(target), batch_size=2).generate(requests)
    assert answers[0].tokens == tiny.reference_answer(model, PROMPT, 10)
    assert answers[1].tokens == tiny.reference_answer(model, PROMPT[:1], 15)


def test_a_useless_draft_is_turned_off_and_the_lookup_goes_on():
    """The target falls into a loop, which the lookup follows past the draft's block."""
    target = tiny.target(tiny.model(initializer_range=0.05))
    planner = AdaptivePlanner(lambda sampling: CostTable((1, 32), (1.0, 2.0), 0.5, 4))
    engine = tiny.engine(target, tiny.draft(target), planner)
    blind = Sampling(5.0, draft_temperature=0)  # known noise would make any draft useful
    engine.submit(Request(PROMPT, 300, blind))
    drafted = [sequence.lattice is not None for sequence in engine.run()]
    assert drafted[0]
    assert 0 < sum(drafted[-100:]) < 10
    (answer,) = engine.generate([Request(PROMPT, 400)])
    assert max(answer.produced) > 4

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference.costs import Costs
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.planner import Planner
from blockdraft.inference.rules import Coupled
from tests import tiny

GREEDY = Coupled(Sampling())
PROMPT = tiny.ids(6).tolist()
SLOPED = Costs((1, 8, 32), (1.0, 1.2, 3.0), 0.1, 4)


@cache
def few_tokens(family="llama", limit=512):
    """With so few tokens, a random draft is right often enough to exercise every rollback."""
    sizes = {"vocab_size": 5, "max_position_embeddings": limit, "initializer_range": 0.1}
    window = {"sliding_window": 3} if family == "mistral" else {}
    return tiny.target(tiny.model(family, eos_token_id=4, **sizes, **window).double())


planners = st.none() | st.builds(
    Planner, nodes=st.none() | st.integers(1, 20), copying=st.booleans(), costs=st.just(SLOPED)
)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.7, 1.5]),
    top_p=st.sampled_from([1, 0.95]),
    min_p=st.sampled_from([0, 0.3]),
    repetition_penalty=st.sampled_from([1, 1.7]),
    draft_temperature=st.sampled_from([None, 0, 3]),
)


@given(
    family=st.sampled_from(["llama", "mistral", "gpt2", "qwen3_5_text"]),
    seed=st.integers(0, 2**63 - 1),
    sampling=samplings,
    planner=planners,
    block_size=st.integers(2, 6),
    batch_size=st.integers(1, 4),
    lengths=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 14)), min_size=1, max_size=5),
)
def test_same_seed_gives_same_tokens_with_any_draft_tree_and_batch(
    family, seed, sampling, planner, block_size, batch_size, lengths
):
    """Some answers meet an end token, some a stop, and some the context limit of 16."""
    target, rule = few_tokens(family, 16), Coupled(sampling)
    requests = [
        Request(tiny.ids(p, n, 4).tolist(), n, seed + n, lambda tokens: tokens[-3:] == [1, 2, 0])
        for p, n in lengths
    ]
    draft = tiny.draft(target, seed % 100, block_size=block_size)
    plain = Decoder(target, rule).answers(requests)
    ours = Decoder(target, rule, draft, planner).answers(requests, batch_size)
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in plain]
    assert all(sum(answer.produced) == len(answer.tokens) - 1 for answer in ours)
    assert all(len(answer.request.prompt) + len(answer.tokens) <= 16 for answer in ours)
    assert all(count == 1 for answer in plain for count in answer.produced)


def test_a_batch_accepts_as_much_as_each_prompt_alone():
    target = few_tokens()
    decoder = Decoder(target, Coupled(Sampling(1.0)), tiny.draft(target))
    requests = [Request(tiny.ids(n, n, 4).tolist(), 5 + n, n) for n in range(1, 20)]
    alone, batched = ([a.produced for a in decoder.answers(requests, size)] for size in (1, 5))
    assert batched == alone
    assert max(map(max, filter(None, alone))) > 1


def with_a_perfect_draft(decoder, request, endless):
    """Each update's lattice is swapped for one that is sure of the right tokens."""
    for answer in decoder.updates([request]):
        right = np.array(endless[len(answer.tokens) :][:7])[:, None]
        zeros = np.zeros((7, 1))
        answer.lattice = Lattice(right, zeros[:, None], zeros[:, 0] - 99, zeros, Sampling())
    return answer


@pytest.mark.parametrize("nodes", [None, 6])
def test_a_recurrent_target_rolls_back_to_any_token_of_a_chain(nodes):
    model = tiny.model("qwen3_5_text", vocab_size=3, initializer_range=0.1).double()
    target, rule = tiny.target(model), Coupled(Sampling(1.0))
    decoder = Decoder(target, rule, tiny.draft(target), nodes and Planner(nodes=nodes))
    requests = [Request(tiny.ids(n, n, 3).tolist(), 20 + 5 * n, n) for n in range(1, 6)]
    answers, plain = decoder.answers(requests, 3), Decoder(target, rule).answers(requests)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]
    assert {1, 2, 3, 4} <= {count for answer in answers for count in answer.produced}


@given(
    limit=st.integers(1, 20),
    stop_slot=st.none() | st.integers(1, 12),
    by_end_token=st.booleans(),
    nodes=st.sampled_from([None, 8]),
)
def test_a_perfect_draft_stops_exactly_where_plain_decoding_does(
    limit, stop_slot, by_end_token, nodes
):
    target, endless = perfect_pair()
    is_token = stop_slot and by_end_token and endless[stop_slot] not in endless[:stop_slot]
    target.stop_ids = frozenset([endless[stop_slot]] if is_token else [])
    stops = None if is_token else lambda tokens: len(tokens) - 1 == stop_slot
    planner = nodes and Planner(nodes=nodes, copying=False)
    decoder = Decoder(target, GREEDY, tiny.draft(target, block_size=8), planner)
    answer = with_a_perfect_draft(decoder, Request(PROMPT, limit, stops=stops), endless)
    verified = min(limit - 1, stop_slot or limit)
    assert answer.tokens == endless[: verified + 1]
    assert answer.produced == [min(8, verified - done) for done in range(0, verified, 8)]
    assert answer.ended == (verified == stop_slot)


@cache
def perfect_pair():
    model = tiny.model()
    return tiny.target(model), tiny.reference_answer(model, PROMPT, 40)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_200_greedy_tokens_in_fp64_equal_transformers_generate(penalty):
    model = tiny.model(vocab_size=40, initializer_range=0.1).double()
    model.generation_config.repetition_penalty = penalty
    target, prompt = tiny.target(model), tiny.ids(6, 0, 40).tolist()
    rule = Coupled(Sampling(repetition_penalty=penalty))
    (answer,) = Decoder(target, rule, tiny.draft(target), Planner()).answers([Request(prompt, 200)])
    assert answer.tokens == tiny.reference_answer(model, prompt, 200)


def test_an_answer_ends_at_the_context_limit():
    model = tiny.model("gpt2", max_position_embeddings=16)
    target = tiny.target(model)
    requests = [Request(PROMPT, 100), Request(PROMPT[:1], 100)]
    answers = Decoder(target, GREEDY, tiny.draft(target)).answers(requests, 2)
    assert answers[0].tokens == tiny.reference_answer(model, PROMPT, 10)
    assert answers[1].tokens == tiny.reference_answer(model, PROMPT[:1], 15)


def test_a_useless_draft_is_turned_off_and_copying_goes_on():
    """The target falls into a loop, which copying follows past the draft's block."""
    target = tiny.target(tiny.model(initializer_range=0.05))
    planner = Planner(costs=Costs((1, 32), (1.0, 2.0), 0.5, 4))
    decoder = Decoder(target, GREEDY, tiny.draft(target), planner)
    blind = Coupled(Sampling(5.0, draft_temperature=0))  # known noise would make any draft useful
    drafted, noisy = [], Decoder(target, blind, decoder.draft, planner)
    for answer in noisy.updates([Request(PROMPT, 300)]):
        drafted.append(answer.lattice is not None)
    assert drafted[0]
    assert 0 < sum(drafted[-100:]) < 10
    (answer,) = decoder.answers([Request(PROMPT, 400)])
    assert max(answer.produced) > 4

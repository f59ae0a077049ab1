from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import Sampling
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.rules import Coupled
from tests import tiny

GREEDY = Coupled(Sampling())
PROMPT = tiny.ids(6).tolist()


@cache
def few_tokens():
    """With so few tokens, a random draft is right often enough to exercise every rollback."""
    return tiny.target(tiny.model(vocab_size=5, eos_token_id=4, initializer_range=0.1).double())


@given(
    seed=st.integers(0, 2**63 - 1),
    temperature=st.sampled_from([0.0, 0.7, 1.5]),
    block_size=st.integers(2, 6),
    batch_size=st.integers(1, 4),
    lengths=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 14)), min_size=1, max_size=5),
)
def test_same_seed_gives_same_tokens_with_any_draft_and_batch(
    seed, temperature, block_size, batch_size, lengths
):
    target, rule = few_tokens(), Coupled(Sampling(temperature, top_p=0.95))
    requests = [Request(tiny.ids(p, n, 4).tolist(), n, seed) for p, n in lengths]
    draft = tiny.draft(target, seed % 100, block_size=block_size)
    plain = Decoder(target, rule).answers(requests)
    ours = Decoder(target, rule, draft).answers(requests, batch_size)
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in plain]
    assert all(sum(answer.produced) == len(answer.tokens) - 1 for answer in ours)
    assert all(count == 1 for answer in plain for count in answer.produced)


def test_a_batch_accepts_as_much_as_each_prompt_alone():
    target = few_tokens()
    decoder = Decoder(target, Coupled(Sampling(1.0)), tiny.draft(target))
    requests = [Request(tiny.ids(n, n, 4).tolist(), 5 + n, n) for n in range(1, 20)]
    alone, batched = ([a.produced for a in decoder.answers(requests, size)] for size in (1, 5))
    assert batched == alone
    assert max(map(max, filter(None, alone))) > 1


@dataclass(frozen=True)
class Perfect(Coupled):
    """Guesses a known answer, one prompt at a time."""

    answer: list = field(default_factory=list)
    emitted: list = field(default_factory=list)
    slots: list = field(default_factory=list)

    def guess(self, logits, candidates, keys):
        if candidates is None:
            self.slots.clear()
            return logits.argmax(dim=-1)
        self.slots.append(self.answer[len(self.emitted) + len(self.slots)])
        candidates[:, 0] = self.slots[-1]
        return torch.zeros(1, dtype=torch.long)


@pytest.mark.parametrize("limit", [1, 7, 8, 9, 20])
@pytest.mark.parametrize("stop_slot", [None, 3])
def test_a_perfect_draft_stops_exactly_where_plain_decoding_does(limit, stop_slot):
    model = tiny.model()
    endless = tiny.reference_answer(model, PROMPT, 40)
    if stop_slot:
        model.generation_config.eos_token_id = [tiny.END, endless[stop_slot]]
    target, rule = tiny.target(model), Perfect(Sampling(), endless)

    def stream(answer):
        rule.emitted.extend(answer.tokens[len(rule.emitted) :])

    decoder = Decoder(target, rule, tiny.draft(target, block_size=8), on_tokens=stream)
    (answer,) = decoder.answers([Request(PROMPT, limit)])
    assert answer.tokens == rule.emitted == tiny.reference_answer(model, PROMPT, limit)
    verified = min(limit - 1, stop_slot or limit)
    assert answer.produced == [min(8, verified - done) for done in range(0, verified, 8)]
    assert answer.ended == (verified == stop_slot)


def test_200_greedy_tokens_in_fp64_equal_transformers_generate():
    model = tiny.model().double()
    target = tiny.target(model)
    (answer,) = Decoder(target, GREEDY, tiny.draft(target)).answers([Request(PROMPT, 200)])
    assert answer.tokens == tiny.reference_answer(model, PROMPT, 200)


def test_an_answer_ends_at_the_context_limit():
    model = tiny.model("gpt2", max_position_embeddings=16)
    target = tiny.target(model)
    requests = [Request(PROMPT, 100), Request(PROMPT[:1], 100)]
    answers = Decoder(target, GREEDY, tiny.draft(target)).answers(requests, 2)
    assert answers[0].tokens == tiny.reference_answer(model, PROMPT, 10)
    assert answers[1].tokens == tiny.reference_answer(model, PROMPT[:1], 15)

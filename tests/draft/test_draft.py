"""Training must see exactly what decoding sees: no more, and no less."""

from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from torch import nn

from blockdraft.data.batches import Anchored, collate
from blockdraft.data.domains import Mixture
from blockdraft.data.shards import Sample
from blockdraft.draft.roles import Role
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target.cache import KVCache, Span
from blockdraft.train.state import Recipe
from tests import tiny

ANCHORS = torch.tensor([3, 4, 5, 11])
SHAPES = {
    "dflash": {"architecture": "dflash"},
    "dflash2": {},
    "sliding": {"windows": (3, None), "is_causal": None},
}


@pytest.fixture(params=SHAPES)
def student(request):
    student = tiny.shaken(tiny.student(tiny.target(), **SHAPES[request.param]))
    student.feature_scale.uniform_(0.01, 0.2)
    return student.requires_grad_(False)


def batch_of(student, sample, folder, anchors=ANCHORS):
    return collate([Anchored(sample, anchors)], tiny.features(student, folder), 3)


def training_states(student, batch):
    context = student.draft.context(batch.features * student.feature_scale)
    return student.draft(student.target.embedding, batch.anchor_tokens, batch.anchors, context)


def training_logits(student, batch):
    return training_states(student, batch)[0] @ student.target.lm_head_weight.T


def proposer_at(student, features, anchor):
    """The saved draft as the loop holds it, with rejected tokens' features past the anchor."""
    draft = student.folded(dict(student.named_parameters())).requires_grad_(False)
    proposer = DraftProposer(draft, student.target)
    cache = KVCache(1, 32)
    seen = torch.cat([features[:, :anchor].float(), torch.randn(1, 3, features.shape[2])], dim=1)
    proposer.observe(seen, Span.at(0, [0], anchor + 3, seen.device), cache)
    span = Span.at(0, [anchor], 4, seen.device)
    return proposer, (torch.tensor([anchor]), torch.tensor([3]), span, cache)


def test_training_and_decoding_give_the_same_logits(student, tmp_path):
    sample = tiny.sample(3, 13)
    batch = batch_of(student, sample, tmp_path)
    for anchor, expected in zip(ANCHORS.tolist(), training_logits(student, batch), strict=True):
        proposer, place = proposer_at(student, batch.features, anchor)
        hidden = proposer.states(sample.ids[anchor][None], *place)
        torch.testing.assert_close(
            student.target.lm_head(hidden)[0], expected, atol=1e-4, rtol=1e-4
        )


def test_a_block_does_not_see_features_from_its_anchor_on(student, tmp_path):
    batch = batch_of(student, tiny.sample(3, 13), tmp_path)
    noisy = batch.features.clone()
    noisy[:, 4:].normal_()
    before = training_logits(student, batch)
    after = training_logits(student, batch._replace(features=noisy))
    assert torch.equal(before[:2], after[:2])
    assert not torch.allclose(before[2], after[2], atol=1e-3)


def test_a_block_does_not_see_tokens_after_its_anchor_or_other_blocks(student, tmp_path):
    sample = tiny.sample(3, 13)
    other = replace(sample, ids=torch.cat([sample.ids[:5], tiny.ids(11, seed=1)]))
    before, after = (
        training_logits(student, batch_of(student, each, tmp_path)) for each in (sample, other)
    )
    assert torch.equal(before[:2], after[:2])
    assert not torch.allclose(before[2], after[2], atol=1e-3)
    alone = training_logits(student, batch_of(student, sample, tmp_path, ANCHORS[1:2]))
    torch.testing.assert_close(alone[0], before[1], atol=1e-4, rtol=1e-4)


def test_in_training_the_selector_sees_only_the_token_before_each_slot(tmp_path):
    student, sample = tiny.shaken(tiny.student(tiny.target())), tiny.sample(3, 13)
    batch = batch_of(student, sample, tmp_path, torch.tensor([5]))
    assert batch.previous.flatten().tolist() == sample.ids[5:8].tolist()
    changed = batch.previous.clone()
    changed[..., 1] += 1
    for slot, sees_it in enumerate([False, True, False]):
        only = batch._replace(trained=(torch.arange(3) == slot).expand(1, 1, 3))
        assert (student(only)[0] != student(only._replace(previous=changed))[0]) == sees_it


def test_in_decoding_the_selector_scores_as_in_training_after_any_candidate(tmp_path):
    student, sample = tiny.shaken(tiny.student(tiny.target())), tiny.sample(3, 13)
    batch = batch_of(student, sample, tmp_path, torch.tensor([5]))
    proposer, place = proposer_at(student, batch.features, 5)
    proposal = proposer.propose(sample.ids[5:6], *place)
    candidates = proposal.candidates[0]
    previous = torch.cat([sample.ids[5:6], candidates[:-1, 2]])
    queries = student.draft.head.queries(training_states(student, batch)[0, 0], previous)
    scores = (student.draft.head.keys(candidates) * queries[:, None]).sum(dim=-1)
    logits = training_logits(student, batch)[0].gather(-1, candidates)
    torch.testing.assert_close(proposal.scores[0, :, 2], logits + scores, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(proposal.scores[0, :, -1], logits, atol=1e-3, rtol=1e-4)


def test_a_cast_to_bf16_leaves_the_rotary_frequencies_whole():
    target, position = tiny.target(), torch.tensor([[30_000]])
    cast = tiny.draft(target).bfloat16().float().rotary(position)
    assert all(map(torch.equal, cast, tiny.draft(target).rotary(position)))


class Bigram(nn.Module):
    """Another head: a bias from the token before, whatever the slot's state."""

    NAME = "bigram"
    ROLES: ClassVar = {"before": Role.QUERY_CODEBOOK, "after": Role.KEY_CODEBOOK}

    def __init__(self, config):
        super().__init__()
        self.before = nn.Embedding(config.vocab_size, config.head.rank)
        self.after = nn.Embedding(config.vocab_size, config.head.rank)

    def queries(self, hidden, previous):
        return self.before(previous)

    def keys(self, tokens):
        return self.after(tokens)


def test_a_new_head_trains_validates_and_decodes_with_no_other_change(monkeypatch, tmp_path):
    monkeypatch.setattr("blockdraft.draft.network.make_head", Bigram)
    model = tiny.model(tie_word_embeddings=True)
    target = tiny.target(model)
    prompt = tiny.ids(5).tolist()
    answer = tiny.reference_answer(model, prompt, 30)
    samples = [Sample(torch.tensor(prompt + answer), 5)]
    trainer = tiny.trainer(target, samples, Recipe(1, 30, 0.01, tiny.VOCABULARY, 0), tmp_path, 60)
    for _ in range(60):
        trainer.step(Mixture([samples]))
    draft = trainer.student.folded(trainer.backend.weights).requires_grad_(False)
    assert draft.bigram.after.weight.any()
    (decoded,) = tiny.engine(target, draft).generate([Request(prompt, 30)])
    assert decoded.tokens == answer
    assert 29 / len(decoded.produced) == trainer.validate(samples) > 2

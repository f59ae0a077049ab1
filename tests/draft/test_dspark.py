"""DSpark's heads, and drafts with tables of their own, from training to decoding.

tests/formats holds the same arithmetic against speculators' model.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from blockdraft.data.batches import Anchored, collate
from blockdraft.data.domains import Mixture
from blockdraft.data.shards import Sample
from blockdraft.draft.config import MarkovConfig
from blockdraft.inference.costs import CostTable
from blockdraft.inference.planner import AdaptivePlanner
from blockdraft.inference.proposer import DraftProposer, Lattice
from blockdraft.inference.sequence import GREEDY, Request, Sequence
from blockdraft.train.initialization import initialize
from blockdraft.train.state import Recipe
from blockdraft.train.student import Student
from tests import tiny

OWN_TABLES = {"own_embedding": True, "own_mask": True, "own_lm_head": True, "draft_vocab_size": 99}
SHAPES = {
    "vanilla": {},
    "gated, slots as in dflash": {"head": MarkovConfig(8, "gated"), "sample_from_anchor": False},
    "rnn, own tables": {"head": MarkovConfig(8, "rnn", "hidden"), **OWN_TABLES},
}


def dspark(target, shape):
    return tiny.draft(target, architecture="dspark", **SHAPES[shape])


def logits_after(draft, target, hidden, previous):
    """Over all rows of the draft's LM head, as training has them."""
    lm_head = draft.lm_head or target.lm_head
    return lm_head(hidden) + draft.head.queries(hidden, previous) @ draft.head.markov_w2.weight.T


@pytest.mark.parametrize("shape", SHAPES)
def test_the_greedy_chain_is_the_best_of_all_tokens_after_the_guess_before(shape):
    target = tiny.target()
    draft = dspark(target, shape)
    guesses = draft.config.guesses
    hidden = 0.1 * torch.randn(20, guesses, 32, generator=torch.Generator().manual_seed(0))
    anchors = tiny.ids(20)
    proposal = DraftProposer(draft, target).score(anchors, hidden)

    chains = []
    confidences = []
    for row in range(len(anchors)):
        lattice = proposal.lattice(row, np.zeros(proposal.candidates.shape[1:]), GREEDY)
        indices = lattice.chain()
        chains.append([lattice.candidates[slot][index] for slot, index in enumerate(indices)])
        confidences.append(proposal.confidence[row, range(guesses), [0, *indices[:-1]]])
    chains = torch.tensor(chains)
    previous = torch.cat([anchors[:, None], chains[:, :-1]], dim=1)
    best_rows = logits_after(draft, target, hidden, previous).argmax(dim=-1)
    assert torch.equal(chains, draft.tokens_of(best_rows))
    torch.testing.assert_close(torch.stack(confidences), draft.confidence(hidden, previous))
    # The head matters: it lifts tokens that the plain logits would not have named.
    plain_best = (draft.lm_head or target.lm_head)(hidden).topk(16).indices
    assert (plain_best != best_rows[..., None]).all(dim=-1).any()


def test_a_sure_confidence_head_makes_the_tree_larger_and_changes_no_chain():
    candidates = np.arange(12).reshape(6, 2)
    scores = np.tile([0.5, 0.0], (6, 3, 1))
    widths = []
    for log_odds in (-6.0, None, 8.0):
        confidence = None if log_odds is None else np.full((6, 2), log_odds)
        sequence = Sequence(Request([1], 20), 20)
        sequence.extend([2], stop_ids=frozenset())
        noise = np.zeros((6, 2))
        sequence.lattice = Lattice(candidates, scores, np.full(6, -1.0), noise, GREEDY, confidence)
        assert sequence.lattice.chain() == [0] * 6
        planner = AdaptivePlanner(lambda _: CostTable((1, 32), (1.0, 2.5), 0.0, 7), False)
        (tree,), _ = planner.plan([sequence], may_branch=True)
        widths.append(len(tree.tokens))
    assert widths[0] < widths[1] < widths[2]


@pytest.mark.parametrize("shape", ["vanilla", "gated, slots as in dflash"])
def test_a_dspark_draft_learns_an_answer_and_how_sure_to_be(shape, tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    target = tiny.target(model)
    prompt = tiny.ids(5).tolist()
    answer = tiny.reference_answer(model, prompt, 30)
    samples = [Sample(torch.tensor(prompt + answer), 5)]
    config = tiny.config(target, "dspark", **SHAPES[shape])
    recipe = Recipe(1, 30, 0.01, tiny.VOCABULARY, 0)
    trainer = tiny.trainer(target, samples, recipe, tmp_path, 60, config)
    batch = collate([Anchored.everywhere(samples[0])], trainer.features, config.guesses)

    def folded():
        return trainer.student.folded(trainer.backend.weights).requires_grad_(False)

    def confidences(draft):
        context = draft.context(batch.features.float())
        states = draft(target.embedding, batch.anchor_tokens, batch.anchors, context)
        return draft.confidence(states, batch.previous).sigmoid()[batch.trained]

    for _ in range(60):
        trainer.step(Mixture([samples]))
    # Its guesses are now the teacher's first choices, so it should give their probabilities.
    teachers = (2 * batch.top_logits).softmax(dim=-1)[..., 0][batch.trained]
    assert (confidences(folded()) - teachers).square().mean() < teachers.var() / 2
    (decoded,) = tiny.engine(target, folded()).generate([Request(prompt, 30)])
    assert decoded.tokens == answer
    assert 29 / len(decoded.produced) == trainer.validate(samples) > 3


@pytest.mark.parametrize("shape", SHAPES)
def test_a_student_starts_as_its_draft_and_comes_back_from_a_checkpoint(shape, tmp_path):
    target = tiny.target()
    start = dspark(target, shape)
    samples = [tiny.sample(3, 40)]
    student = Student(start.config, target, 30, in_bf16=False)
    features = tiny.features(student, tmp_path)
    initialize(student, samples, features, start)
    assert (start.rows_of(student.shortlist) >= 0).all()
    restored = Student(start.config, target, 30, in_bf16=False)
    restored.restore(dict(student.named_parameters()) | student.aids())

    batch = collate([Anchored.everywhere(samples[0])], features, start.config.guesses)
    batch = batch._replace(top_ids=student.shortlist[batch.top_ids % 30])
    context = start.context(batch.features.float())
    states = start(target.embedding, batch.anchor_tokens, batch.anchors, context)
    listed = logits_after(start, target, states, batch.previous)[
        ..., start.rows_of(student.shortlist)
    ]
    labels = torch.searchsorted(student.shortlist, batch.top_ids)
    by_slot = listed.log_softmax(-1).gather(-1, labels) * (2 * batch.top_logits).softmax(-1)
    expected = -(by_slot.sum(-1) * batch.trained * student.slot_weights).sum()
    for each in (student, restored):
        torch.testing.assert_close(each(batch)[0], expected)
        saved = each.folded(dict(each.named_parameters()))
        torch.testing.assert_close(saved.state_dict(), start.state_dict())


def test_a_draft_reads_its_own_embedding_and_mask_in_place_of_the_targets():
    target = tiny.target()
    own = tiny.draft(target, own_embedding=True, own_mask=True)
    plain = tiny.draft(target)
    assert own.config == replace(plain.config, own_embedding=True, own_mask=True)
    plain.load_state_dict(own.state_dict(), strict=False)
    table = own.embed_tokens.weight.clone()
    table[own.config.mask_token_id] = own.mask_embedding
    inputs = torch.tensor([[7, 9]]), torch.tensor([[2, 5]])
    context = own.context(torch.randn(1, 5, own.fc.in_features))
    assert torch.equal(own(target.embedding, *inputs, context), plain(table, *inputs, context))

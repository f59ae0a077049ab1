"""Where recency heads look before the first step."""

import pytest
import torch

from blockdraft.draft import network
from blockdraft.train.recency import set_recency_heads
from tests import tiny

HIDDEN = 256
HEADS = 4
TARGET = tiny.target(tiny.model(hidden_size=HIDDEN))


def features(count, width, seed):
    """Like a target's, they have a mean."""
    mean = torch.randn(width, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return 0.6 * mean + 0.8 * noise


def started_draft(length, share=0.5, base=1e5, **shape):
    torch.manual_seed(0)
    rope = {"rope_theta": base, "rope_type": "default"}
    shape = {"head_dim": 64, "layers": 1} | shape
    draft = network.Draft(tiny.config(TARGET, rope_parameters=rope, **shape))
    if share:
        samples = features(600, draft.fc.in_features, seed=1)
        set_recency_heads(draft, TARGET.embedding, samples, tiny.ids(200), share, length)
    return draft.requires_grad_(False)


def attention_to_the_newest(draft, anchor, monkeypatch):
    """Of each head of the first layer, for the first guess."""
    attentions = []

    def attend(queries, keys, values, mask):
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
        scores = queries.float() @ keys.float().mT / keys.shape[-1] ** 0.5
        attentions.append(scores.where(mask, -torch.inf).softmax(dim=-1))
        return queries

    monkeypatch.setattr(network, "attend", attend)
    unseen = features(anchor, draft.fc.in_features, seed=2).to(draft.fc.weight.dtype)
    context = draft.context(unseen[None])
    draft(TARGET.embedding, torch.tensor([[7]]), torch.tensor([[anchor]]), context)
    return attentions[0][0, :, 1, anchor - 1]


@pytest.mark.parametrize(
    ("length", "shape"),
    [
        (512, {}),
        (4096, {"base": 1e4}),
        (4096, {"block_size": 2}),
        (4096, {"block_size": 16, "layers": 3}),
        (4096, {"architecture": "dflash", "kv_heads": 2}),
        (32768, {"base": 1e6, "head_dim": 128}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recency_heads_read_the_newest_feature_at_any_length(length, shape, dtype, monkeypatch):
    draft = started_draft(length, **shape).to(dtype)
    for anchor in (20, length - 1):
        attention = attention_to_the_newest(draft, anchor, monkeypatch)
        assert attention[: HEADS // 2].min() > 0.5
        assert attention[HEADS // 2 :].max() < 0.3


def test_a_plain_start_has_no_such_head(monkeypatch):
    attention = attention_to_the_newest(started_draft(512, share=0), 20, monkeypatch)
    assert attention.max() < 0.3

"""The embedding and the LM head that a draft may carry, and a reduced vocabulary.

A reduced vocabulary is an LM head with rows for only some tokens. `d2t` holds each row's token id
less the row's index, and `t2d` marks those tokens among all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from blockdraft.draft.config import DraftConfig
from blockdraft.draft.heads import Markov
from blockdraft.draft.network import Draft, FrozenTable
from blockdraft.errors import InputError

EMBEDDING = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def table_keys(config: DraftConfig) -> dict[str, Any]:
    """Nothing for a draft that uses the target's."""
    keys: dict[str, Any] = {}
    if config.own_embedding:
        keys["has_embed_tokens"] = True
    if config.own_lm_head:
        keys["has_lm_head"] = True
    if config.draft_vocab_size:
        keys["draft_vocab_size"] = config.draft_vocab_size
    elif config.own_lm_head and config.architecture == "dflash":
        keys["has_own_lm_head"] = True  # SGLang's switch, on which it fails for other drafts
    return keys


def found_keys(stored: dict[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The same keys, from a checkpoint's tensors. A table that its config disowns is a copy."""
    modules = {name.partition(".")[0] for name in shapes}
    rows = stored.get("draft_vocab_size")
    if rows is None and "d2t" in shapes:
        rows = shapes["d2t"][0]
    is_reduced = rows not in (None, stored.get("vocab_size"))
    owns_embedding = stored.get("has_embed_tokens") is not False
    owns_lm_head = is_reduced or stored.get("has_lm_head") is not False
    return {
        "has_embed_tokens": "embed_tokens" in modules and owns_embedding,
        "has_lm_head": "lm_head" in modules and owns_lm_head,
        "draft_vocab_size": rows,
    }


def unused_tensors(config: DraftConfig) -> set[str]:
    """What checkpoints may hold and the draft does without."""
    unused = {"t2d", "verifier_lm_head.weight", "verifier_norm.weight"}
    if not config.own_embedding:
        unused.add(EMBEDDING)
    if not config.own_lm_head:
        unused.add(LM_HEAD)
    if not config.draft_vocab_size:
        unused.add("d2t")
    return unused


def check_mapping(tensors: Mapping[str, Tensor], config: DraftConfig, name: str) -> None:
    if (offsets := tensors.get("d2t")) is None:
        return
    tokens = offsets.flatten().long() + torch.arange(offsets.numel())
    is_sound = not offsets.is_floating_point() and len(tokens.unique()) == len(tokens)
    is_sound = is_sound and bool(((tokens >= 0) & (tokens < config.vocab_size)).all())
    if not is_sound:
        raise InputError(
            f"d2t of {name} does not give each row a token of its own. "
            "Store each token's id less its row's index, as integers."
        )
    if not config.draft_vocab_size and offsets.any():
        raise InputError(
            f"d2t of {name} moves tokens, and its config has the whole vocabulary. "
            "Set draft_vocab_size to the rows of its LM head."
        )
    if "t2d" in tensors and not torch.equal(
        tensors["t2d"].bool(), token_mask(tokens, config.vocab_size)
    ):
        raise InputError(f"d2t and t2d of {name} list different tokens. Restore its weights.")


def token_mask(tokens: Tensor, vocab_size: int) -> Tensor:
    """`t2d`"""
    return torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, tokens, True)


def vocabulary(draft: Draft) -> Tensor:
    """The token of each row of the draft's LM head."""
    return draft.tokens_of(torch.arange(draft.config.lm_head_rows))


def frozen_table(weight: Tensor) -> FrozenTable:
    table = FrozenTable(0, 0)
    table.weight = weight
    return table


def is_copy(own: Tensor, targets: Tensor) -> bool:
    """Also one that was rounded to the draft's dtype."""
    return torch.equal(own, targets.to(own.device, own.dtype))


def drop_copies(draft: Draft, embedding: Tensor, lm_head: Tensor) -> None:
    """Use the target's tables in place of own ones that equal them, as vLLM does."""
    if draft.embed_tokens is not None and is_copy(draft.embed_tokens.weight, embedding):
        draft.embed_tokens = None
        draft.config = replace(draft.config, own_embedding=False)
    is_whole = draft.d2t is None
    if draft.lm_head is not None and is_whole and is_copy(draft.lm_head.weight, lm_head):
        draft.lm_head = None
        draft.config = replace(draft.config, own_lm_head=False)


def embed_mask(draft: Draft, embedding: Tensor) -> None:
    """For an engine that reads no mask vector: an own embedding that holds it as a row."""
    assert draft.mask_embedding is not None
    if draft.embed_tokens is not None:
        embedding = draft.embed_tokens.weight
    table = embedding.to(draft.mask_embedding.dtype, copy=True)
    table[draft.config.mask_token_id] = draft.mask_embedding
    draft.embed_tokens = frozen_table(table)
    draft.mask_embedding = None
    draft.config = replace(draft.config, own_embedding=True, own_mask=False)


def reduce_vocabulary(draft: Draft, tokens: Tensor, lm_head: Tensor) -> None:
    """Keep only the rows of these tokens, in their order. `lm_head` is the one that it uses."""
    rows = draft.rows_of(tokens)
    if isinstance(draft.head, Markov):
        draft.head.markov_w2 = nn.Embedding.from_pretrained(draft.head.markov_w2.weight[rows])
    draft.lm_head = frozen_table(lm_head[rows])
    draft.d2t = tokens - torch.arange(len(tokens))
    draft.config = replace(draft.config, own_lm_head=True, draft_vocab_size=len(tokens))

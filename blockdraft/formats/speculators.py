"""The config of the speculators package. Its tensors have the DFlash checkpoint's names."""

from types import NoneType
from typing import Any

from torch import Tensor

from blockdraft.draft.config import DraftConfig, MarkovConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.formats import dspark, tables
from blockdraft.formats.dflash import (
    CLASS_NAMES,
    DFLASH2_KEYS,
    architecture_keys,
    config_to_json,
    read_key,
    stored_tensors,
)

KIND = "speculators_model_type"
LAYER = "transformer_layer_config"
OWN_KEYS = (
    "block_size",
    "mask_token_id",
    "sample_from_anchor",
    "target_hidden_size",
    "use_aux_hidden_state",
)
OWN_CLASS_NAMES = CLASS_NAMES | {"dspark": "DSparkDraftModel"}  # SGLang knows the layout by it


def to_json(config: DraftConfig, target: str, architectures: list[str]) -> dict[str, Any]:
    kind = config.architecture
    layer = config_to_json(config)
    block_keys = ("dflash_config", "block_size", "mask_token_id", "target_layer_ids")
    for key in ("architectures", *block_keys, *architecture_keys(config)):
        layer.pop(key, None)
    for key in tables.table_keys(config):
        del layer[key]
    if kind != "dspark":  # for which vLLM reads this, and not sliding_window_non_causal
        layer.pop("is_causal", None)
    proposal = {"proposal_type": "greedy", "speculative_tokens": config.guesses}
    return {
        "architectures": [OWN_CLASS_NAMES[kind]],
        KIND: kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target, "architectures": architectures},
        },
        LAYER: layer,
        "draft_vocab_size": config.lm_head_rows,
        "block_size": config.block_size,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in config.target_layer_ids],
        "mask_token_id": config.mask_token_id,
        "sliding_window_non_causal": not any(config.causal_layers()),
        "sample_from_anchor": False,
        **architecture_keys(config),
    }


def tensors(draft: Draft) -> dict[str, Tensor]:
    """It cuts the target's LM head by a mask, so a reduced vocabulary's rows are put in order."""
    if draft.d2t is None or draft.lm_head is None:
        return stored_tensors(draft)
    tokens = tables.vocabulary(draft).sort().values
    tables.reduce_vocabulary(draft, tokens, draft.lm_head.weight)
    return stored_tensors(draft) | {"t2d": tables.token_mask(tokens, draft.config.vocab_size)}


def has_late_state(config: DraftConfig) -> bool:
    """Whether an rnn head starts a slot later in SGLang and here than in speculators' own model,
    which also steps it on an anchor that guesses nothing."""
    is_rnn = isinstance(config.head, MarkovConfig) and config.head.kind == "rnn"
    return is_rnn and not config.sample_from_anchor


def verifier(stored: dict[str, Any]) -> str | None:
    """The target's name."""
    return read_key(stored["speculators_config"]["verifier"], "name_or_path", str, NoneType)


def samples_from_anchor(stored: dict[str, Any], where: object) -> bool:
    """For DSpark, whose readers differ on an absent key. The stated count of guesses tells."""
    proposals = stored["speculators_config"].get("proposal_methods") or [{}]
    guesses = proposals[0].get("speculative_tokens")
    if guesses not in (stored["block_size"], stored["block_size"] - 1):
        raise InputError(
            f"{where} has no sample_from_anchor. Add the value that the draft was trained with."
        )
    return guesses == stored["block_size"]


def as_dflash(stored: dict[str, Any], where: object) -> dict[str, Any]:
    """The same draft under the keys of a flat checkpoint."""
    kind = stored[KIND]
    layer = stored[LAYER]
    if kind not in CLASS_NAMES:
        raise InputError(f"{where} describes {kind}. Name a dflash, dflash2 or dspark speculator.")
    own = {key: stored.get(key) for key in (*OWN_KEYS, *DFLASH2_KEYS, *dspark.KEYS)}
    own["target_layer_ids"] = [tap - 1 for tap in stored["aux_hidden_state_layer_ids"]]
    if kind == "dspark" and stored.get("sample_from_anchor") is None:
        own["sample_from_anchor"] = samples_from_anchor(stored, where)
    is_bidirectional = stored.get("sliding_window_non_causal", kind == "dflash2")
    return {
        "head_dim": layer["hidden_size"] // layer["num_attention_heads"],
        **layer,
        "model_type": "qwen3",
        "architectures": [CLASS_NAMES[kind]],
        "use_sliding_window": "sliding_attention" in (layer.get("layer_types") or ()),
        "is_causal": False if is_bidirectional else None,
        "draft_vocab_size": stored["draft_vocab_size"],
        # Its loader puts the target's tables in place of whole ones that are stored.
        "has_embed_tokens": False,
        "has_lm_head": False,
        "dflash_config": own,
    }

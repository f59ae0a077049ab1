"""The config of the speculators package. Its tensors have the DFlash checkpoint's names."""

from types import NoneType
from typing import Any

from blockdraft.draft.config import DraftConfig
from blockdraft.errors import InputError
from blockdraft.formats.dflash import (
    CLASS_NAMES,
    DFLASH2_KEYS,
    architecture_keys,
    config_to_json,
    read_key,
)

KIND = "speculators_model_type"
# Some checkpoints hold copies of the target's tensors, which we take from the target.
TARGETS_TENSORS = (
    "embed_tokens.weight",
    "lm_head.weight",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    "t2d",
    "d2t",
)


def to_json(config: DraftConfig, target: str, architectures: list[str]) -> dict[str, Any]:
    kind = config.architecture
    layer = config_to_json(config)
    for key in ("architectures", "dflash_config", "is_causal"):
        layer.pop(key, None)
    proposal = {"proposal_type": "greedy", "speculative_tokens": config.guesses}
    return {
        "architectures": [CLASS_NAMES[kind]],
        KIND: kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target, "architectures": architectures},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": config.vocab_size,
        "block_size": config.block_size,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in config.target_layer_ids],
        "mask_token_id": config.mask_token_id,
        "sliding_window_non_causal": not any(config.causal_layers()),
        "sample_from_anchor": False,
        **architecture_keys(config),
    }


def verifier(stored: dict[str, Any]) -> str | None:
    """The target's name."""
    return read_key(stored["speculators_config"]["verifier"], "name_or_path", str, NoneType)


def as_dflash(stored: dict[str, Any], where: object) -> dict[str, Any]:
    """The same draft under the keys of a DFlash checkpoint."""
    kind = stored[KIND]
    layer = stored["transformer_layer_config"]
    if kind not in CLASS_NAMES:
        raise InputError(f"{where} describes {kind}. Name a dflash or dflash2 speculator.")
    if stored["draft_vocab_size"] != layer["vocab_size"]:
        raise InputError(
            f"{where} has a draft_vocab_size of its own. Use a draft with the whole vocabulary."
        )
    names = ["block_size", "mask_token_id", "sample_from_anchor"]
    own = {key: stored.get(key) for key in (*names, *DFLASH2_KEYS)}
    own["target_layer_ids"] = [tap - 1 for tap in stored["aux_hidden_state_layer_ids"]]
    is_bidirectional = stored.get("sliding_window_non_causal", kind == "dflash2")
    return {
        "head_dim": layer["hidden_size"] // layer["num_attention_heads"],
        **layer,
        "model_type": "qwen3",
        "architectures": [CLASS_NAMES[kind]],
        "use_sliding_window": "sliding_attention" in (layer.get("layer_types") or ()),
        "is_causal": False if is_bidirectional else None,
        "dflash_config": own,
    }

"""The values that a stored draft's config may have, so that a damaged one is named by its key."""

from typing import Any

from blockdraft.draft.config import DraftConfig, MarkovConfig, SelectorConfig

LARGEST_SIZE = 2**31 - 1
LARGEST_BLOCK = 1024
LARGEST_SCALE = 1e30


def is_count(value: Any, least: int = 1, most: int = LARGEST_SIZE) -> bool:
    return type(value) is int and least <= value <= most


def is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < LARGEST_SCALE  # false for NaN too


def check_values(config: DraftConfig) -> None:
    """Raises a TypeError that names the key in DFlash's spelling, as `read_key` does."""

    def require(key: str, is_sound: bool) -> None:
        if not is_sound:
            raise TypeError(repr(key))

    def divides(part: Any, whole: int) -> bool:
        return is_count(part) and whole % part == 0

    require("hidden_size", is_count(config.hidden_size))
    require("vocab_size", is_count(config.vocab_size))
    require("num_hidden_layers", bool(config.windows))
    require("num_attention_heads", is_count(config.heads))
    require("num_key_value_heads", divides(config.kv_heads, config.heads))
    require("head_dim", is_count(config.head_dim) and config.head_dim % 2 == 0)
    require("intermediate_size", is_count(config.mlp_size))
    require("max_position_embeddings", is_count(config.context_limit))
    require("sliding_window", all(each is None or is_count(each) for each in config.windows))
    require("block_size", is_count(config.block_size, 2, LARGEST_BLOCK))
    require("mask_token_id", is_count(config.mask_token_id, 0, config.vocab_size - 1))
    layers = config.num_target_layers
    require("num_target_layers", layers is None or is_count(layers))
    taps = config.target_layer_ids
    require("target_layer_ids", bool(taps) and all(type(tap) is int for tap in taps))
    require("is_causal", config.is_causal in (None, False, True))
    require("rms_norm_eps", config.norm_eps == 0 or is_scale(config.norm_eps))
    require("input_embedding_scale", is_scale(config.input_embedding_scale))
    require("output_multiplier", is_scale(config.output_multiplier))
    require("final_logit_softcapping", config.softcap in (None, 0) or is_scale(config.softcap))
    require("rope_theta", is_scale(config.rope_parameters["rope_theta"]))
    if config.rope_parameters["rope_type"] != "default":
        require("factor", is_scale(config.rope_parameters.get("factor") or 1))
    if convolution := config.convolution:
        require("conv_kernel_size", is_count(convolution.kernel_size))
        require("conv_group_size", divides(convolution.group_size, config.hidden_size))
    rows = config.draft_vocab_size
    require("draft_vocab_size", rows is None or is_count(rows, 1, config.vocab_size))
    head = config.head
    if isinstance(head, MarkovConfig):
        require("markov_rank", is_count(head.rank))
    if isinstance(head, SelectorConfig):
        require("selector_rank", is_count(head.rank))
        require("selector_top_k", is_count(head.top_k, 1, config.vocab_size))

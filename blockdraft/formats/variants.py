"""Config keys by which an engine would compute another network than ours. Each is refused by name.

They are read from the draft classes of vLLM and SGLang, and from llama.cpp's converter. A variant
that only adds tensors needs no entry, as its weights then do not match the config.
"""

from typing import Any

from blockdraft.errors import InputError

# With the values that leave the network as ours is.
USUAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "partial_rotary_factor": (1,),
    "attention_value_scale": (1,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa",),
    "use_gemma_norm": (False,),
    "use_swa": (False,),
    "use_aux_hidden_state": (True,),
    "use_hc": (False,),
    "logit_scale": (1,),
    "mtp_t1_residual": (False,),
    "projector_type": ("dflash", "dspark"),
    "layer_fusion": (),
    "layer_fusion_tap_norm": ("none",),
    "context_kv": ("shared",),
}
LAYER_TYPES = ("full_attention", "sliding_attention")
ROPE_TYPES = ("default", "linear", "yarn", "llama3")
# What our RoPE reads, as transformers does.
ROPE_KEYS = (
    "rope_type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "low_freq_factor",
    "high_freq_factor",
)
# Copied from a target's config, and with no effect on the positions of text.
IDLE_ROPE_KEYS = ("type", "mrope_section", "mrope_interleaved")


def stated_rope(stored: dict[str, Any]) -> dict[str, Any]:
    """From the keys of transformers 5, or of earlier ones."""
    rope = {
        "rope_theta": stored.get("rope_theta"),
        **(stored.get("rope_scaling") or {}),
        **(stored.get("rope_parameters") or {}),
    }
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return rope


def read_rope(stored: dict[str, Any], where: object) -> dict[str, Any]:
    """Only what we apply, so that nothing else reaches an engine through an export."""
    rope = stated_rope(stored)
    if rope["rope_theta"] is None:
        raise InputError(
            f"{where} has no rope_theta. Add the base that the draft was trained with."
        )
    if rope["rope_type"] not in ROPE_TYPES:
        raise InputError(f"{where} has rope_type {rope['rope_type']}. Use a draft with fixed RoPE.")
    return {key: value for key, value in rope.items() if key in ROPE_KEYS}


def check_rope(stored: dict[str, Any], head_dim: int, where: object) -> None:
    neutral = {"partial_rotary_factor": 1, "rope_dim": head_dim}
    neutral |= {"attn_factor": 1, "extrapolation_factor": 1}
    for section in ("rope_parameters", "rope_scaling"):
        for key, value in (stored.get(section) or {}).items():
            if key not in (*ROPE_KEYS, *IDLE_ROPE_KEYS) and value not in (None, neutral.get(key)):
                raise InputError(
                    f"{where} has {key} {value!r:.80} in {section}, which blockdraft does not "
                    "apply. Remove it if the draft was trained without it, or use another draft."
                )


def check_layers(keys: dict[str, Any], windows: tuple[int | None, ...], where: object) -> None:
    kinds = keys.get("layer_types") or []
    if others := [kind for kind in kinds if kind not in LAYER_TYPES]:
        raise InputError(
            f"{where} has {others[0]} in layer_types. Use a draft with full or sliding attention."
        )
    if set(keys.get("attention_modes") or ()) - {"gqa"}:
        raise InputError(f"{where} has attention_modes other than gqa. Use a draft with gqa.")
    window = next((each for each in windows if each), None)
    if "sliding_attention" in kinds and window is None:
        raise InputError(
            f"{where} has sliding layers with no window. Set use_sliding_window and sliding_window."
        )
    if window and keys.get("swa_window_size") not in (None, window):
        raise InputError(
            f"{where} has a swa_window_size other than its sliding_window. Make them the same."
        )


def check_usual(keys: dict[str, Any], where: object) -> None:
    for key, usual in USUAL.items():
        if keys.get(key) not in (None, *usual):
            wanted = f"with {usual[0]}" if usual else "without it"
            raise InputError(f"{where} has {key} {keys[key]}. Use a draft {wanted}.")
    if keys.get("target_hidden_size") not in (None, keys.get("hidden_size")):
        raise InputError(
            f"{where} has a target_hidden_size other than its hidden_size. "
            "Use a draft that is as wide as its target."
        )

"""What a target's config says, and which targets are refused for it."""

from dataclasses import dataclass
from typing import Any

from blockdraft.errors import InputError

HYBRID_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True)
class TargetShape:
    """What a target's config says, before any weight is loaded."""

    hidden_size: int
    vocab_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    rope_theta: float
    context_limit: int
    windows: list[int | None]
    output_multiplier: float
    softcap: float | None
    is_recurrent: bool = False  # in some layers

    @classmethod
    def of(cls, name: str, config: Any) -> "TargetShape":
        text = config.get_text_config()

        def get(key: str, default: Any = None) -> Any:
            return getattr(text, key, None) or default

        layers = get("num_hidden_layers", 0)
        heads = get("num_attention_heads")
        usual = "sliding_attention" if get("sliding_window") else "full_attention"
        kinds = get("layer_types", [usual] * layers)
        known = {"full_attention", "sliding_attention"}
        if text.model_type in HYBRID_FAMILIES and "full_attention" in kinds:
            known.add("linear_attention")
        others = sorted(set(kinds) - known)
        if others or not heads or config.is_encoder_decoder:
            has = f"has {', '.join(others)} layers" if others else "is no plain decoder"
            raise unsupported(name, f"it {has} (model_type {config.model_type})")
        rope = get("rope_parameters", {})
        rope = rope.get("full_attention", rope)
        limit = get("max_position_embeddings", 2048)
        if rope.get("rope_type") == "longrope":  # past this length, cached keys would change
            limit = rope["original_max_position_embeddings"]
        return cls(
            hidden_size=text.hidden_size,
            vocab_size=text.vocab_size,
            layers=layers,
            heads=heads,
            kv_heads=get("num_key_value_heads", heads),
            head_dim=get("head_dim", text.hidden_size // heads),
            mlp_size=get("intermediate_size", 4 * text.hidden_size),
            rope_theta=float(rope.get("rope_theta", 10000)),
            context_limit=limit,
            windows=[text.sliding_window if k == "sliding_attention" else None for k in kinds],
            output_multiplier=get("logit_scale", 1.0) / get("logits_scaling", 1.0),
            softcap=get("final_logit_softcapping"),
            is_recurrent="linear_attention" in kinds,
        )


def unsupported(name: str, reason: str) -> InputError:
    return InputError(
        f"The target {name} is not supported: {reason}. "
        "Choose a decoder-only model with full or sliding attention, or a Qwen3.5."
    )

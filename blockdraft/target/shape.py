"""What a target's config says, and which targets are refused for it."""

from dataclasses import dataclass, field
from math import gcd
from typing import Any

from blockdraft.errors import InputError

HYBRID_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
GROUPED_KV_HEADS = 8  # as most models with grouped heads have
CHOOSE_ANOTHER = "Choose one of the families in docs/targets.md."
USE_A_SERVER = "To train for it through vLLM or SGLang, add --server and --features server."


@dataclass(frozen=True)
class TargetShape:
    """What a target's config says, before any weight is loaded.

    The sizes from `heads` to `rope_theta` are those of a plain layer like the target's, which a
    draft takes for its own.
    """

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
    chunks: dict[int, int] = field(default_factory=dict)  # layer: the size of its attention chunks
    kv_sources: dict[int, int] = field(default_factory=dict)  # layer: whose KV cache it reads
    cached_values: int = 0  # that one token takes in the KV cache, over all layers

    @classmethod
    def of(cls, name: str, config: Any) -> "TargetShape":
        """Of a target that the adapter is to run."""
        shape = cls.read(name, config)
        if reason := objection(config):
            raise unsupported(name, f"{reason} (model_type {config.model_type})")
        return shape

    @classmethod
    def read(cls, name: str, config: Any) -> "TargetShape":
        """Of any decoder, whether or not the adapter can run its layers."""
        if not is_decoder(config):
            reason = f"it is no plain decoder (model_type {config.model_type})"
            raise unsupported(name, reason, CHOOSE_ANOTHER)
        text = config.get_text_config()
        layers = layer_configs(text)
        first = layers[0]
        kinds = layer_kinds(text)
        sources = kv_sources(kinds, stated(first, "num_kv_shared_layers", 0))
        windows: list[int | None] = [None] * len(layers)
        chunks = {}
        cached = 0
        for index, (layer, kind) in enumerate(zip(layers, kinds, strict=False)):
            if kind == "sliding_attention":
                windows[index] = layer.sliding_window
            if kind == "chunked_attention":
                chunks[index] = layer.attention_chunk_size
            if kind != "linear_attention" and index not in sources:
                cached += cached_values(layer)
        kv_heads, head_dim = plain_heads(first)
        return cls(
            hidden_size=first.hidden_size,
            vocab_size=first.vocab_size,
            layers=len(layers),
            heads=first.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            mlp_size=plain_mlp_size(first),
            rope_theta=float(rope_of(first).get("rope_theta", 10000)),
            context_limit=short_context(config) or stated(first, "max_position_embeddings", 2048),
            windows=windows,
            output_multiplier=stated(first, "logit_scale", 1.0)
            / stated(first, "logits_scaling", 1.0),
            softcap=stated(first, "final_logit_softcapping"),
            is_recurrent="linear_attention" in kinds,
            chunks=chunks,
            kv_sources=sources,
            cached_values=cached,
        )


def stated(config: Any, key: str, default: Any = None) -> Any:
    return getattr(config, key, None) or default


def layer_configs(text: Any) -> list[Any]:
    """Where layers differ, as Gemma 4's head sizes do, only a layer's own config gives a size."""
    return list(text.per_layer_config) if stated(text, "num_hidden_layers") else []


def layer_kinds(text: Any) -> list[str]:
    layers = layer_configs(text)
    usual = [
        "sliding_attention" if stated(layer, "sliding_window") else "full_attention"
        for layer in layers
    ]
    return list(stated(text, "layer_types", usual))[: len(layers)]


def kv_sources(kinds: list[str], sharing_layers: int) -> dict[int, int]:
    """Gemma 4's last layers have no keys. Each reads those of the last one of its kind that has."""
    first = len(kinds) - sharing_layers
    owners = {kind: index for index, kind in enumerate(kinds[:first])}
    return {
        index: owners[kind] for index, kind in enumerate(kinds[first:], first) if kind in owners
    }


def plain_heads(layer: Any) -> tuple[int, int]:
    """The count of KV heads, and the size of a head."""
    heads = layer.num_attention_heads
    if stated(layer, "kv_lora_rank"):
        # Under MLA all heads share one small latent. Grouped heads are a plain layer's way to a
        # small cache, and the config's `head_dim` may be only a head's rotary part.
        return gcd(heads, GROUPED_KV_HEADS), layer.v_head_dim
    head_dim = stated(layer, "head_dim", layer.hidden_size // heads)
    return stated(layer, "num_key_value_heads", heads), head_dim


def cached_values(layer: Any) -> int:
    """Of one token in one layer. MLA is cached as attention gets it: in full for every head."""
    if stated(layer, "kv_lora_rank"):
        key_dim = layer.qk_nope_head_dim + layer.qk_rope_head_dim
        return layer.num_attention_heads * (key_dim + layer.v_head_dim)
    kv_heads, head_dim = plain_heads(layer)
    return 2 * kv_heads * head_dim


def experts_per_token(layer: Any) -> int:
    return stated(layer, "num_experts_per_tok") or stated(layer, "top_k_experts", 0)


def plain_mlp_size(layer: Any) -> int:
    """A dense layer's, or if the config gives only a narrow one, that of a token's experts."""
    size = stated(layer, "intermediate_size", 4 * layer.hidden_size)
    size = stated(layer, "intermediate_size_mlp", size)  # Llama 4's name for the dense one
    if isinstance(size, list):  # one for each layer
        size = max(size)
    if experts_per_token(layer) and size <= layer.hidden_size:
        return experts_per_token(layer) * stated(layer, "moe_intermediate_size", size)
    return size


def rope_of(layer: Any) -> dict[str, Any]:
    """Where RoPE differs by the kind of layer, that of full attention."""
    rope = stated(layer, "rope_parameters", {})
    return rope.get("full_attention", rope) or {}


def short_context(config: Any) -> int | None:
    """The length past which LongRoPE turns to other factors, so that all cached keys change."""
    rope = rope_of(layer_configs(config.get_text_config())[0])
    if rope.get("rope_type") != "longrope":
        return None
    if all(rope.get(f"short_{key}") == rope.get(f"long_{key}") for key in ("factor", "mscale")):
        return None
    return rope["original_max_position_embeddings"]


def is_decoder(config: Any) -> bool:
    layers = layer_configs(config.get_text_config())
    if config.is_encoder_decoder or not layers:
        return False
    sizes = [stated(layers[0], key) for key in ("num_attention_heads", "hidden_size", "vocab_size")]
    return all(isinstance(size, int) for size in sizes)


def objection(config: Any) -> str | None:
    """Why the adapter cannot run a decoder, as far as its config shows."""
    text = config.get_text_config()
    kinds = set(layer_kinds(text))
    if text.model_type in HYBRID_FAMILIES and "full_attention" in kinds:
        kinds.discard("linear_attention")
    if others := sorted(kinds.difference(ATTENTION_KINDS)):
        return f"it has {', '.join(others)} layers"
    if stated(text, "use_bidirectional_attention") in (True, "all"):
        return "its attention is not causal"
    if stated(text, "altup_num_inputs"):
        return "its layers pass on several hidden states"
    return None


def unsupported(name: str, reason: str, advice: str = USE_A_SERVER) -> InputError:
    return InputError(f"The target {name} is not supported: {reason}. {advice}")

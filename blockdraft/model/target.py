"""The adapter: the only code that knows a target's internals."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from blockdraft.errors import InputError, first_line
from blockdraft.model import attention
from blockdraft.model.cache import KVCache, Span
from blockdraft.model.identity import Identity
from blockdraft.model.packed import packed

CPU_CACHE_BYTES = 3 * 2**30
GPU_CACHE_SHARE = 0.3


def shape_logits(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    if multiplier != 1:
        logits = logits * multiplier
    return torch.tanh(logits / softcap) * softcap if softcap else logits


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

    @classmethod
    def of(cls, name: str, config: Any) -> "TargetShape":
        text = config.get_text_config()

        def get(key: str, default: Any = None) -> Any:
            return getattr(text, key, None) or default

        layers, heads = get("num_hidden_layers", 0), get("num_attention_heads")
        usual = "sliding_attention" if get("sliding_window") else "full_attention"
        kinds = get("layer_types", [usual] * layers)
        others = sorted(set(kinds) - {"full_attention", "sliding_attention"})
        if others or not heads or config.is_encoder_decoder:
            raise unsupported(name, f"it has {', '.join(others) or config.model_type} layers")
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
        )


def unsupported(name: str, reason: str) -> InputError:
    return InputError(
        f"The target {name} is not supported: {reason}. "
        "Choose a decoder-only model with full or sliding attention."
    )


class Target:
    """A frozen transformers model. It takes the model over: do not use the model afterwards."""

    def __init__(self, model: Any, name: str) -> None:
        model.eval().requires_grad_(False)
        self.shape = TargetShape.of(name, model.config)
        self.identity = Identity.of(name, model)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()  # raw, unscaled
        self.head_weight: Tensor = model.get_output_embeddings().weight.detach()
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        stops = model.generation_config.eos_token_id
        self.stop_ids = frozenset([stops] if isinstance(stops, int) else stops or [])

        probe = torch.arange(3, 11, device=self.device)[None] * 37 % self.shape.vocab_size
        model.set_attn_implementation("eager")
        expected = model(probe, use_cache=False).logits
        model.set_attn_implementation(attention.NAME)
        self.head = packed(model.get_output_embeddings())
        self.backbone = packed(model.get_decoder())
        try:
            self.layers = next(
                module
                for module in self.backbone.modules()
                if isinstance(module, nn.ModuleList) and len(module) == self.shape.layers
            )
            self.cache_bytes_per_token = self._check_rollback(probe, expected)
        except (StopIteration, TypeError, AttributeError, RuntimeError) as error:
            raise unsupported(name, f"it fails on our cache ({first_line(error)})") from error

    def __call__(
        self, ids: Tensor, span: Span, cache: KVCache | None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """[batch, width] -> final states [.., hidden] and features [.., taps * hidden]"""
        tapped: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, _: Any, output: Any) -> None:
            tapped[layer] = output[0] if isinstance(output, tuple) else output

        hooks = [self.layers[tap].register_forward_hook(keep) for tap in taps]
        try:
            hidden = self.backbone(
                input_ids=ids,
                # A block may overhang the context. What lies past it is never accepted.
                position_ids=span.positions.clamp(max=self.shape.context_limit - 1),
                use_cache=False,
                blockdraft_pass=attention.Pass(span, cache, self.shape.windows),
            ).last_hidden_state
        finally:
            for hook in hooks:
                hook.remove()
        tapped[self.layers[-1]] = hidden  # transformers gives the last layer's state normed
        features = [tapped[self.layers[tap]] for tap in taps]
        return hidden, torch.cat(features, dim=-1) if taps else hidden[..., :0]

    def logits(self, hidden: Tensor) -> Tensor:
        return shape_logits(self.head(hidden), self.shape.output_multiplier, self.shape.softcap)

    def rows_that_fit(self, capacity: int) -> int:
        """How many sequences of `capacity` tokens a cache may hold at once."""
        budget = CPU_CACHE_BYTES
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            budget = int(GPU_CACHE_SHARE * memory)
        return max(1, budget // (capacity * self.cache_bytes_per_token))

    def _check_rollback(self, probe: Tensor, expected: Tensor) -> int:
        """Prove on this very model that a rollback is exact. Returns the cache's bytes a token."""
        half = probe.shape[1] // 2
        cache = KVCache(1, 2 * half)
        self(probe[:, :half], Span.at(0, [0], half, self.device), cache)
        rest = Span.at(0, [half], half, self.device)
        self(probe[:, :half], rest, cache)
        logits = self.logits(self(probe[:, half:], rest, cache)[0]).float()
        error = (logits - expected[:, half:]).norm() / logits.norm()
        tolerance = 0.2 if self.dtype == torch.bfloat16 else 1e-3
        if len(cache.layers) != self.shape.layers or not error < tolerance:
            raise unsupported(self.identity.name, "its logits change after a rollback")
        return cache.bytes_per_token()

"""A draft's shape, and how one is derived for a target."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal

from blockdraft.config import Architecture, DraftSettings, defaults_for
from blockdraft.errors import InputError
from blockdraft.target.shape import TargetShape

TAPS = 5


@dataclass(frozen=True)
class ConvolutionConfig:
    kernel_size: int
    group_size: int  # channels that share the input-dependent part of a kernel


@dataclass(frozen=True)
class SelectorConfig:
    rank: int
    top_k: int  # how many of a slot's likeliest tokens it scores


@dataclass(frozen=True)
class MarkovConfig:
    """DSpark's heads."""

    rank: int
    kind: Literal["vanilla", "gated", "rnn"] = "vanilla"
    # What the confidence head reads: a slot's state, and perhaps the token before it.
    confidence: Literal["hidden", "hidden+markov"] | None = "hidden+markov"


@dataclass(frozen=True)
class DraftConfig:
    hidden_size: int
    vocab_size: int
    num_target_layers: int | None  # some formats leave it out
    target_layer_ids: tuple[int, ...]  # the taps
    block_size: int  # the slots that a pass takes in, the anchor's included
    mask_token_id: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    windows: tuple[int | None, ...]  # one per layer; None is full attention
    rope_parameters: dict[str, Any]
    context_limit: int
    convolution: ConvolutionConfig | None = None
    head: SelectorConfig | MarkovConfig | None = None
    is_causal: bool | None = False  # None makes sliding layers causal, and no others
    attention_bias: bool = False
    norm_eps: float = 1e-6
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float | None = None
    sample_from_anchor: bool = False  # each slot guesses the token after its own position
    # What a published draft may carry in place of the target's. None of it is trained.
    own_embedding: bool = False
    own_mask: bool = False  # a vector for the mask token's row
    own_lm_head: bool = False
    draft_vocab_size: int | None = None  # the rows of its own LM head, if it lacks some tokens

    @property
    def architecture(self) -> Architecture:
        match self.head:  # mypy holds this to every kind of head
            case None:
                return "dflash"
            case SelectorConfig():
                return "dflash2"
            case MarkovConfig():
                return "dspark"

    @property
    def guesses(self) -> int:
        """How many tokens a block guesses. Its first slot holds the anchor."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def lm_head_rows(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def window(self) -> int | None:
        """How far back any layer reads, if all have a bound."""
        return None if None in self.windows else max(each or 0 for each in self.windows)

    def with_guesses(self, guesses: int) -> "DraftConfig":
        """The same draft with a longer or shorter block."""
        return replace(self, block_size=self.block_size + guesses - self.guesses)

    def causal_layers(self) -> list[bool]:
        if self.is_causal is None:
            return [window is not None for window in self.windows]
        return [self.is_causal] * len(self.windows)

    def settings(self) -> DraftSettings:
        """The settings that derive this shape."""
        return DraftSettings(
            architecture=self.architecture,
            block_size=self.block_size,
            draft_layers=len(self.windows),
            target_layer_ids=list(self.target_layer_ids),
            mask_token_id=self.mask_token_id,
            draft_heads=self.heads,
            draft_kv_heads=self.kv_heads,
            draft_mlp_size=self.mlp_size,
            draft_window=self.window or 0,
            sample_from_anchor=self.sample_from_anchor,
        )


def default_taps(layers: int) -> list[int]:
    """Evenly spaced layers that stop short of the last, which transformers returns normed."""
    first = 1 if layers > 3 else 0
    last = max(0, layers - 2)
    return sorted({round(first + i * (last - first) / (TAPS - 1)) for i in range(TAPS)})


def spare_token(tokenizer: Any, vocab_size: int) -> int:
    """A token that no answer holds, to serve as the mask.

    Most embeddings have rows beyond the tokenizer's tokens, and published drafts take the first of
    them. An added token that is not special, such as Qwen3's `</think>`, is ordinary text.
    """
    first_unused = max(tokenizer.get_vocab().values()) + 1
    template = str(tokenizer.chat_template or "")
    special = [
        token_id
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and token_id != tokenizer.eos_token_id and token.content not in template
    ]
    spare = [tokenizer.mask_token_id, first_unused, *special]
    return next((i for i in spare if i is not None and i < vocab_size), vocab_size - 1)


def with_architecture(config: DraftConfig, architecture: Architecture, on_gpu: bool) -> DraftConfig:
    """Add to a DFlash draft what this architecture has beyond it."""
    match architecture:
        case "dflash":
            return config
        case "dflash2":
            return with_dflash2(config, on_gpu)
        case "dspark":  # no engine caps such a draft's logits
            return replace(config, head=MarkovConfig(head_rank(config, on_gpu)), softcap=None)


def with_window(config: DraftConfig, window: int) -> DraftConfig:
    """In every layer, or with 0 in none. A block attends to itself as it did, unless its layers
    differed in that: the formats can then say only that all attend both ways."""
    windows = (window or None,) * len(config.windows)
    return replace(config, windows=windows, is_causal=all(config.causal_layers()))


def head_rank(config: DraftConfig, on_gpu: bool) -> int:
    return min(256 if on_gpu else 64, config.hidden_size)


def with_dflash2(config: DraftConfig, on_gpu: bool) -> DraftConfig:
    """The published sizes on a GPU. On a CPU, smaller ones learn more in the same time."""
    if config.draft_vocab_size:
        raise InputError(
            "A draft with a reduced vocabulary cannot become dflash2, as no engine would serve "
            "it. Remove --architecture, or choose dspark."
        )
    group_size = gcd(16, config.hidden_size)
    if not on_gpu and config.hidden_size % 64 == 0:
        group_size = 64
    return replace(
        config,
        convolution=ConvolutionConfig(kernel_size=2, group_size=group_size),
        head=SelectorConfig(head_rank(config, on_gpu), top_k=min(16, config.vocab_size)),
    )


def samples_from_anchor(asked: DraftSettings, on_gpu: bool) -> bool:
    """Published DSpark drafts do. A CPU's one layer learns more if it does not."""
    if asked.sample_from_anchor and asked.architecture != "dspark":
        raise InputError("--sample-from-anchor needs --architecture dspark. Add it, or remove it.")
    if asked.sample_from_anchor is not None:
        return asked.sample_from_anchor
    return asked.architecture == "dspark" and defaults_for(on_gpu).sample_from_anchor


def derive_config(
    target: TargetShape, asked: DraftSettings, mask_token_id: int, on_gpu: bool
) -> DraftConfig:
    """Layers of the target's own shape. On a CPU, one layer with a quarter of the MLP."""
    taps = asked.target_layer_ids or default_taps(target.layers)
    if len(set(taps)) < len(taps) or not all(0 <= tap < target.layers for tap in taps):
        raise InputError(
            f"--target-layer-ids must be distinct and between 0 and {target.layers - 1}."
        )
    if asked.mask_token_id is not None:
        mask_token_id = asked.mask_token_id
    if mask_token_id >= target.vocab_size:
        raise InputError(f"--mask-token-id must be below {target.vocab_size}, the vocabulary size.")
    heads = asked.draft_heads or target.heads
    kv_heads = asked.draft_kv_heads or gcd(heads, target.kv_heads)
    if heads % kv_heads:
        raise InputError(f"--draft-kv-heads must divide the draft's {heads} heads (--draft-heads).")
    mlp_size = asked.draft_mlp_size or (target.mlp_size if on_gpu else target.mlp_size // 4)
    depth = min(5, max(1, target.layers // 6)) if on_gpu else 1
    window = defaults_for(on_gpu).draft_window if asked.draft_window is None else asked.draft_window
    config = DraftConfig(
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        num_target_layers=target.layers,
        target_layer_ids=tuple(taps),
        block_size=asked.block_size or defaults_for(on_gpu).block_size,
        mask_token_id=mask_token_id,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=target.head_dim,
        mlp_size=mlp_size,
        windows=(window or None,) * (asked.draft_layers or depth),
        rope_parameters={"rope_theta": target.rope_theta, "rope_type": "default"},
        context_limit=target.context_limit,
        output_multiplier=target.output_multiplier,
        softcap=target.softcap,
        sample_from_anchor=samples_from_anchor(asked, on_gpu),
    )
    return with_architecture(config, asked.architecture or "dflash2", on_gpu)


def other_target(draft: str, target: str, reason: str) -> InputError:
    return InputError(
        f"The draft {draft} was made for another target than {target}: {reason}. "
        "Name its own with --target, or train a draft for this one."
    )


def check_shapes(draft: str, config: DraftConfig, target: str, shape: TargetShape) -> None:
    for what, needed, found in (
        ("hidden size", config.hidden_size, shape.hidden_size),
        ("vocabulary size", config.vocab_size, shape.vocab_size),
        ("layer count", config.num_target_layers, shape.layers),
    ):
        if needed not in (None, found):
            raise other_target(draft, target, f"it needs {what} {needed}, not {found}")
    if not all(0 <= tap < shape.layers for tap in config.target_layer_ids):
        taps = list(config.target_layer_ids)
        raise other_target(draft, target, f"it reads the layers {taps} of {shape.layers}")

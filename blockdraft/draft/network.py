"""The draft network: a few Qwen3 layers that guess a whole block of tokens in one pass.

A block is the anchor (the last confirmed token) followed by mask tokens. Its slots attend to each
other, and to the target's features at the positions before the anchor. Training and decoding call
the same `Draft.forward`, with many anchors in a sequence or with one.
docs/concepts.md has a diagram.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad, rms_norm, silu
from torch.utils.checkpoint import checkpoint

from blockdraft.draft.attention import Angles, Attend, KeysValues, Mask, Rotary, attend, rotate
from blockdraft.draft.config import ConvolutionConfig, DraftConfig
from blockdraft.draft.heads import Head, Markov, make_confidence, make_head
from blockdraft.draft.masks import Packing, dense_mask, sparse_mask, visible_ranges
from blockdraft.draft.roles import Role
from blockdraft.target.adapter import shape_logits


class Context(NamedTuple):
    """The target's features, projected to the draft's width.

    In training each layer takes its keys and values from them inside its own forward, since a
    sharded layer has its full weights only there.
    """

    states: Tensor  # [batch, length, hidden]
    angles: Angles
    positions: Tensor  # [batch, length], with -1 for padding


class MaskedContext(NamedTuple):
    context: Context
    mask: Mask


def state_dtype(weight: Tensor) -> torch.dtype:
    """Of the residual stream and the norms. Under autocast it is fp32, even where FSDP gathers the
    weights in bf16."""
    device = weight.device.type
    is_mixed = device != "meta" and torch.is_autocast_enabled(device)
    return torch.float32 if is_mixed else weight.dtype


def narrowed(states: Tensor) -> Tensor:
    """In bf16, in code that is compiled under autocast. A fused kernel still computes in
    fp32, so this halves what is stored and adds few roundings. Eager code would round each step."""
    is_mixed = torch.compiler.is_compiling() and torch.is_autocast_enabled(states.device.type)
    return states.bfloat16() if is_mixed else states


class Draft(nn.Module):
    """Module names are those of the engines' checkpoint. The embedding and the LM head are the
    target's, unless a published draft came with its own."""

    d2t: Tensor | None  # for each row of a reduced LM head: its token's id, less the row's index
    mask_embedding: Tensor | None

    ROLES: ClassVar = {"fc": Role.FEATURE_PROJECTION, "hidden_norm": Role.NORM, "norm": Role.NORM}

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.config = config
        self.recompute = False  # activation checkpointing
        self.block_sparse = False  # whether packed rows take flex attention, or a dense mask
        self.shortlist: list[int] | None = None  # the tokens that its training covered, if known
        self.fc = nn.Linear(len(config.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = Norm(hidden, config.norm_eps)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(Layer(config) for _ in config.windows)
        self.norm = Norm(hidden, config.norm_eps)
        self.head_name: str | None = None
        if (head := make_head(config)) is not None:
            self.head_name = head.NAME
            self.add_module(head.NAME, head)
        self.confidence_head = make_confidence(config)

        rows = config.lm_head_rows
        self.embed_tokens = FrozenTable(config.vocab_size, hidden) if config.own_embedding else None
        self.lm_head = FrozenTable(rows, hidden) if config.own_lm_head else None
        offsets = torch.zeros(rows, dtype=torch.long) if config.draft_vocab_size else None
        self.register_buffer("d2t", offsets)
        self.register_buffer("mask_embedding", torch.zeros(hidden) if config.own_mask else None)

    @property
    def head(self) -> Head | None:
        return None if self.head_name is None else getattr(self, self.head_name)

    def context(self, features: Tensor, positions: Tensor | None = None) -> Context:
        """[batch, length, taps * hidden], at these positions [batch, length] or from 0 on"""
        if positions is None:
            positions = torch.arange(features.shape[1], device=features.device)[None]
        return Context(
            narrowed(self.hidden_norm(self.fc(features))), self.rotary(positions), positions
        )

    def keys_values(self, context: Context) -> list[KeysValues]:
        """Each layer's, for the KV cache that decoding keeps."""
        attentions = (module for module in self.modules() if isinstance(module, Attention))
        return [each.keys_values(context.states, context.angles) for each in attentions]

    def forward(
        self,
        table: Tensor,
        tokens: Tensor,
        anchors: Tensor,
        context: Context | Sequence[Attend],
        packing: Packing | None = None,
    ) -> Tensor:
        """The final state of each guess. -> [batch, anchors, guesses, hidden]

        `table` is the target's embedding. `tokens` and `anchors`, each [batch, anchors], are the
        anchors' ids and positions. In decoding, `context` is each layer's attention over its cache.
        """
        block = self.config.block_size
        blocks = self._embedded(table, tokens)
        positions = anchors[..., None] + torch.arange(block, device=anchors.device)
        angles = self.rotary(positions.flatten(1))

        contexts: Sequence[MaskedContext | Attend]
        if isinstance(context, Context):
            contexts = self._masked(context, anchors, packing)
        else:
            contexts = context
        if packing is not None:  # the first layer can then share the others' compiled code
            blocks.requires_grad_(torch.is_grad_enabled())

        for layer, layer_context in zip(self.layers, contexts, strict=True):
            run = partial(checkpoint, layer, use_reentrant=False) if self.recompute else layer
            blocks = run(blocks, layer_context, angles)
        return self.guess_states(blocks)

    def _embedded(self, table: Tensor, tokens: Tensor) -> Tensor:
        """Each anchor and its masks. [batch, anchors] -> [batch, anchors, block, hidden]"""
        config = self.config
        if self.embed_tokens is not None:
            table = self.embed_tokens.weight
        ids = pad(tokens[..., None], (0, config.block_size - 1), value=config.mask_token_id)
        blocks = embedding(ids, table).to(state_dtype(self.norm.weight))
        if self.mask_embedding is not None:
            is_mask = ids[..., None] == config.mask_token_id
            blocks = torch.where(is_mask, self.mask_embedding.to(blocks.dtype), blocks)
        if config.input_embedding_scale != 1:
            blocks = blocks * config.input_embedding_scale
        return blocks

    def guess_states(self, blocks: Tensor) -> Tensor:
        first_guess = self.config.block_size - self.config.guesses
        return narrowed(self.norm(blocks[:, :, first_guess:]))

    def _masked(
        self, context: Context, anchors: Tensor, packing: Packing | None
    ) -> list[MaskedContext]:
        """For each layer."""
        config = self.config
        block = config.block_size
        keys = context.positions.shape[1] + anchors.shape[1] * block
        make_mask = sparse_mask if self.block_sparse and packing is not None else dense_mask
        masks = {}
        for window, causal in set(zip(config.windows, config.causal_layers(), strict=True)):
            ranges = visible_ranges(anchors, context.positions, packing, block, window, causal)
            masks[window] = make_mask(ranges, keys)
        return [MaskedContext(context, masks[window]) for window in config.windows]

    def scale_logits(self, logits: Tensor) -> Tensor:
        """Apply the multiplier and the soft cap that some targets have."""
        return shape_logits(logits, self.config.output_multiplier, self.config.softcap)

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """The log-odds that each guess is accepted, given the token before it, if it can tell."""
        if self.confidence_head is None or not isinstance(self.head, Markov):
            return None
        return self.confidence_head(hidden, self.head.markov_w1(previous))

    def tokens_of(self, rows: Tensor) -> Tensor:
        """The target's ids for these rows of the draft's LM head."""
        return rows if self.d2t is None else rows + self.d2t[rows]

    def rows_of(self, tokens: Tensor) -> Tensor:
        """The row of the draft's LM head for each of these ids, or -1 where it has none."""
        if self.d2t is None:
            return tokens
        rows = torch.arange(len(self.d2t), device=self.d2t.device)
        by_token = rows.new_full((self.config.vocab_size,), -1)
        return by_token.scatter_(0, self.tokens_of(rows), rows)[tokens]

    def frozen_tensors(self) -> dict[str, Tensor]:
        """What a checkpoint of it holds beside the parameters."""
        buffers = self.named_buffers()
        return {name: tensor for name, tensor in buffers if not name.startswith("rotary.")}

    def part_roles(self) -> dict[str, Role]:
        """The role of each module or lone parameter that has one, by its full name."""
        roles = {}
        for prefix, module in self.named_modules():
            for name, role in getattr(module, "ROLES", {}).items():
                if getattr(module, name) is not None:
                    roles[f"{prefix}.{name}" if prefix else name] = role
        return roles

    def modules_with(self, *roles: Role) -> dict[str, Any]:
        parts = self.part_roles().items()
        return {name: self.get_submodule(name) for name, role in parts if role in roles}

    def parameter_roles(self) -> dict[str, Role]:
        """Each parameter has the role of the part that holds it."""
        parts = self.part_roles()
        roles = {}
        for name, _ in self.named_parameters():
            holder = name
            while holder and holder not in parts:
                holder = holder.rpartition(".")[0]
            roles[name] = parts[holder]
        return roles

    def parameters_with(self, *roles: Role) -> dict[str, nn.Parameter]:
        found = self.parameter_roles()
        return {name: weight for name, weight in self.named_parameters() if found[name] in roles}


class FrozenTable(nn.Module):
    """An embedding or an LM head that no optimizer or back end sees."""

    weight: Tensor

    def __init__(self, rows: int, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(rows, hidden_size))

    def forward(self, states: Tensor) -> Tensor:
        return linear(states.to(self.weight.dtype), self.weight)


class Layer(nn.Module):
    ROLES: ClassVar = {"input_layernorm": Role.NORM, "post_attention_layernorm": Role.NORM}

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        convolution = config.convolution
        self.input_layernorm = Norm(hidden, config.norm_eps)
        self.self_attn = Attention(config)
        self.attention_conv = BlockConvolution(hidden, convolution) if convolution else None
        self.post_attention_layernorm = Norm(hidden, config.norm_eps)
        self.mlp = MLP(config)
        self.mlp_conv = BlockConvolution(hidden, convolution) if convolution else None

    def forward(self, blocks: Tensor, context: MaskedContext | Attend, angles: Angles) -> Tensor:
        attention = partial(self.self_attn, context=context, angles=angles)
        for norm, convolution, sublayer in (
            (self.input_layernorm, self.attention_conv, attention),
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ):
            normed = narrowed(norm(blocks))
            blocks = blocks + (convolution(normed, sublayer) if convolution else sublayer(normed))
        return blocks


class Attention(nn.Module):
    """Queries come from the blocks. Keys and values come from the context and from the blocks."""

    ROLES: ClassVar = {
        "q_proj": Role.PROJECTION,
        "k_proj": Role.PROJECTION,
        "v_proj": Role.PROJECTION,
        "o_proj": Role.OUTPUT_PROJECTION,
        "q_norm": Role.NORM,
        "k_norm": Role.NORM,
    }

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        query_size = config.heads * config.head_dim
        key_size = config.kv_heads * config.head_dim
        self.head_dim = config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, config.attention_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, config.attention_bias)
        self.q_norm = Norm(config.head_dim, config.norm_eps)
        self.k_norm = Norm(config.head_dim, config.norm_eps)

    def split(self, states: Tensor) -> Tensor:
        """[batch, length, heads * dim] -> [batch, heads, length, dim]"""
        return states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def keys_values(self, states: Tensor, angles: Angles) -> KeysValues:
        keys = rotate(narrowed(self.k_norm(self.split(self.k_proj(states)))), angles)
        return keys, self.split(self.v_proj(states))

    def forward(self, blocks: Tensor, context: MaskedContext | Attend, angles: Angles) -> Tensor:
        states = blocks.flatten(1, 2)
        queries = rotate(narrowed(self.q_norm(self.split(self.q_proj(states)))), angles)
        if isinstance(context, MaskedContext):
            seen, mask = context
            context_keys, context_values = self.keys_values(seen.states, seen.angles)
            block_keys, block_values = self.keys_values(states, angles)
            keys = torch.cat([context_keys, block_keys], dim=2)
            values = torch.cat([context_values, block_values], dim=2)
            mixed = attend(queries, keys, values, mask)
        else:
            mixed = context(queries, *self.keys_values(states, angles))
        return self.o_proj(mixed.transpose(1, 2).flatten(2)).view_as(blocks)


class MLP(nn.Module):
    ROLES: ClassVar = {
        "gate_proj": Role.PROJECTION,
        "up_proj": Role.PROJECTION,
        "down_proj": Role.OUTPUT_PROJECTION,
    }

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(states)) * self.up_proj(states))


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        dtype = state_dtype(self.weight)
        return rms_norm(x.to(dtype), self.normalized_shape, self.weight.to(dtype), self.eps)


class BlockConvolution(nn.Module):
    """DFlash2's convolutions, one before a sublayer and one after. Built as the identity."""

    ROLES: ClassVar = {"base_kernel": Role.KERNEL, "kernel_projection": Role.KERNEL_PROJECTION}

    def __init__(self, hidden_size: int, config: ConvolutionConfig) -> None:
        super().__init__()
        kernel = config.kernel_size
        groups = hidden_size // config.group_size
        self.delta_shape = (2, kernel, groups)
        self.base_kernel = nn.Parameter(torch.zeros(2, kernel, hidden_size))
        self.kernel_projection = nn.Linear(hidden_size, 2 * kernel * groups, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, inputs: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        before, after = self.kernel_projection(inputs).unflatten(-1, self.delta_shape).unbind(-3)
        base = self.base_kernel.to(inputs.dtype)
        outputs = sublayer(convolve(inputs, base[0], before))
        return convolve(outputs, base[1], after)


def convolve(inputs: Tensor, base: Tensor, delta: Tensor) -> Tensor:
    """Mix each slot with those before it in its block.

    inputs [.., block, hidden], base [kernel, hidden], delta [.., block, kernel, groups]
    """
    groups = delta.shape[-1]
    block = inputs.shape[-2]
    inputs = inputs.unflatten(-1, (groups, -1))
    base = base.unflatten(-1, (groups, -1))
    mixed = (base[0] + delta[..., 0, :, None]) * inputs
    for lag in range(1, min(len(base), block)):
        mixed = torch.addcmul(mixed, base[lag] + delta[..., lag, :, None], delayed(inputs, lag))
    return mixed.flatten(-2)


def delayed(inputs: Tensor, lag: int) -> Tensor:
    """What stands `lag` slots earlier, or zero. [.., block, groups, channels]"""
    if not torch.compiler.is_compiling():
        return pad(inputs[..., :-lag, :, :], (0, 0, 0, 0, lag, 0))
    # Inductor stores a padded tensor, and turns a roll into mere indexing.
    slots = torch.arange(inputs.shape[-3], device=inputs.device)
    return inputs.roll(lag, dims=-3).where(slots[:, None, None] >= lag, 0)

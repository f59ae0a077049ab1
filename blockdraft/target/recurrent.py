"""The gated delta-net layers of Qwen3.5 and Qwen3-Next, over our cache.

A recurrent state cannot be masked. So a pass leaves it alone, and the accepted tokens are applied
to it after verification. Such a layer can verify a chain of guesses, but not a tree.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from blockdraft.target.attention import Pass

MOST_STEPWISE = 16  # tokens; more go through the chunked kernel


def delta_rule(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. `decay` is a logarithm, and `strength` is each write's."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as kernels

    rule = kernels.torch_chunk_gated_delta_rule
    if queries.shape[1] <= MOST_STEPWISE:
        rule = kernels.torch_recurrent_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(queries, keys, values, g=decay, beta=strength, **options)


def project(net: Any, states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's inputs, the output gates, and what decay and strength are made from."""
    if hasattr(net, "in_proj_qkv"):
        layers = net.in_proj_qkv, net.in_proj_z, net.in_proj_a, net.in_proj_b
        inputs, gates, raw_decay, raw_strength = (layer(states) for layer in layers)
        return inputs, gates, raw_decay, raw_strength
    # Qwen3-Next has two projections, whose outputs are ordered by key head.
    *qkv, gates, raw_strength, raw_decay = net.fix_query_key_value_ordering(
        net.in_proj_qkvz(states), net.in_proj_ba(states)
    )
    return torch.cat([each.flatten(2) for each in qkv], dim=-1), gates, raw_decay, raw_strength


def mix(net: Any, hidden_states: Tensor, *, blockdraft_pass: Pass, **_: Any) -> Tensor:
    """[batch, width, hidden] -> [batch, width, hidden]"""
    span = blockdraft_pass.span
    cache = blockdraft_pass.cache
    batch, width = hidden_states.shape[:2]
    inputs, gates, raw_decay, raw_strength = project(net, hidden_states)
    reach = net.conv_kernel_size - 1
    tail = inputs.new_zeros(batch, reach, inputs.shape[-1])  # the convolution's earlier inputs
    state_shape = batch, net.num_v_heads, net.head_k_dim, net.head_v_dim
    state = inputs.new_zeros(state_shape, dtype=torch.float32)
    if cache is not None and span.end > width and net.layer_idx in cache.states:
        tail, state = (stored[span.rows] for stored in cache.states[net.layer_idx])

    window = torch.cat([tail, inputs], dim=1)
    mixed = conv1d(window.mT, net.conv1d.weight, groups=window.shape[-1]).mT
    mixed = ACT2FN[net.activation](mixed)
    queries, keys, values = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    groups = net.num_v_heads // net.num_k_heads
    queries = queries.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(groups, dim=2)
    keys = keys.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(groups, dim=2)
    values = values.unflatten(-1, (-1, net.head_v_dim))
    decay = -net.A_log.float().exp() * softplus(raw_decay.float() + net.dt_bias)
    strength = raw_strength.sigmoid()
    outputs, last = delta_rule(state, queries, keys, values, decay, strength)

    def after(counts: Tensor | None) -> list[Tensor]:
        """The tail and the state once each row keeps `counts` of its tokens. None keeps all."""
        if counts is None:
            return [window[:, width:], last]
        # A token with no decay and no strength leaves the state as it is.
        rejected = (torch.arange(width, device=counts.device) >= counts[:, None])[..., None]
        places = counts[:, None] + torch.arange(reach, device=counts.device)
        kept_decay = decay.masked_fill(rejected, 0)
        kept_strength = strength.masked_fill(rejected, 0)
        _, reached = delta_rule(state, queries, keys, values, kept_decay, kept_strength)
        return [window.take_along_dim(places[..., None], dim=1), reached]

    if cache is not None:
        cache.pending[net.layer_idx] = after
    gates = gates.reshape(-1, net.head_v_dim)
    gated = net.norm(outputs.reshape_as(gates), gates)
    return net.out_proj(gated.view(batch, width, -1))


def take_over(layers: nn.ModuleList) -> None:
    """Run the delta-net layers through `mix`."""
    for layer in layers:
        if (net := getattr(layer, "linear_attn", None)) is not None:
            net.forward = partial(mix, net)

"""Qwen3.5's gated delta-net layers, over our cache.

A recurrent state cannot be masked. So a pass leaves it alone, and once the verdict is known the
accepted tokens are applied to it. Such a layer follows a chain, and no tree.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from blockdraft.target.attention import Pass

MOST_STEPWISE = 16  # tokens; more go through the chunked kernel


def delta_rule(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Queries, keys, values, log-decays and write strengths -> the outputs and the last state."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as kernels

    rule = kernels.torch_chunk_gated_delta_rule
    if inputs[0].shape[1] <= MOST_STEPWISE:
        rule = kernels.torch_recurrent_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(*inputs[:3], g=inputs[3], beta=inputs[4], **options)


def mix(net: Any, hidden_states: Tensor, *, blockdraft_pass: Pass, **_: Any) -> Tensor:
    """[batch, width, hidden] -> [batch, width, hidden]"""
    span, cache = blockdraft_pass.span, blockdraft_pass.cache
    batch, width = hidden_states.shape[:2]
    inputs, reach = net.in_proj_qkv(hidden_states), net.conv_kernel_size - 1
    tail = inputs.new_zeros(batch, reach, inputs.shape[-1])
    shape = batch, net.num_v_heads, net.head_k_dim, net.head_v_dim
    state = inputs.new_zeros(shape, dtype=torch.float32)
    if cache is not None and span.end > width and net.layer_idx in cache.states:
        tail, state = (stored[span.rows] for stored in cache.states[net.layer_idx])

    window = torch.cat([tail, inputs], dim=1)
    mixed = conv1d(window.mT, net.conv1d.weight, groups=window.shape[-1]).mT
    *pair, values = ACT2FN[net.activation](mixed).split([net.key_dim] * 2 + [net.value_dim], -1)
    groups = net.num_v_heads // net.num_k_heads
    pair = [x.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(groups, dim=2) for x in pair]
    values = values.unflatten(-1, (-1, net.head_v_dim))
    decay = -net.A_log.float().exp() * softplus(net.in_proj_a(hidden_states).float() + net.dt_bias)
    strength = net.in_proj_b(hidden_states).sigmoid()
    outputs, last = delta_rule(state, *pair, values, decay, strength)

    def after(counts: Tensor | None) -> list[Tensor]:
        if counts is None:
            return [window[:, width:], last]
        # A token with no decay and no strength leaves the state as it is.
        kept = (torch.arange(width, device=counts.device) < counts[:, None])[..., None]
        places = counts[:, None] + torch.arange(reach, device=counts.device)
        _, reached = delta_rule(state, *pair, values, decay * kept, strength * kept)
        return [window.take_along_dim(places[..., None], dim=1), reached]

    if cache is not None:
        cache.pending[net.layer_idx] = after
    gates = net.in_proj_z(hidden_states).reshape(-1, net.head_v_dim)
    return net.out_proj(net.norm(outputs.reshape_as(gates), gates).view(batch, width, -1))


def take_over(layers: nn.ModuleList) -> None:
    for layer in layers:
        if (net := getattr(layer, "linear_attn", None)) is not None:
            net.forward = partial(mix, net)

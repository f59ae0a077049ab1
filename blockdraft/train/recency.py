"""Recency heads: attention heads that start by reading the target's newest feature.

A draft sees the target's state only through attention, and would take hundreds of steps to learn
to look one position back. So some heads of its first layer are set to do that, in ordinary weights:

1. A few channels of the context are made constant.
2. A head's key reads that constant, and its query reads one in the block's inputs. After the head
   norms both are fixed vectors, so under RoPE their score depends on their distance alone.
3. The two vectors are chosen so that a nearer key scores higher, at any distance up to a limit.

Training is free to change all of it.
"""

from functools import cache
from math import ceil, pi

import torch
from torch import Tensor

from blockdraft.draft.network import Attention, Draft

STEADY_SHARE = 1 / 36  # of the context's channels
STEADY_SIZE = 2.0  # in RMS of the other channels
HIGHEST_SCORE = 64.0  # that a query and a key could reach
FIXED_PART = 3.0  # of a query or key, in RMS of a random projection
RANDOM_PART = 0.3
RIDGE = 0.01
FIT_STEPS = 300
MARGIN = 3.0  # the fit's temperature, which leaves room for the noise in real queries and keys
FITTED_GUESSES = 7  # later ones are seldom reached
FITTED_BLOCKS = 512


@torch.no_grad()
def set_recency_heads(
    draft: Draft, table: Tensor, features: Tensor, tokens: Tensor, share: float, length: int
) -> None:
    """Set this share of the first layer's heads, for sequences of up to `length` tokens.

    `features` [positions, taps * hidden] and `tokens` [count] are samples of the training data, and
    `table` is the target's embedding.
    """
    config = draft.config
    attention = next(each for each in draft.modules() if isinstance(each, Attention))
    kv_heads = max(1, round(share * config.kv_heads))
    heads = kv_heads * config.heads // config.kv_heads

    steady = ridge(features, features.new_ones(len(features)))
    size = STEADY_SIZE * (features @ draft.fc.weight.T).std(dim=1).median()
    draft.fc.weight[: ceil(STEADY_SHARE * config.hidden_size)] = size * steady

    context = draft.hidden_norm(features @ draft.fc.weight.T)
    blocks = block_inputs(draft, attention, table, tokens)
    is_context = torch.cat([context.new_ones(len(context)), blocks.new_zeros(len(blocks))])
    key_reader = ridge(torch.cat([context, blocks]), is_context)
    query_reader = ridge(blocks, blocks.new_ones(len(blocks)))

    frequencies = turning_frequencies(draft, length)
    nearest = 1 + config.block_size - config.guesses  # from the newest feature to the first guess
    query, key = fixed_vectors(tuple(frequencies.tolist()), config.head_dim, nearest, length)
    is_used = (torch.arange(config.head_dim // 2) < len(frequencies)).repeat(2).to(table.device)
    scale = FIXED_PART * (context @ attention.k_proj.weight.T).std() * config.head_dim**0.5
    for projection, count, vector, reader in (
        (attention.q_proj, heads, query, query_reader),
        (attention.k_proj, kv_heads, key, key_reader),
    ):
        by_head = projection.weight.view(-1, config.head_dim, config.hidden_size)
        by_head[:count] *= RANDOM_PART
        by_head[:count] += scale * torch.outer(vector.to(reader.device), reader)
        # All heads share the norms' weights, so the others start on the channels that are left.
        by_head[count:, is_used] = 0

    gain = (HIGHEST_SCORE / config.head_dim**0.5) ** 0.5
    attention.q_norm.weight[is_used] = gain
    attention.k_norm.weight[is_used] = gain


def ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Weights that map each row to its output. The dual form suits few rows of many channels."""
    gram = inputs @ inputs.T
    gram.diagonal().add_(RIDGE * len(inputs))
    return inputs.T @ torch.linalg.solve(gram.double(), outputs.double()).float()


def block_inputs(draft: Draft, attention: Attention, table: Tensor, tokens: Tensor) -> Tensor:
    """What the attention receives for blocks after these tokens. [rows, hidden]"""
    tokens = tokens[:: ceil(len(tokens) / FITTED_BLOCKS), None]
    received = []
    hook = attention.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0]))
    context = draft.context(table.new_zeros(len(tokens), 1, draft.fc.in_features).float())
    draft(table, tokens, torch.ones_like(tokens), context)
    hook.remove()
    return received[0][:, :, :3].flatten(0, 2)  # from the third slot on, all are alike


def turning_frequencies(draft: Draft, length: int) -> Tensor:
    """RoPE's frequencies that turn at least half a circle within `length`, which can tell any two
    of its positions apart. A quarter of all is left to the other heads."""
    half = draft.config.head_dim // 2
    frequencies = draft.rotary.frequency_bits.view(torch.float32)[:half].cpu()
    count = int((frequencies * length >= pi).sum())
    return frequencies[: max(1, min(count, 3 * half // 4))]


@cache  # drafts of one shape share the fit
def fixed_vectors(
    turning: tuple[float, ...], dim: int, nearest: int, length: int
) -> tuple[Tensor, Tensor]:
    """A query and a key of unit length, [dim] each, for which the nearest key scores highest.

    Their score at a distance d is the sum of a cos(f d) + b sin(f d) over the frequencies f. The
    coefficients are fitted to the attention that each guess pays to the newest feature.
    """
    frequencies = torch.tensor(turning, dtype=torch.float32)
    distances = nearest + torch.arange(length + FITTED_GUESSES)
    angles = distances[:, None] * frequencies
    waves = torch.cat([angles.cos(), angles.sin()], dim=1)
    rivals = torch.full((2,), 2 * HIGHEST_SCORE / dim**0.5)  # the block's own keys, at their best

    def normalized(raw: Tensor) -> Tensor:
        return raw / raw.norm(dim=0).sum()

    with torch.enable_grad():
        raw = torch.stack([torch.ones_like(frequencies), torch.zeros_like(frequencies)])
        optimizer = torch.optim.Adam([raw.requires_grad_()], lr=0.03)
        for _ in range(FIT_STEPS):
            scores = HIGHEST_SCORE * waves @ normalized(raw).flatten()
            loss = scores.new_zeros(())
            for guess in range(FITTED_GUESSES):
                log_attention = (torch.cat([scores[guess:], rivals]) / MARGIN).log_softmax(dim=0)
                loss = loss - 0.7**guess * log_attention[0]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    cosines, sines = normalized(raw.detach())
    amplitudes = torch.hypot(cosines, sines).sqrt()
    query = torch.zeros(2, dim // 2)
    key = torch.zeros(2, dim // 2)
    query[:, : len(frequencies)] = torch.stack([cosines, -sines]) / amplitudes.clamp(min=1e-9)
    key[0, : len(frequencies)] = amplitudes
    return query.flatten(), key.flatten()

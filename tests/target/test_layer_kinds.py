"""Every family's logits and cache, on each path that a device may take."""

import pytest
import torch

from blockdraft.errors import InputError
from blockdraft.target.adapter import PREFILL_CHUNK, Target
from blockdraft.target.cache import Span
from blockdraft.target.loading import load_model
from blockdraft.target.packing import TILE, Piece
from tests import tiny
from tests.families import FAMILIES, GEMMA4, build, plain, publish

# Soft caps, sinks, chunks, recurrent layers, and keys of another size than values.
MASKED = {"gemma2", "gpt_oss", "llama4", "deepseek_v3", "kimi_k25", "kimi_vl", "qwen3_next"}
FUSED = {"llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl", "qwen3_vl"}
CONTEXT = 10
PATHS = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 2, 3, 4]]  # from a tree's root to each of its nodes
CLOSE = {"atol": 2e-3, "rtol": 1e-3}


def tree_span(first_slot):
    ancestors = torch.tensor([[node in path for node in range(len(PATHS))] for path in PATHS])
    positions = torch.tensor([[CONTEXT + len(path) - 1 for path in PATHS]])
    slots = first_slot + CONTEXT + torch.arange(len(PATHS))[None]
    return Span(slice(0, 1), slots, positions, CONTEXT + len(PATHS), ancestors[None])


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_prefill_in_chunks_and_a_tree_give_the_logits_of_transformers(
    name, tmp_path, monkeypatch
):
    monkeypatch.setitem(PREFILL_CHUNK, "cpu", 7)
    family = FAMILIES[name]
    model = publish(family, tmp_path)
    target = Target(load_model(str(tmp_path), torch.float32), name, flat=True)
    assert target.is_flat == (name not in MASKED and not name.startswith("qwen3_5"))
    assert target.is_fused == (family.text.get("model_type", family.model_type) in FUSED)
    assert target.probed.bytes_per_token() == 4 * target.shape.cached_values

    context, nodes = tiny.ids(CONTEXT), tiny.ids(len(PATHS), seed=1)
    expected = model(context[None]).logits
    after_paths = [model(torch.cat([context, nodes[path]])[None]).logits[0, -1] for path in PATHS]
    rows = target.new_cache(1, 16)
    ways = [(0, rows, target.prefill(context[None], 0, rows, ()))]
    if target.is_flat:
        flat = target.new_flat_cache(TILE + 16)
        ways.append((TILE, flat, target.prefill_packed([Piece(context, 0, TILE)], flat, ())))
    for first_slot, cache, passes in ways:
        hidden = torch.cat([hidden for _, hidden, _ in passes], dim=1)
        torch.testing.assert_close(target.logits(hidden), expected, **CLOSE)
        if not target.shape.is_recurrent:
            hidden, _ = target(nodes[None], tree_span(first_slot), cache)
            torch.testing.assert_close(target.logits(hidden)[0], torch.stack(after_paths), **CLOSE)


def test_gemma_4s_largest_heads_keep_it_from_flash_attention():
    model = build(plain("", "gemma4_text", GEMMA4 | {"global_head_dim": 512}).stated)
    assert not Target(model, "tiny", flat=True).is_flat


def test_a_bf16_mixture_is_refused_for_a_fault_and_not_for_a_token_that_changes_experts(tmp_path):
    publish(FAMILIES["kimi_vl"], tmp_path)  # its router has a near tie on the first probe
    assert Target(load_model(str(tmp_path), torch.bfloat16), "tiny").dtype == torch.bfloat16

    def without_positions(_, arguments, options):
        return arguments, options | {"position_ids": None}

    faulty = load_model(str(tmp_path), torch.bfloat16)
    faulty.model.register_forward_pre_hook(without_positions, with_kwargs=True)
    with pytest.raises(InputError, match="its logits change after a rollback"):
        Target(faulty, "tiny")

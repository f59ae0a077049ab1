"""What is derived from the configs of models at their full size."""

import pytest
from transformers import AutoConfig

from blockdraft.target.loading import count_layer_weights, load_shape

GEMMA4_MOE = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
MAVERICK = {"num_local_experts": 128, "interleave_moe_layer_step": 2}


def saved(folder, family, changes):
    """transformers' defaults are the sizes of a published model."""
    AutoConfig.for_model(family, **changes).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "changes", "heads", "mlp_size", "rope_theta"),
    [
        ("gemma4_text", GEMMA4_MOE, (16, 8, 256), 8 * 704, 1e6),
        ("qwen3_next", {}, (16, 2, 256), 5632, 1e4),
        ("llama4", {}, (40, 8, 128), 16384, 5e5),
        ("mistral3", {}, (32, 8, 128), 32768, 1e9),
        ("mistral4", {}, (32, 8, 128), 12288, 1e4),
        ("kimi_k25", {}, (128, 8, 128), 18432, 1e4),
        ("gpt_oss", {}, (64, 8, 64), 4 * 2880, 1.5e5),
        ("minimax_m2", {}, (48, 8, 128), 8 * 1536, 5e6),
        ("mixtral", {}, (32, 8, 128), 14336, 1e6),
    ],
)
def test_a_draft_gets_grouped_heads_and_an_mlp_wider_than_its_states(
    family, changes, heads, mlp_size, rope_theta, tmp_path
):
    shape = load_shape(saved(tmp_path, family, changes))
    assert (shape.heads, shape.kv_heads, shape.head_dim) == heads
    assert shape.mlp_size == mlp_size > shape.hidden_size
    assert shape.rope_theta == rope_theta


@pytest.mark.parametrize(
    ("family", "changes", "published", "active"),
    [
        ("gemma4_text", GEMMA4_MOE, 25.2, 3.8),
        ("llama4_text", MAVERICK, 400, 17),
        ("deepseek_v3", {}, 671, 37),
        ("gpt_oss", {}, 116.8, 5.7),  # 5.1 billion, and the embedding
    ],
)
def test_a_mixtures_weights_are_counted_as_its_makers_do(
    family, changes, published, active, tmp_path
):
    name = saved(tmp_path, family, changes)
    shape = load_shape(name)
    tables = (1 if family == "gemma4_text" else 2) * shape.vocab_size * shape.hidden_size
    billions = [(count + tables) / 1e9 for count in count_layer_weights(name)]
    assert billions == pytest.approx([published, active], rel=0.03)

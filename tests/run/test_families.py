"""Every family of targets, from its folder through a whole run to transformers' own text."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from blockdraft import Speculator
from blockdraft.formats.reading import read_config
from tests import tiny

WINDOW = 5
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VISION = {"hidden_size": 16, "intermediate_size": 16}
SIGLIP = VISION | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
FAMILIES = {
    "llama, untied": ("llama", {"tie_word_embeddings": False, "rope_parameters": LLAMA3}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2, padded": ("qwen2", {"vocab_size": 320, "use_sliding_window": True, **ALTERNATING}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3, several ends": ("qwen3", {"eos_token_id": [tiny.END, *range(1, 256, 11)]}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "gemma": ("gemma", {}),
    "gemma2": (
        "gemma2",
        ALTERNATING | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", ALTERNATING),
    "gpt2, no spare token": ("gpt2", {"vocab_size": 256, "eos_token_id": None}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", EXPERTS),
    "gemma3, multimodal": (
        "gemma3",
        {
            "text_config": tiny.SIZES | ALTERNATING,
            "vision_config": SIGLIP,
            "mm_tokens_per_image": 4,
        },
    ),
    "qwen3_5, multimodal": (
        "qwen3_5",
        {
            "text_config": tiny.SIZES | tiny.DELTA_NET,
            "vision_config": VISION | {"depth": 1, "num_heads": 2},
        },
    ),
}


def save_target(folder, family, changes):
    if "text_config" in changes:
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **changes)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = tiny.model(family, **{"eos_token_id": tiny.END} | changes)
    model.save_pretrained(folder)
    is_bare = changes.get("vocab_size") == 256
    (tiny.tokenizer(None, []) if is_bare else tiny.tokenizer()).save_pretrained(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_trained_draft_gives_the_text_of_transformers_generate(name, cli, prompts, tmp_path):
    target, run = tmp_path / "target", tmp_path / "run"
    save_target(target, *FAMILIES[name])
    flags = "--data", prompts, "--max-new-tokens", 3 * WINDOW, "--max-prompts", 4
    cli("prepare", "--target", target, "--out", run, *flags)
    flags = "--steps", 20, "--block-size", 4, "--global-batch", 2, "--learning-rate", 0.01
    cli("train", "--out", run, *flags)
    config, _ = read_config(str(run / "draft"))
    assert 0 <= config.mask_token_id < config.vocab_size

    model = AutoModelForCausalLM.from_pretrained(target, attn_implementation="eager")
    speculator = Speculator.from_pretrained(run / "draft")
    asked = [sample.prompt for sample in tiny.stored_samples(run)] + [tiny.ids(2).tolist()]
    expected = [tiny.reference_answer(model, prompt, 4 * WINDOW) for prompt in asked]
    assert max(map(len, expected)) > 2 * WINDOW
    for way in ({"chain": True}, {"tree_nodes": 4}):
        results = speculator.generate(asked, 4 * WINDOW, **way)
        assert [result.tokens for result in results] == expected
        produced = [count for result in results for count in result.produced]
        assert max(produced) > 1
    if "several ends" in name:
        assert len({tokens[-1] for tokens in expected if len(tokens) < 4 * WINDOW}) > 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [("lfm2", {"layer_types": ["conv", "full_attention"] * 2}), ("mamba", {}), ("t5", {})],
)
def test_another_target_is_refused_by_name_from_its_config(family, changes, cli, prompts, tmp_path):
    sizes = tiny.SIZES if changes else {}
    AutoConfig.for_model(family, **sizes | changes).save_pretrained(tmp_path / "target")
    tiny.tokenizer().save_pretrained(tmp_path / "target")
    flags = "--target", tmp_path / "target", "--data", prompts, "--out", tmp_path / "run"
    assert f"(model_type {family})" in cli("run", *flags, status=2).err

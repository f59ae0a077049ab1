"""The families of targets, each as a tiny checkpoint that is laid out like its maker's.

`tests/run/test_families.py` takes every one through a whole run, and `docs/targets.py` lists them.
"""

import copy
import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

WINDOW = 5
SIZES = tiny.SIZES | {"eos_token_id": tiny.END}
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}

SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
MSCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
# Mistral's newer models scale their queries in steps, of which the first is here after 8 tokens.
STEPPED = MSCALED | {
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.5,
}
THREE_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
LONGROPE = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 128,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [1.0, 3.0, 9.0]},
}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24}
ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
MLA = ROUTED_EXPERTS | {
    "num_key_value_heads": 4,
    "head_dim": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
SQUARE_MLA = MLA | {"qk_nope_head_dim": 4}  # keys as large as values
GEMMA4 = ALTERNATING | {
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_LARGE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GEMMA4_MOE = GEMMA4_LARGE | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
LLAMA4 = LOCAL_EXPERTS | {
    "num_experts_per_tok": 1,
    "intermediate_size_mlp": 48,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": WINDOW + 1,
    "no_rope_layers": [1, 0, 1, 0],
    "attn_temperature_tuning": True,
    "floor_scale": 4,
    "attn_scale": 0.5,
    "rope_scaling": LLAMA3,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 4.0,
}

VISION = {"hidden_size": 16, "intermediate_size": 16}
VIT = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
SIGLIP = VIT | {"image_size": 8}
PIXTRAL = SIGLIP | {"model_type": "pixtral", "head_dim": 8}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN3_VISION = QWEN_VISION | {"deepstack_visual_indexes": [0]}
GEMMA4_VISION = VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
LLAMA4_VISION = SIGLIP | dict.fromkeys(
    ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16
)


@dataclass(frozen=True)
class Family:
    title: str  # its row in the docs
    stated: dict = field(repr=False)  # its config.json
    prefix: str = "model."  # of the text model's tensors, as they are published

    @property
    def model_type(self):
        return self.stated["model_type"]

    @property
    def text(self):
        return self.stated.get("text_config", self.stated)


def plain(title, model_type, changes=None, prefix="model."):
    return Family(title, {"model_type": model_type} | SIZES | (changes or {}), prefix)


def wrapped(title, model_type, text, vision, prefix="language_model.model.", **top):
    stated = {"model_type": model_type, "text_config": SIZES | text, "vision_config": vision}
    return Family(title, stated | top, prefix)


INNER = "model.language_model."
FAMILIES = {
    "llama, untied": plain("Llama 2 and 3", "llama", UNTIED | {"rope_parameters": LLAMA3}),
    "llama, tied": plain("Llama 2 and 3", "llama", TIED),
    "llama4": wrapped("Llama 4", "llama4", LLAMA4, LLAMA4_VISION),
    "mistral": plain("Mistral", "mistral", {"sliding_window": WINDOW}),
    "mistral3, mistral": wrapped(
        "Mistral Small 3",
        "mistral3",
        {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
        PIXTRAL,
        **UNTIED,
    ),
    "mistral3, ministral3": wrapped(
        "Ministral 3",
        "mistral3",
        TIED | {"model_type": "ministral3", "rope_parameters": STEPPED},
        PIXTRAL,
    ),
    "mistral3, mistral4": wrapped(
        "Mistral Small 4",
        "mistral3",
        SQUARE_MLA | {"model_type": "mistral4", "head_dim": 8, "rope_parameters": STEPPED},
        PIXTRAL,
        **UNTIED,
    ),
    "qwen2, padded": plain(
        "Qwen2 and 2.5", "qwen2", {"vocab_size": 320, "use_sliding_window": True, **ALTERNATING}
    ),
    "qwen2_5_vl": plain(  # its text model's settings stand at the top
        "Qwen2.5-VL",
        "qwen2_5_vl",
        TIED
        | {
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
            "vision_config": QWEN_VISION,
        },
    ),
    "qwen3, yarn": plain("Qwen3 and its MoE", "qwen3", {"rope_parameters": YARN}),
    "qwen3, several ends": plain(
        "Qwen3 and its MoE", "qwen3", {"eos_token_id": [tiny.END, *range(1, 256, 11)]}
    ),
    "qwen3_moe": plain("Qwen3 and its MoE", "qwen3_moe", EXPERTS),
    "qwen3_vl": wrapped(
        "Qwen3-VL",
        "qwen3_vl",
        TIED | {"head_dim": 16, "rope_scaling": THREE_AXES},
        QWEN3_VISION,
        INNER,
        **TIED,
    ),
    "qwen3_vl_moe": wrapped(
        "Qwen3-VL MoE",
        "qwen3_vl_moe",
        EXPERTS | {"head_dim": 16, "moe_intermediate_size": 8, "rope_scaling": THREE_AXES},
        QWEN3_VISION,
        INNER,
        **UNTIED,
    ),
    "qwen3_next": plain(
        "Qwen3-Next",
        "qwen3_next",
        EXPERTS | tiny.DELTA_NET | {"shared_expert_intermediate_size": 16},
    ),
    "qwen3_5": plain("Qwen3.5 and its MoE", "qwen3_5_text", tiny.DELTA_NET),
    "qwen3_5_moe": plain("Qwen3.5 and its MoE", "qwen3_5_moe_text", EXPERTS | tiny.DELTA_NET),
    "qwen3_5, multimodal": wrapped(
        "Qwen3.5 and its MoE", "qwen3_5", tiny.DELTA_NET, QWEN_VISION, INNER
    ),
    "gemma": plain("Gemma 1 to 3", "gemma"),
    "gemma2": plain(
        "Gemma 1 to 3",
        "gemma2",
        ALTERNATING | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": plain("Gemma 1 to 3", "gemma3_text", ALTERNATING),
    "gemma3, multimodal": wrapped(
        "Gemma 1 to 3", "gemma3", ALTERNATING, SIGLIP, mm_tokens_per_image=4
    ),
    "gemma4, shared keys": wrapped("Gemma 4", "gemma4", GEMMA4_SMALL, GEMMA4_VISION, INNER),
    "gemma4, moe": plain("Gemma 4", "gemma4_text", GEMMA4_MOE),
    "gemma4_unified": wrapped("Gemma 4", "gemma4_unified", GEMMA4_LARGE, None, INNER),
    "gpt2, no spare token": plain(
        "GPT-2",
        "gpt2",
        {"vocab_size": 256, "eos_token_id": None, "num_key_value_heads": None},
        "transformer.",
    ),
    "gpt_oss": plain("gpt-oss", "gpt_oss", ALTERNATING | LOCAL_EXPERTS | {"rope_scaling": YARN}),
    "deepseek_v3": plain("DeepSeek-V3", "deepseek_v3", MLA | {"rope_scaling": MSCALED}),
    "kimi_k25": wrapped("Kimi K2.5", "kimi_k25", MLA | {"model_type": "kimi_k2"}, VIT, **UNTIED),
    "kimi_vl": wrapped(
        "Kimi-VL",
        "kimi_vl",
        MLA | {"q_lora_rank": None},
        {"model_type": "moonvit"},
        auto_map={"AutoConfig": "configuration_kimi_vl.KimiVLConfig"},
        **UNTIED,
    ),
    "glm4": plain("GLM-4", "glm4", {"partial_rotary_factor": 0.5}),
    "glm4_moe": plain(
        "GLM-4.5 to 4.7",
        "glm4_moe",
        ROUTED_EXPERTS
        | {"partial_rotary_factor": 0.5, "use_qk_norm": True, "attention_bias": True},
    ),
    "minimax_m2": plain(
        "MiniMax-M2", "minimax_m2", LOCAL_EXPERTS | {"rotary_dim": 4, "partial_rotary_factor": 0.5}
    ),
    "phi4": plain("Phi-3 and Phi-4", "phi3", TIED | LONGROPE),
    "granite": plain("Granite 3", "granite", GRANITE),
}


def build(stated):
    """transformers' own model for a config.json."""
    changes = copy.deepcopy(stated)
    config = AutoConfig.for_model(changes.pop("model_type"), **changes)
    loader = AutoModelForImageTextToText if "vision_config" in stated else AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as initialized, a state is forgotten within a token
            weight.data.fill_(-3)
    return model.eval()


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.contiguous() for name, each in change(load_file(path)).items()}
    save_file(tensors, path, {"format": "pt"})


def as_kimi_vl(tensors):
    inner = {f"language_model.{name}": each for name, each in tensors.items()}
    return inner | {"vision_tower.patch_embed.proj.weight": torch.ones(4, 3, 2, 2)}


def as_kimi_k25(tensors):
    return {
        name.replace(".model.blocks.", ".model.layers."): each for name, each in tensors.items()
    }


def as_qwen3_vl_moe(tensors):
    return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}


# Where `save_pretrained` does not write what the makers publish.
LAYOUTS = {"kimi_vl": as_kimi_vl, "kimi_k25": as_kimi_k25, "qwen3_vl_moe": as_qwen3_vl_moe}


def publish(family, folder):
    """Write the checkpoint with its tokenizer. Returns the model, which no loader has touched."""
    if family.model_type == "kimi_vl":  # transformers has no class for the wrapper
        model = build(family.text | {"model_type": "deepseek_v3"})
    else:
        model = build(family.stated)
    model.save_pretrained(folder)
    if family.model_type in LAYOUTS:
        rewrite_tensors(folder, LAYOUTS[family.model_type])
    (folder / "config.json").write_text(json.dumps(family.stated))
    names = load_file(folder / "model.safetensors")
    assert any(name.startswith((f"{family.prefix}layers.", f"{family.prefix}h.")) for name in names)
    is_bare = family.text["vocab_size"] == 256
    (tiny.tokenizer(None, []) if is_bare else tiny.tokenizer()).save_pretrained(folder)
    return model

"""The text model of a checkpoint: which of transformers' classes loads it, and where it lies.

A multimodal wrapper is loaded by its own class, which knows its maker's tensor names and whether
its head is tied. Its encoders for images and sound are then dropped.
"""

from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from blockdraft.errors import InputError
from blockdraft.target.shape import CHOOSE_ANOTHER, USE_A_SERVER, unsupported

# These are published with code of their own, but their text model is DeepSeek-V3's.
LIKE_DEEPSEEK_V3 = ("kimi_k2", "kimi_vl")
# The digests that stored runs and drafts hold for these were taken over their encoders too.
KEEP_ENCODERS = ("gemma3", "fuyu", "got_ocr2", "moss_transcribe_diarize")


def read_config(name: str, location: str) -> Any:
    stated, _ = PreTrainedConfig.get_config_dict(location)
    model_type = stated.get("model_type")
    if isinstance(model_type, str) and model_type not in CONFIG_MAPPING:
        if model_type in LIKE_DEEPSEEK_V3:
            return as_deepseek_v3(stated)
        raise InputError(
            f"The target {name} has the model_type {model_type}, which this release of "
            "transformers lacks, and a model's own code is never run. Upgrade transformers if it "
            f"is new. {USE_A_SERVER}"
        )
    return AutoConfig.from_pretrained(location, trust_remote_code=False)


def as_deepseek_v3(stated: dict[str, Any]) -> Any:
    text = stated | (stated.get("text_config") or {})
    others = ("model_type", "auto_map", "text_config", "vision_config")
    return CONFIG_MAPPING["deepseek_v3"].from_dict(
        {key: value for key, value in text.items() if key not in others}
    )


def renamed_tensors(config: Any) -> dict[str, str] | None:
    """Kimi-VL's text model is loaded without its wrapper, so its tensors lose their prefix."""
    return {r"^language_model\.": ""} if config.model_type == "deepseek_v3" else None


def auto_class(name: str, config: Any) -> Any:
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    reason = f"it is no causal language model (model_type {config.model_type})"
    raise unsupported(name, reason, CHOOSE_ANOTHER)


def empty_model(name: str, config: Any) -> Any:
    """With sizes alone."""
    with torch.device("meta"):
        return auto_class(name, config).from_config(config, trust_remote_code=False)


def decoder_of(model: Any) -> Any:
    """The embedding, the layers and the last norm, without the head."""
    decoder = model.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4's `get_decoder` gives the whole language model
        return getattr(decoder, "model", decoder)
    return decoder


def drop_encoders(model: Any) -> Any:
    """Remove all of a multimodal wrapper that text does not pass through."""
    is_wrapper = model.config.get_text_config() is not model.config
    if is_wrapper and model.config.model_type not in KEEP_ENCODERS:
        keep_only(model, {decoder_of(model), model.get_output_embeddings()})
    return model


def keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
        elif child not in kept:
            keep_only(child, kept)

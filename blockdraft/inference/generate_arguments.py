"""Read the arguments of transformers' `generate`, and refuse those that the engine cannot follow.

Sampling is read from the logits processors that `generate` has built, not from its config. So an
option that a later transformers adds is refused, where it would otherwise go unnoticed.
"""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin

from blockdraft.config import Sampling
from blockdraft.errors import InputError

# The processors that the engine applies, in its order. Each keeps its value under the given name.
APPLIED_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
OPTION_OF_PROCESSOR = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "MinLengthLogitsProcessor": "min_length or min_new_tokens",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
    "TopHLogitsWarper": "top_h",
    "TypicalLogitsWarper": "typical_p",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "WatermarkLogitsProcessor": "watermarking_config",
}
REFUSED_IN_CONFIG = (
    *("constraints", "force_words_ids", "penalty_alpha", "dola_layers"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
)
# What `generate` makes for the model's forward by itself. The engine has its own of each.
PREPARED_INPUTS = (
    *("attention_mask", "position_ids", "cache_position", "logits_to_keep"),
    *("use_cache", "cache", "past_key_values"),
)
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # of a multimodal model: 0 marks text


def refused(option: str) -> InputError:
    return InputError(
        f"with_draft does not support {option}. Unset it, or generate without custom_generate."
    )


def callers_arguments() -> dict[str, Any]:
    """The arguments of the `generate` that is running, as its caller wrote them.

    transformers hands a callable neither `streamer`, `tokenizer`, `assistant_model` nor
    `synced_gpus`, whatever its signature. Only the stack has them, and a streamer that is left
    unfed would keep its reader waiting for ever.
    """
    code = inspect.unwrap(GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        raise InputError("Pass the result of with_draft to model.generate, as custom_generate.")
    named = {name: frame.f_locals[name] for name in ("streamer", "assistant_model", "synced_gpus")}
    # `generate` has removed the tokenizer from its own keywords. Its decorator still has them all.
    return frame.f_locals["kwargs"] | frame.f_back.f_locals.get("kwargs", {}) | named


def check_options(config: Any, given: dict[str, Any]) -> None:
    if (config.num_beams or 1) > 1:
        raise refused("num_beams")
    if config.cache_implementation == "quantized":
        raise refused('cache_implementation="quantized"')
    for name in REFUSED_IN_CONFIG:
        if getattr(config, name, None):
            raise refused(name)
    if given["synced_gpus"]:
        raise refused("synced_gpus")
    if given.get("cache") is not None or given.get("past_key_values") is not None:
        raise refused("a cache of the caller's (cache, past_key_values)")
    # Images are named as they were given, since `generate` may have encoded them by now.
    for name in ("assistant_model", "inputs_embeds", "pixel_values"):
        if given.get(name) is not None:
            raise refused(name)


def check_inputs(model: Any, inputs: dict[str, Any]) -> None:
    """`inputs` are the keywords that plain `generate` would pass to the model's forward."""
    is_multimodal = model.config.get_text_config() is not model.config
    for name, value in inputs.items():
        is_unset = value is None or value is False or (isinstance(value, dict) and not value)
        if is_unset or name in PREPARED_INPUTS:
            continue
        if not (is_multimodal and name in TOKEN_TYPES and not value.any()):
            raise refused(name)


def prompts_of(input_ids: Tensor, inputs: dict[str, Any]) -> list[list[int]]:
    """Each row without its padding."""
    mask = inputs.get("attention_mask")
    if mask is None:
        mask = torch.ones_like(input_ids)
    mask = mask.bool().cpu()
    if mask.shape != input_ids.shape:
        raise InputError("attention_mask must have the shape of input_ids. Pass whole prompts.")
    if not mask[:, -1:].all() or (mask[:, :-1] & ~mask[:, 1:]).any():
        raise InputError(
            "with_draft needs an attention_mask that hides only padding on the left. "
            'Tokenize with padding_side="left".'
        )
    positions = inputs.get("position_ids")
    if positions is not None and ((positions.cpu() != mask.cumsum(dim=-1) - 1) & mask).any():
        raise refused("position_ids")
    return [row[kept].tolist() for row, kept in zip(input_ids.cpu(), mask, strict=True)]


def sampling_of(processors: list[Any], do_sample: bool) -> Sampling:
    values: dict[str, Any] = {}
    remaining = list(APPLIED_PROCESSORS)
    for processor in processors:
        kind = type(processor)
        name = kind.__name__
        if kind is transformers.LogitNormalization and processor is processors[-1]:
            continue  # it changes no probability
        if kind not in APPLIED_PROCESSORS:
            raise refused(OPTION_OF_PROCESSOR.get(name, f"the logits_processor {name}"))
        keeps_more = getattr(processor, "min_tokens_to_keep", 1) != 1
        is_soft = getattr(processor, "filter_value", -math.inf) != -math.inf
        if kind not in remaining or keeps_more or is_soft:
            raise InputError(
                f"with_draft cannot apply {name} as logits_processor gives it. "
                "Pass its value as a keyword of generate."
            )
        remaining = remaining[remaining.index(kind) + 1 :]
        values[APPLIED_PROCESSORS[kind]] = getattr(processor, APPLIED_PROCESSORS[kind])

    penalty = values.pop("penalty", 1.0)
    if not do_sample:  # no warper changes which token is the likeliest
        return Sampling(repetition_penalty=penalty)
    values.setdefault("temperature", 1.0)
    return Sampling(repetition_penalty=penalty, **values)


def check_penalty(processors: list[Any], input_ids: Tensor, prompts: list[list[int]]) -> None:
    """The engine penalizes the tokens of the prompt. transformers 5.17 adds those that pad it."""
    for processor in processors:
        if type(processor) is not transformers.RepetitionPenaltyLogitsProcessor:
            continue
        skipped = processor.prompt_ignore_length
        starts = torch.as_tensor(0 if skipped is None else skipped).expand(len(prompts)).tolist()
        for row, start, prompt in zip(input_ids.tolist(), starts, prompts, strict=True):
            penalized = set(row[start:])
            if start > len(row) or set(prompt) - penalized:
                raise refused("prompt_ignore_length")
            if penalized - set(prompt):
                raise InputError(
                    "This repetition_penalty counts padding, which with_draft cannot. "
                    "Upgrade transformers, or pass one prompt at a time."
                )


def criteria_of(prepared: list[Any], stop_strings: Any, tokenizer: Any) -> Any:
    """With that of `stop_strings`, which `generate` cannot build for a callable."""
    criteria = transformers.StoppingCriteriaList(prepared)
    is_replaced = any(type(each) is transformers.StopStringCriteria for each in prepared)
    if stop_strings is None or is_replaced:
        return criteria
    if tokenizer is None:
        raise InputError("stop_strings need the tokenizer. Pass it to generate as tokenizer.")
    criteria.append(transformers.StopStringCriteria(tokenizer, stop_strings))
    return criteria


def end_ids_of(criteria: list[Any]) -> frozenset[int]:
    ends = [each for each in criteria if type(each) is transformers.EosTokenCriteria]
    return frozenset(token for each in ends for token in each.eos_token_id.flatten().tolist())

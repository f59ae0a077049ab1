"""The keys of DSpark's heads. Its flat checkpoint and speculators' both have them at the top."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockdraft.draft.config import MarkovConfig
from blockdraft.errors import InputError

CLASS_NAME = "Qwen3DSparkModel"  # the one that all engines know
OTHER_CLASS_NAMES = ("DSparkDraftModel", "DSparkSpeculator", "LingDSparkModel")
KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
KINDS = ("vanilla", "gated", "rnn")
CONFIDENCE = "confidence_head.proj.weight"
# Other spellings, of which an engine may read either.
ALIASES = {
    "dspark_block_size": "block_size",
    "dspark_markov_rank": "markov_rank",
    "dspark_markov_head_type": "markov_head_type",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
}


def head_to_json(head: MarkovConfig) -> dict[str, Any]:
    return {
        "markov_rank": head.rank,
        "markov_head_type": head.kind,
        "enable_confidence_head": head.confidence is not None,
        "confidence_head_with_markov": head.confidence == "hidden+markov",
    }


def head_from_json(keys: dict[str, Any], where: object) -> MarkovConfig:
    if not keys.get("markov_rank"):
        raise InputError(f"{where} has no markov_rank above 0. Use a draft with a Markov head.")
    kind: Any = keys.get("markov_head_type") or "vanilla"
    if kind not in KINDS:
        raise InputError(
            f"{where} has markov_head_type {kind}. Use a draft with one of {', '.join(KINDS)}."
        )
    rank = keys["markov_rank"]
    if not keys.get("enable_confidence_head"):
        return MarkovConfig(rank, kind, confidence=None)
    if keys.get("confidence_head_with_markov"):
        return MarkovConfig(rank, kind, confidence="hidden+markov")
    return MarkovConfig(rank, kind, confidence="hidden")


def confidence_keys(keys: dict[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Those that a config leaves out. The engines' defaults differ, so the tensors decide."""
    if CONFIDENCE not in shapes:
        return {}
    found = {
        "enable_confidence_head": True,
        "confidence_head_with_markov": shapes[CONFIDENCE][-1] != keys.get("hidden_size"),
    }
    return {key: value for key, value in found.items() if keys.get(key) is None}

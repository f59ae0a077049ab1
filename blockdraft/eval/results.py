"""The results of `eval` and `check`. docs/interface.md explains the keys, which are stored."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from blockdraft.config import Sampling
from blockdraft.errors import InputError
from blockdraft.files import check_version, has_keys, read_json

SCHEMA_VERSION = 1

Interval = list[float] | None  # its two ends


class ContextRange(TypedDict):
    up_to: int
    target_passes: int
    acceptance_length: float


class Acceptance(TypedDict):
    prompts: int
    tokens: int
    target_passes: int
    acceptance_length: float | None
    acceptance_length_interval: Interval
    acceptance_by_context: list[ContextRange]
    acceptance_by_position: list[float | None]


class Figures(Acceptance):
    timed_prompts: int
    tokens_per_second: float | None
    plain_tokens_per_second: float | None
    speedup: float | None
    speedup_interval: Interval


class Difference(TypedDict):
    """Where an answer left plain decoding."""

    prompt: int
    position: int
    logit_gap: float
    near_tie: bool


class Batched(TypedDict):
    batch_size: int
    prompts: int
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float


class ShownAnswer(TypedDict):
    prompt: str
    tokens: list[tuple[str, bool]]  # each token's text, and whether it was guessed


class DomainResults(Figures):
    looping_answers: int
    without_loops: Figures
    differences: NotRequired[list[Difference]]
    tuned: NotRequired["DomainResults"]
    batched: NotRequired[Batched]
    answers: NotRequired[list[ShownAnswer]]
    target_agreement: NotRequired[float]
    cut_short: NotRequired[int]


class ServedRound(TypedDict):
    concurrency: int
    prompts: int
    tokens: int
    target_passes: int | None
    acceptance_length: float | None
    acceptance_by_position: list[float | None]
    tokens_per_second: float


class ServedResults(ServedRound):
    """The first round's figures, and all rounds."""

    plain_tokens_per_second: None
    speedup: None
    rounds: list[ServedRound]


class Validation(TypedDict):
    before: float | None
    after: float | None


class EvalResults(TypedDict):
    schema_version: int
    settings: dict[str, Any]
    domains: dict[str, DomainResults] | dict[str, ServedResults]
    weak_domains: dict[str, str]
    validation: NotRequired[dict[str, Validation]]
    training: NotRequired[dict[str, list[list[float]]]]


class EqualityCheck(TypedDict):
    passed: bool
    answers: int
    equal: int
    differences: list[Difference]


class DistributionCheck(TypedDict):
    passed: bool
    tokens: int
    distance: float
    p_value: float


class PythonCounts(TypedDict):
    with_code: int
    parse: int


class CheckResults(TypedDict):
    schema_version: int
    settings: dict[str, Any]
    passed: bool
    checks: dict[str, EqualityCheck | DistributionCheck]
    python: dict[str, dict[str, PythonCounts]]


def sampling_to_json(sampling: Sampling) -> dict[str, Any]:
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "verify": sampling.verify,
        "seed": sampling.seed or 0,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "draft_temperature": sampling.draft_temperature,
    }


def is_eval_results(path: Path) -> bool:
    return has_keys(path, "schema_version", "settings", "domains")


def is_check_results(path: Path) -> bool:
    return has_keys(path, "schema_version", "settings", "checks")


def read_results(path: Path) -> EvalResults:
    stored = read_json(path)
    if "domains" not in stored:
        raise InputError(
            f"{path} holds no eval results. Name a finished run, or a file of `eval --json`."
        )
    check_version(stored.get("schema_version"), SCHEMA_VERSION, path)
    if not isinstance(stored.get("settings"), dict):
        raise InputError(f"{path} is damaged at 'settings'. Restore it, or measure again.")
    return cast(EvalResults, stored)

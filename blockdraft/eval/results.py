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


class Baseline(TypedDict):
    """Another way to guess, replayed on the same answers."""

    prompts: int
    acceptance_length: float | None
    acceptance_length_interval: Interval
    # Paired, with the draft over without: its chain over `lookup`, or its tree over `lookup_tree`.
    ratio: float | None
    ratio_interval: Interval


class Baselines(TypedDict, total=False):
    lookup: Baseline  # in the context alone and on one chain, as engines have it
    lookup_tree: Baseline  # as our loop has it, with any corpus
    draft_tree: Baseline  # the same with the draft


class Figures(Acceptance, Baselines):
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
    tuned_without_draft: NotRequired["DomainResults"]
    seen_prompts: NotRequired[int | None]  # None if the draft has no record of its training
    unseen: NotRequired["DomainResults"]
    prompts_digest: NotRequired[str]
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
    lookup: NotRequired[Baseline]


class Timed(TypedDict):
    """Our loop's speed with the draft over that without."""

    prompts: int
    ratio: float | None
    ratio_interval: Interval


class Overall(Baselines):
    """All domains, weighted by their traffic, without seen prompts and answers that loop."""

    prompts: int
    acceptance_length: float | None
    acceptance_by_position: list[float]
    timed: NotRequired[Timed]
    target_agreement: NotRequired[float]


class Validation(TypedDict):
    before: float | None
    after: float | None


class EvalResults(TypedDict):
    schema_version: int
    settings: dict[str, Any]
    domains: dict[str, DomainResults] | dict[str, ServedResults]
    weak_domains: dict[str, str]
    overall: NotRequired[Overall]
    verdict: NotRequired[dict[str, Any]]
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
    has_domains = has_keys(path, "schema_version", "settings", "domains")
    return has_domains and not (is_comparison(path) or is_forecast(path))


def is_comparison(path: Path) -> bool:
    return has_keys(path, "schema_version", "domains", "winner")


def is_forecast(path: Path) -> bool:
    return has_keys(path, "schema_version", "domains", "advice")


def is_check_results(path: Path) -> bool:
    return has_keys(path, "schema_version", "settings", "checks")


def read_results(path: Path) -> EvalResults:
    stored = read_json(path)
    if "domains" not in stored or "winner" in stored or "advice" in stored:
        raise InputError(
            f"{path} holds no eval results. Name a finished run, or a file of `eval --json`."
        )
    check_version(stored.get("schema_version"), SCHEMA_VERSION, path)
    if not isinstance(stored.get("settings"), dict):
        raise InputError(f"{path} is damaged at 'settings'. Restore it, or measure again.")
    return cast(EvalResults, stored)

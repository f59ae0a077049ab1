"""Throughput of a running server, and its acceptance as its own Prometheus counters give it."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample as MetricSample

from blockdraft.config import CPU_DEFAULTS, Sampling
from blockdraft.console import note, progress
from blockdraft.data.server import Server, sampling_fields
from blockdraft.data.unanswered import Failures, Unanswered
from blockdraft.errors import InputError
from blockdraft.eval.acceptance import ratio
from blockdraft.eval.figures import mean_length
from blockdraft.eval.lookup import replay_lookup
from blockdraft.eval.results import Baseline, ServedRound
from blockdraft.sources.example import Skips
from blockdraft.target.chat import Chat

COUNTER_PREFIXES = ("vllm:spec_", "llamacpp:spec_", "sglang:spec_", "blockdraft:spec_")
LARGEST_COUNT = 2**64
POSITION_DIGITS = 3  # each position up to the highest gets an entry in the results
# vLLM, llama.cpp and `blockdraft serve` count these three, and SGLang the last.
DRAFTS = "spec_decode_num_drafts"
ACCEPTED = "spec_decode_num_accepted_tokens"
ACCEPTED_AT = "spec_decode_num_accepted_tokens_per_pos"
VERIFICATIONS = "spec_verify_calls"

Counters = Counter[tuple[str, int]]  # by name and position


class Round(NamedTuple):
    replies: list[Any]  # one for each prompt, which may be `Unanswered`
    figures: ServedRound


def speculation_samples(page: str) -> Iterator[MetricSample]:
    """Parsed a line at a time, since the parser gives up on a page at its first odd line."""
    for line in page.split("\n"):
        if not line.startswith(COUNTER_PREFIXES):
            continue
        try:
            families = list(text_string_to_metric_families(line))
        except (ValueError, IndexError, OverflowError):
            continue
        for family in families:
            yield from family.samples


def read_counters(server: Server) -> Counters:
    """Summed over the server's workers. Empty if it has no metrics."""
    found: Counters = Counter()
    try:
        page = server.metrics()
    except OSError:
        return found
    for sample in speculation_samples(page):
        position = sample.labels.get("position", "0")
        is_position = position.isdecimal() and len(position) <= POSITION_DIGITS
        is_count = 0 <= sample.value < LARGEST_COUNT  # false for NaN too
        if sample.name.endswith("_total") and is_position and is_count:
            name = sample.name.partition(":")[2].removesuffix("_total")
            found[name, int(position)] += int(sample.value)
    return found


def request_bodies(
    model: str, prompts: Sequence[dict[str, Any]], sampling: Sampling, tokens: int
) -> list[dict[str, Any]]:
    """Each prompt has the field `prompt` or `messages`, and may set its own `max_tokens`."""
    shared = {"model": model, "max_tokens": tokens, **sampling_fields(sampling)}
    # llama.cpp has its own name for the penalty, and would apply the temperature last.
    shared["repeat_penalty"] = sampling.repetition_penalty
    shared["samplers"] = ["penalties", "temperature", "top_k", "top_p", "min_p"]
    first = sampling.seed or 0
    return [shared | own | {"seed": (first + n) % 2**31} for n, own in enumerate(prompts)]


def uncached(bodies: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """So that no round finds the prompts of the one before in the server's cache."""
    own = {"cache_salt": secrets.token_hex(8), "cache_prompt": False}
    return [body | own for body in bodies]


def answered(replies: list[Any]) -> list[Any]:
    """The others are skipped aloud."""
    places = (f"prompt {number}" for number in range(1, len(replies) + 1))
    missed = [pair for pair in zip(places, replies, strict=True) if isinstance(pair[1], Unanswered)]
    Failures(len(replies) - len(missed), missed).stop_if_most(is_end=True)
    skips = Skips()
    for where, failure in missed:
        skips.add(failure.place(where), failure.reason)
    for reason, count in skips.counts.items():
        note(f"Skipped {count:,} as {reason}.")
    return [reply for reply in replies if not isinstance(reply, Unanswered)]


def served_round(server: Server, bodies: Sequence[dict[str, Any]], concurrency: int) -> Round:
    (warm_up,) = uncached(bodies[:1])
    server.complete(warm_up | {"max_tokens": min(3, warm_up["max_tokens"])})
    before = read_counters(server)
    begun = time.perf_counter()
    replies = []
    with progress(f"Asking {concurrency} at once") as show:
        for reply in server.complete_all(uncached(bodies), concurrency):
            replies.append(reply)
            show(len(replies) / len(bodies), f"{len(replies)} prompts")
    seconds = time.perf_counter() - begun
    counted = read_counters(server)
    counted.subtract(before)
    answers = answered(replies)
    try:
        tokens = sum(int(reply["usage"]["completion_tokens"]) for reply in answers)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{server.url} does not count its tokens under `usage`. Check --server."
        ) from error

    if counted[DRAFTS, 0]:
        passes = counted[DRAFTS, 0]
        produced = passes + counted[ACCEPTED, 0]
    else:
        passes = counted[VERIFICATIONS, 0]
        produced = tokens - len(answers)  # each prefill gave one
    positions = [position for name, position in counted if name == ACCEPTED_AT]
    guesses = range(1 + max(positions, default=-1))
    figures: ServedRound = {
        "concurrency": concurrency,
        "prompts": len(answers),
        "tokens": tokens,
        "target_passes": passes or None,
        "acceptance_length": ratio(produced, passes),
        "acceptance_by_position": [ratio(counted[ACCEPTED_AT, k], passes) for k in guesses],
        "tokens_per_second": tokens / seconds,
    }
    return Round(replies, figures)


def lookup_on(served: Round, prompts: list[list[int]], chat: Chat) -> Baseline:
    """On a round's answers, tokenized again, and with as many guesses if the server counts them."""
    guesses = len(served.figures["acceptance_by_position"]) or CPU_DEFAULTS.block_size - 1
    passes = []
    for prompt, reply in zip(prompts, served.replies, strict=True):
        with suppress(LookupError, TypeError, AttributeError):  # no answer, or no text
            passes.append(replay_lookup(prompt, chat.encode(reply["choices"][0]["text"]), guesses))
    length, bounds = mean_length(passes, [1.0] * len(passes))
    own = served.figures["acceptance_length"]
    return {
        "prompts": len(passes),
        "acceptance_length": length,
        "acceptance_length_interval": bounds,
        "ratio": own / length if own and length else None,
        "ratio_interval": None,  # the server's counters do not tell prompts apart
    }

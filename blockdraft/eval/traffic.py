"""What logs say with only a tokenizer: their tokens, what lookup accepts, and what limits cost.

A large log is sampled twice. A reservoir picks the records to understand, and of those as many are
tokenized as a fixed amount of work allows.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from random import Random
from typing import NamedTuple, TypedDict

import numpy as np

from blockdraft.config import ColumnSettings
from blockdraft.console import note, progress, working
from blockdraft.data.encoding import SHORTEST_ANSWER, encode_logged
from blockdraft.data.loops import loops
from blockdraft.eval.figures import mean_length
from blockdraft.eval.lookup import replay_lookup
from blockdraft.eval.results import Interval
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Conversation, Example, Skips
from blockdraft.sources.grouping import checked_labels
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.sources.reading import read_source
from blockdraft.sources.reservoir import Reservoir
from blockdraft.sources.turns import Turns, is_from_log
from blockdraft.target.chat import Chat, Refused, TooLong

SAMPLED_RECORDS = 8000  # of all sources together
FEWEST_RECORDS = 200  # of each
MOST_PROMPTS = 4000  # that are tokenized, like the next
MOST_TOKENS = 4_000_000
LONGEST_COUNTED = 2**18  # tokens of one prompt with its answer


class Limits(NamedTuple):
    max_length: int
    max_new_tokens: int


class Counted(NamedTuple):
    """One prompt, in tokens."""

    prompt: int
    answer: int  # 0 if none is logged
    passes: list[int]  # the tokens from each, under n-gram lookup
    loops: bool
    fingerprint: int = 0


@dataclass
class Traffic:
    """A domain, and what was counted of a uniform sample of its prompts."""

    prompts: float = 0.0  # all of them, by estimate where the records were sampled
    examples: list[Example] = field(default_factory=list)
    counted: list[Counted] = field(default_factory=list)
    refused: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def sampled(self) -> int:
        return len(self.counted) + self.refused.total()

    @property
    def weight(self) -> float:
        """The prompts that each sampled one stands for."""
        return self.prompts / self.sampled


class Lookup(TypedDict):
    acceptance_length: float | None
    acceptance_length_interval: Interval


class TrafficFigures(TypedDict):
    """Counts are of all the traffic, and estimated if `sampled_prompts` is less than `prompts`."""

    prompts: int
    sampled_prompts: int
    answers: int  # that are logged
    prompt_tokens: int
    answer_tokens: int
    lookup: Lookup
    looping_answers: int
    without_loops: dict[str, Lookup]
    too_long: int  # prompts that --max-length would skip
    refused: int  # prompts that cannot be used under any limit
    cut_short: int  # other answers, which a limit would cut
    # What would let 19 in 20 through whole:
    fitting_max_length: int
    fitting_max_new_tokens: int


def read_traffic(
    sources: dict[str, str],
    columns: ColumnSettings,
    style: RequestStyle,
    group_by: str | None,
    logged: LoggedSampling,
    labels: set[str],
) -> dict[str, Traffic]:
    """`sources` are by name. The values of `group_by` are added to `labels`."""
    domains: dict[str, Traffic] = {}
    for name, source in sources.items():
        size = max(FEWEST_RECORDS, SAMPLED_RECORDS // len(sources))
        records, each_stands_for = sample_source(source, size, columns, style, group_by, labels)
        own: defaultdict[str, Traffic] = defaultdict(Traffic)
        for example in served_turns(logged.counting(records), is_whole=each_stands_for == 1):
            traffic = own[example.conversation.domain if group_by else name]
            traffic.examples.append(example)
            traffic.prompts += each_stands_for
        for traffic in own.values():  # or only a long conversation's first turns would be counted
            Random(0).shuffle(traffic.examples)
        prefix = f"{name}/" if group_by and len(sources) > 1 else ""
        domains |= {prefix + label: own[label] for label in sorted(own)}
    return domains


def served_turns(records: Iterable[Conversation], is_whole: bool) -> Iterator[Example]:
    """The earlier turns of a logged request have records of their own, and are left out.

    A session may be one record, as an agent saves it, or a record for each turn. Only the whole
    log tells which, so a sample of it is taken for the latter.
    """
    sessions = []
    for conversation in records:
        if not is_from_log(conversation):
            yield from conversation.examples()
        elif conversation.is_request or not is_whole:
            yield conversation.examples()[-1]
        else:
            sessions.append(conversation)
    yield from (example for _, example in Turns(sqlite3.connect(""), sessions, answered=False))


def sample_source(
    source: str,
    size: int,
    columns: ColumnSettings,
    style: RequestStyle,
    group_by: str | None,
    labels: set[str],
) -> tuple[list[Conversation], float]:
    """Shuffled records, and how many each stands for."""
    skips = Skips()
    reservoir = Reservoir[Conversation](size)
    conversations = read_source(source, columns, style, skips, group_by, reservoir.wants_next)
    if group_by:
        conversations = checked_labels(conversations, group_by, labels)
    usable = 0
    with working(f"Reading {source}", lambda: f"{reservoir.offered:,} records."):
        for conversation in conversations:
            reservoir.put(conversation)
            usable += 1
    records = reservoir.items()
    if reservoir.offered <= size or len(records) < size:
        note(f"{source}: {skips.summary('all are used')}")
        return records, 1.0
    total = reservoir.offered if usable == reservoir.wanted else reservoir.estimated_count()
    skipped = "".join(
        f" Some are skipped as {reason}." for reason, _ in skips.counts.most_common(3)
    )
    note(f"{source}: {size:,} of its {reservoir.offered:,} records are sampled.{skipped}")
    return records, total / size


def count_tokens(
    domains: Collection[Traffic], chat: Chat, stop_ids: Collection[int], guesses: int
) -> None:
    """The domains take turns, so that each gets its part of the work."""
    prompts = 0
    tokens = 0
    with progress("Counting tokens") as show:
        for turn in zip_longest(*(each.examples for each in domains)):
            for traffic, example in zip(domains, turn, strict=True):
                if example is not None:
                    prompts += 1
                    tokens += count_example(traffic, example, chat, stop_ids, guesses)
            share = max(prompts / MOST_PROMPTS, tokens / MOST_TOKENS)
            if share >= 1:
                return
            show(share, f"{prompts:,} prompts")


def count_example(
    traffic: Traffic, example: Example, chat: Chat, stop_ids: Collection[int], guesses: int
) -> int:
    """Returns the tokens that it took."""
    try:
        sample = encode_logged(example, chat, LONGEST_COUNTED, stop_ids)
    except TooLong:
        traffic.counted.append(Counted(LONGEST_COUNTED, 0, [], False))
        return LONGEST_COUNTED
    except Refused as error:
        traffic.refused[str(error)] += 1
        return 0
    answer = sample.answer
    passes = replay_lookup(sample.prompt, answer, guesses)
    traffic.counted.append(
        Counted(sample.start, len(answer), passes, loops(answer), sample.fingerprint)
    )
    return len(sample.ids)


def traffic_figures(domains: Collection[Traffic], limits: Limits) -> TrafficFigures:
    counted = [each for traffic in domains for each in traffic.counted]
    weights = np.array([traffic.weight for traffic in domains for _ in traffic.counted])
    prompts = np.array([each.prompt for each in counted])
    answers = np.array([each.answer for each in counted])
    is_looping = np.array([each.loops for each in counted], dtype=bool)
    is_too_long = prompts + SHORTEST_ANSWER > limits.max_length
    room = np.minimum(limits.max_new_tokens, limits.max_length - prompts)

    def total(values: np.ndarray) -> int:
        return round(float(weights @ values))

    def lookup(is_used: np.ndarray) -> Lookup:
        indices = np.flatnonzero(is_used)
        length, bounds = mean_length(
            [counted[i].passes for i in indices], weights[indices].tolist()
        )
        return {"acceptance_length": length, "acceptance_length_interval": bounds}

    def fitting(lengths: np.ndarray) -> int:
        if not counted:
            return 0
        order = lengths.argsort()
        return int(lengths[order][np.searchsorted(weights[order].cumsum(), 0.95 * weights.sum())])

    return {
        "prompts": round(sum(traffic.prompts for traffic in domains)),
        "sampled_prompts": sum(traffic.sampled for traffic in domains),
        "answers": total(answers > 0),
        "prompt_tokens": total(prompts),
        "answer_tokens": total(answers),
        "lookup": lookup(answers > 0),
        "looping_answers": total(is_looping),
        "without_loops": {"lookup": lookup((answers > 0) & ~is_looping)},
        "too_long": total(is_too_long),
        "refused": round(sum(traffic.weight * traffic.refused.total() for traffic in domains)),
        "cut_short": total(~is_too_long & (answers > room)),
        "fitting_max_length": fitting(prompts + np.maximum(answers, SHORTEST_ANSWER)),
        "fitting_max_new_tokens": fitting(answers),
    }

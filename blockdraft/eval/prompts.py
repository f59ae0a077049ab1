"""The prompts that `eval`, `compare` and `check` were asked to use, by domain."""

import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from random import Random

from blockdraft.config import ColumnSettings, Selection
from blockdraft.console import note, working
from blockdraft.data.encoding import encode_logged, encode_prompt
from blockdraft.data.lengths import screened
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Conversation, Example, Skips
from blockdraft.sources.grouping import checked_labels, refuse_unlabelled
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.sources.reading import read_source
from blockdraft.sources.reservoir import Reservoir
from blockdraft.sources.turns import Turns
from blockdraft.target.chat import Chat, Refused

HELD_OUT = "held_out"
SPARE = 20  # times --limit are kept at first, since some may prove too long or have no answer
GROWTH = 10  # if those are not enough, the file is read again for this many times more
COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)


def examples_of(conversations: Iterable[Conversation], all_turns: bool) -> Iterator[Example]:
    """The turn that a logged request asked for, or else a conversation's first."""
    if all_turns:
        return (example for _, example in Turns(sqlite3.connect(""), conversations, False))
    return (each.examples()[-1 if each.is_request else 0] for each in conversations)


class Drawn:
    """The examples of one domain that are kept: its first, or with --sample any."""

    def __init__(self, selection: Selection, seed: int, spare: int) -> None:
        count = selection.limit or selection.sample
        self.most = spare * max(count, 100) if count else math.inf
        self.reservoir = Reservoir[Example](int(self.most), seed) if selection.sample else None
        self.first: list[Example] = []
        self.traffic = 0  # all that it was offered

    def add(self, example: Example) -> None:
        self.traffic += 1
        if self.reservoir is not None:
            self.reservoir.offer(example)
        elif len(self.first) < self.most:
            self.first.append(example)

    @property
    def examples(self) -> list[Example]:
        return self.first if self.reservoir is None else self.reservoir.items()


def split_name(entry: str) -> tuple[str | None, str]:
    """[NAME=]PATH. A file's own name may hold the sign too."""
    name, sign, path = entry.partition("=")
    return (name, path) if sign and not Path(entry).exists() else (None, entry)


def named_sources(
    entries: list[str], taken: Collection[str] = (), keeps_clashing: bool = False
) -> dict[str, str]:
    """Each [NAME=]FILE under its name, or else its stem. With `keeps_clashing`, a file whose
    stem is taken goes under its whole path."""
    sources: dict[str, str] = {}
    for entry in entries:
        name, source = split_name(entry)
        if name is None:
            name = Path(COMPRESSION_SUFFIX.sub("", source)).stem or source
            if name in sources and keeps_clashing:
                name = source
        if name in sources or name in taken:
            raise InputError(f"Two sets of prompts are named {name}. Name one as NAME={source}.")
        sources[name] = source
    return sources


def read_prompt_files(
    selection: Selection, columns: ColumnSettings, logged: LoggedSampling, seed: int, spare: int
) -> dict[str, Drawn]:
    """With a larger `spare`, each domain begins with the same examples."""
    sources = named_sources(selection.prompts or [], [HELD_OUT] if selection.run else [])
    field = selection.group_by
    is_alone = len(sources) == 1 and not selection.run
    domains: dict[str, Drawn] = {}
    for name, source in sources.items():
        skips = Skips(quiet=spare > SPARE)
        labels: set[str] = set()
        conversations = logged.counting(read_source(source, columns, RequestStyle(), skips, field))
        if field:
            conversations = checked_labels(conversations, field, labels)
        own: defaultdict[str, Drawn] = defaultdict(partial(Drawn, selection, seed, spare))
        with working(f"Reading {source}", skips.so_far):
            for example in examples_of(conversations, selection.all_turns):
                drawn = own[example.conversation.domain if field else name]
                drawn.add(example)
                # Several domains are read to the end, since their counts weigh them.
                if is_alone and not field and len(drawn.first) == drawn.most:
                    break
        if field:
            refuse_unlabelled(field, labels)
        prefix = f"{name}/" if field and not is_alone else ""
        count = sum(drawn.traffic for drawn in own.values())
        note(f"{source}: {skips.summary(f'{count:,} prompts')}")
        domains |= {prefix + label: own[label] for label in sorted(own)}
    return domains


@dataclass(frozen=True)
class Prompts:
    draft: str | None
    held_out: list[Sample]  # of --run
    files: dict[str, list[Example]]
    limit: int | None
    traffic: dict[str, int]  # each domain's count of prompts, used or not
    logged: LoggedSampling
    draw: Callable[[int], dict[str, Drawn]]  # with this many times the limit to spare

    @classmethod
    def read(
        cls,
        selection: Selection,
        columns: ColumnSettings,
        held_out: Sequence[Sample] = (),
        seed: int = 0,
    ) -> "Prompts":
        logged = LoggedSampling()

        @cache
        def draw(spare: int) -> dict[str, Drawn]:
            counted = logged if spare == SPARE else LoggedSampling()
            return read_prompt_files(selection, columns, counted, seed, spare)

        drawn = draw(SPARE)
        traffic = {HELD_OUT: len(held_out)} | {name: each.traffic for name, each in drawn.items()}
        if selection.sample:
            held_out = Random(seed).sample(held_out, len(held_out))
        limit = selection.limit or selection.sample
        files = {name: each.examples for name, each in drawn.items()}
        return cls(selection.draft, list(held_out[:limit]), files, limit, traffic, logged, draw)

    def examples(self, name: str) -> Iterator[Example]:
        """All that a domain has, in the order of drawing. It reads on only when asked to."""
        spare = SPARE
        taken = 0
        while True:
            drawn = self.draw(spare)[name]
            examples = drawn.examples
            yield from examples[taken:]
            taken = len(examples)
            if taken < drawn.most:
                return
            spare *= GROWTH

    @property
    def has_answers(self) -> bool:
        logged = (example.answer for name in self.files for example in self.examples(name))
        return bool(self.held_out) or any(logged)

    def encoded(self, chat: Chat, max_length: int) -> dict[str, list[list[int]]]:
        domains = self.unanswered(chat, max_length)
        return {name: [sample.prompt for sample in each] for name, each in domains.items()}

    def unanswered(
        self, chat: Chat, max_length: int, uncounted: Set[int] = frozenset()
    ) -> dict[str, list[Sample]]:
        """Prompts with a fingerprint in `uncounted` do not count towards the limit."""
        encode = partial(encode_prompt, chat=chat, max_length=max_length)
        return self._samples(encode, chat, max_length, uncounted)

    def answered(
        self,
        chat: Chat,
        max_length: int,
        stop_ids: Collection[int],
        uncounted: Set[int] = frozenset(),
    ) -> dict[str, list[Sample]]:
        def encode(example: Example) -> Sample:
            if example.answer is None:
                raise Refused("it has no answer for --estimate to replay")
            return encode_logged(example, chat, max_length, stop_ids)

        return self._samples(encode, chat, max_length, uncounted)

    def _samples(
        self, encode: Callable[[Example], Sample], chat: Chat, max_length: int, uncounted: Set[int]
    ) -> dict[str, list[Sample]]:
        domains = {HELD_OUT: self.held_out}
        skips = Skips()
        for name in self.files:
            samples = domains[name] = []
            counted = 0
            for example in screened(self.examples(name), chat, max_length):
                try:
                    samples.append(encode(example))
                except Refused as error:
                    skips.add(example.conversation.where, str(error))
                    continue
                if samples[-1].fingerprint not in uncounted:
                    counted += 1
                if counted == self.limit:
                    break
            if not samples:
                note(f"Warning: {name} is left out, as none of its prompts can be used.")
        if not any(domains.values()):
            raise InputError(f"No prompt can be used ({skips.first}). Name other --prompts.")
        for reason, count in skips.counts.items():
            note(f"Skipped {count:,} as {reason}.")
        return {name: samples for name, samples in domains.items() if samples}


def prompt_ids(
    files: list[str], chat: Chat, max_length: int, limit: int | None = None
) -> dict[str, list[list[int]]]:
    """For benchmarks, which take no other settings."""
    prompts = Prompts.read(Selection(prompts=files, limit=limit), ColumnSettings())
    return prompts.encoded(chat, max_length)

"""The prompts that `eval` and `check` were asked to use, by domain."""

import math
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from blockdraft.config import ColumnSettings, Selection
from blockdraft.console import note
from blockdraft.data.encoding import encode_logged, encode_prompt
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError
from blockdraft.sources.example import Conversation, Example, Skips
from blockdraft.sources.reading import read_source
from blockdraft.sources.turns import Turns
from blockdraft.target.chat import Chat, Refused

HELD_OUT = "held_out"
NO_LABEL = "(none)"
MOST_GROUPS = 100
LONGEST_LABEL = 80
SPARE = 20  # times --limit are kept, since some may prove too long


def examples_of(conversations: Iterable[Conversation], all_turns: bool) -> Iterator[Example]:
    """The turn that a logged request asked for, or else a conversation's first."""
    if all_turns:
        return (example for _, example in Turns(sqlite3.connect(""), conversations, False))
    return (each.examples()[-1 if each.is_request else 0] for each in conversations)


def grouped(examples: Iterable[Example], field: str, most: float) -> dict[str, list[Example]]:
    groups: dict[str, list[Example]] = {}
    for example in examples:
        label = (example.conversation.label or NO_LABEL)[:LONGEST_LABEL]
        group = groups.setdefault(label, [])
        if len(group) < most:
            group.append(example)
        if len(groups) > MOST_GROUPS:
            raise InputError(
                f"--group-by {field} has over {MOST_GROUPS} values by "
                f"{example.conversation.where}. Name a field with fewer."
            )
    if list(groups) == [NO_LABEL]:
        raise InputError(
            f"No record has the field {field}. Give --group-by a column, or a path such as a.b."
        )
    return dict(sorted(groups.items()))


def split_name(entry: str) -> tuple[str | None, str]:
    """[NAME=]PATH. A file's own name may hold the sign too."""
    name, sign, path = entry.partition("=")
    return (name, path) if sign and not Path(entry).exists() else (None, entry)


def read_prompt_files(selection: Selection, columns: ColumnSettings) -> dict[str, list[Example]]:
    """Each [NAME=]FILE under its name, or else its stem."""
    sources: dict[str, str] = {}
    for entry in selection.prompts or []:
        name, source = split_name(entry)
        if name is None:
            name = Path(source.removesuffix(".gz")).stem or source
        if name in sources or (name == HELD_OUT and selection.run):
            raise InputError(f"Two sets of prompts are named {name}. Name one as NAME={source}.")
        sources[name] = source

    field = selection.group_by
    most = SPARE * max(selection.limit, 100) if selection.limit else None
    domains: dict[str, list[Example]] = {}
    for name, source in sources.items():
        skips = Skips()
        conversations = read_source(source, columns, False, skips, field)
        examples = examples_of(conversations, selection.all_turns)
        if field:
            prefix = f"{name}/" if len(sources) > 1 or selection.run else ""
            groups = grouped(examples, field, most or math.inf)
            own = {prefix + label: group for label, group in groups.items()}
        else:
            own = {name: list(islice(examples, most))}
        count = sum(len(group) for group in own.values())
        note(f"{source}: {skips.summary(f'{count:,} prompts')}")
        domains |= own
    return domains


@dataclass(frozen=True)
class Prompts:
    draft: str | None
    held_out: list[Sample]  # of --run
    files: dict[str, list[Example]]
    limit: int | None

    @classmethod
    def read(
        cls, selection: Selection, columns: ColumnSettings, held_out: Sequence[Sample] = ()
    ) -> "Prompts":
        files = read_prompt_files(selection, columns)
        return cls(selection.draft, list(held_out[: selection.limit]), files, selection.limit)

    @property
    def has_answers(self) -> bool:
        logged = (example.answer for examples in self.files.values() for example in examples)
        return bool(self.held_out) or any(logged)

    def encoded(self, chat: Chat, max_length: int) -> dict[str, list[list[int]]]:
        domains = self._samples(partial(encode_prompt, chat=chat, max_length=max_length))
        return {name: [sample.prompt for sample in each] for name, each in domains.items()}

    def answered(
        self, chat: Chat, max_length: int, stop_ids: Collection[int]
    ) -> dict[str, list[Sample]]:
        def encode(example: Example) -> Sample:
            if example.answer is None:
                raise Refused("it has no answer for --estimate to replay")
            return encode_logged(example, chat, max_length, stop_ids)

        return self._samples(encode)

    def _samples(self, encode: Callable[[Example], Sample]) -> dict[str, list[Sample]]:
        domains = {HELD_OUT: self.held_out}
        skips = Skips()
        for name, examples in self.files.items():
            samples = domains[name] = []
            for example in examples:
                try:
                    samples.append(encode(example))
                except Refused as error:
                    skips.add(example.conversation.where, str(error))
                if len(samples) == self.limit:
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

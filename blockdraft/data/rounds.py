"""Rounds of prepared data: which records of a grown log are new, and the lists that tell.

Each round stores a list of the prompts that it read, answered or not. A record is new if no list
has its prompt. A round that was stopped early passes its unanswered prompts on to the next.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median_low

import numpy as np
from safetensors.numpy import load_file, save_file

from blockdraft.budget import Goal
from blockdraft.console import note, working
from blockdraft.data.encoding import encode_prompt
from blockdraft.data.shards import Manifest, Round, Samples
from blockdraft.errors import InputError
from blockdraft.files import atomic, file_checksum
from blockdraft.sources.example import Example
from blockdraft.sources.history import Entry, History
from blockdraft.sources.request_options import THINKING_SWITCHES
from blockdraft.sources.split import Split
from blockdraft.target.chat import Chat, Refused

VERSION = 1
PLACE_IN_FILE = re.compile(r" (line|row) \d+.*$")
# Data without a list was read when only `chat_template_kwargs` gave a request these.
LATER_VARIABLES = ("reasoning_effort", "documents", *THINKING_SWITCHES)


def write_entries(path: Path, entries: list[Entry]) -> str:
    """Returns the file's checksum."""
    columns = {
        "prompt_id": np.array([each.prompt_id for each in entries], dtype=np.int64),
        "group_id": np.array([each.group_id for each in entries], dtype=np.int64),
        "held_out": np.array([each.held_out for each in entries], dtype=bool),
        "turn_id": np.array([each.turn_id for each in entries], dtype=np.int64),
    }
    with atomic(path) as scratch:
        save_file(columns, scratch, {"format_version": str(VERSION)})
    return file_checksum(path)


def read_entries(folder: Path, manifest: Manifest, listed: Round) -> list[Entry]:
    path = folder / listed.file
    if not path.is_file() or file_checksum(path) != manifest.checksums.get(listed.file):
        raise InputError(f"{path} is missing or damaged. Restore it, or choose another --out.")
    stored = load_file(path)
    columns = (stored[name].tolist() for name in ("prompt_id", "group_id", "held_out", "turn_id"))
    return [Entry(*row) for row in zip(*columns, strict=True)]


def answered_sides(folder: Path, shards: list[str]) -> dict[int, bool]:
    """By the fingerprint of each prompt in these shards, whether it is held out."""
    paths = [folder / name for name in shards]
    return {s.fingerprint: side for side in (False, True) for s in Samples(paths, side)}


class Growth:
    """Stored data, beside its sources as they are now."""

    def __init__(self, folder: Path, manifest: Manifest, split: Split, chat: Chat) -> None:
        """It leaves the split's selection at the prompts to answer next."""
        self.folder = folder
        self.manifest = manifest
        self.split = split
        self.chat = chat

        history = History()
        for earlier in manifest.rounds[:-1]:
            history.add(read_entries(folder, manifest, earlier), earlier.settled or 0)
        if history.groups:
            split.select(history)
        # Whether the sources give the last round's order again, so that it can continue.
        self.is_unchanged = split.digest == manifest.round.digest
        if not self.is_unchanged:
            history.add(self._last_entries, self._settled)
            split.select(history)

    @cached_property
    def _last_entries(self) -> list[Entry]:
        if self.manifest.rounds:
            return read_entries(self.folder, self.manifest, self.manifest.round)
        return recovered_entries(self.folder, self.manifest, self.split, self.chat)

    @property
    def _settled(self) -> int:
        return self.manifest.round_cursor if self.manifest.was_stopped else len(self._last_entries)

    @property
    def new_prompts(self) -> int:
        return 0 if self.is_unchanged else self.split.size

    @property
    def has_old_prompts(self) -> bool:
        return self.is_unchanged or self.split.size < self.split.prompts

    def begin_round(self, number: int) -> Manifest:
        """Store a round for the new prompts, with none of them answered yet."""
        manifest = self.manifest
        checksums = dict(manifest.checksums)
        last = replace(manifest.round, settled=self._settled)
        if not manifest.rounds:
            last = replace(last, size=len(self._last_entries))
            checksums[last.file] = write_entries(self.folder / last.file, self._last_entries)
        new = Round(
            number=number,
            digest=self.split.digest,
            size=self.split.size,
            shards=len(manifest.shards),
            cursor=manifest.cursor,
            prompts=manifest.counts.get("prompts", 0),
        )
        checksums[new.file] = write_entries(self.folder / new.file, self.split.entries())
        rounds = [*manifest.rounds[:-1], last, new]
        manifest = replace(manifest, rounds=rounds, checksums=checksums, goal=Goal(), seconds=0.0)
        manifest.save(self.folder)
        return manifest


def possible_fingerprints(example: Example, chat: Chat, max_length: int) -> Iterator[int]:
    """Of its prompt as it is read now, and as it was for data without a list."""
    own = example.conversation
    variables = {k: v for k, v in (own.variables or {}).items() if k not in LATER_VARIABLES}
    earlier = replace(own, variables=variables or None, is_completion=False, suffix=None)
    for conversation in [own] if earlier == own else [own, earlier]:
        with suppress(Refused):
            sample = encode_prompt(replace(example, conversation=conversation), chat, max_length)
            yield sample.fingerprint


def recovered_entries(folder: Path, manifest: Manifest, split: Split, chat: Chat) -> list[Entry]:
    """For data without a list: the prompts that its shards hold, and those that it passed over.

    A log grows at its end, so the records before a file's last answered one are old. But prompts
    were answered in the order of their keys, so an unanswered one with a low key must be new. A
    file with such a record among the old ones has grown in another way, and is not judged so.
    """
    sides = answered_sides(folder, manifest.shards)
    max_length = manifest.settings["max_length"]
    answered = []
    answered_keys = []
    # By file, unanswered prompts with their keys: after its last answered one so far, and before.
    waiting: defaultdict[str, list[tuple[str, Entry]]] = defaultdict(list)
    passed_over: defaultdict[str, list[tuple[str, Entry]]] = defaultdict(list)
    known = set()
    with working(f"Finding the prompts that {folder} has answered"):
        for candidate in split.candidates():
            entry = Entry(candidate.prompt_id, candidate.group_id, held_out=False)
            if entry.prompt_id in known:
                continue
            known.add(entry.prompt_id)
            example = split.example(candidate.conversation, candidate.turn)
            fingerprints = list(possible_fingerprints(example, chat, max_length))
            if not fingerprints:
                continue
            file = PLACE_IN_FILE.sub("", example.conversation.where)
            if found := [sides[each] for each in fingerprints if each in sides]:
                answered.append(entry._replace(held_out=any(found)))
                answered_keys.append(candidate.key)
                passed_over[file] += waiting.pop(file, [])
            else:
                waiting[file].append((candidate.key, entry))

    if not answered:
        note(
            f"Warning: the sources hold none of the prompts that {folder} has answered, so all "
            "count as new. That is wrong if the chat template writes the date: then choose "
            "another --out."
        )
    if not manifest.goal.is_reached(manifest.round_prompts):
        return answered  # it was stopped, and passes its unanswered prompts on
    low_key = median_low(answered_keys or [""])
    old = [each for each in passed_over.values() if all(key > low_key for key, _ in each)]
    return answered + [entry for each in old for _, entry in each]

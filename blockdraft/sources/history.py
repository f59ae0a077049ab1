"""What earlier rounds read of a log that grows: which prompts, and on which side of the split."""

from dataclasses import dataclass, field
from typing import NamedTuple


def short_id(hex_digest: str) -> int:
    return int(hex_digest[:15], 16)


class Entry(NamedTuple):
    """One prompt. Its ids are hashes of 60 bits, which hold none of its text."""

    prompt_id: int
    group_id: int
    held_out: bool
    turn_id: int = 0  # in a log, the same for the turn's copies in later requests


@dataclass
class History:
    """By id, whether each is held out."""

    prompts: dict[int, bool] = field(default_factory=dict)  # that no later round answers
    groups: dict[int, bool] = field(default_factory=dict)
    turns: set[int] = field(default_factory=set)  # the ids of those prompts' turns

    def add(self, entries: list[Entry], settled: int) -> None:
        """A round's prompts in their order. Those after the first `settled` are still open."""
        for entry in entries[:settled]:
            self.prompts.setdefault(entry.prompt_id, entry.held_out)
            if entry.turn_id:
                self.turns.add(entry.turn_id)
        for entry in entries:
            self.groups.setdefault(entry.group_id, entry.held_out)

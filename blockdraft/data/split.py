"""Remove duplicates, hold out whole groups, and fix the order in which examples are used."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import merge

from blockdraft.data.example import Conversation, Example
from blockdraft.errors import InputError
from blockdraft.files import digest

HOLD_OUT_EVERY = 20
MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class Split:
    examples: list[tuple[Example, bool]]  # each with whether it is held out
    duplicates: int
    unanswered: int
    digest: str  # changes exactly when the examples do


def held_out_groups(sizes: Counter[str], seed: int) -> set[str]:
    """Groups that make up about one part in HOLD_OUT_EVERY, and never all of them."""
    quota = min(MOST_HELD_OUT, -(-sizes.total() // HOLD_OUT_EVERY))
    held: set[str] = set()
    for group in sorted(sizes, key=lambda group: digest(seed, group)):
        if sizes[group] <= quota:
            held.add(group)
            quota -= sizes[group]
    if len(sizes) < 2:
        return set()
    return held or {min(sizes, key=lambda group: (sizes[group], group))}


def split(conversations: Iterable[Conversation], keep_answers: bool, seed: int) -> Split:
    """Any prefix of the result is a fair sample, so a budget may stop anywhere in it."""
    examples = [example for each in conversations for example in each.examples()]
    usable = [example for example in examples if example.answer or not keep_answers]
    if not usable:
        raise InputError(
            "The data has no answers to keep. Name their column with --answer-column, "
            "or use --answers regenerate."
        )
    unique: dict[str, Example] = {}
    for example in sorted(usable, key=lambda example: example.conversation.group):
        unique.setdefault(digest(seed, example.key(keep_answers)), example)
    shuffled = [unique[key] for key in sorted(unique)]
    held = held_out_groups(Counter(example.conversation.group for example in shuffled), seed)
    training = [(e, False) for e in shuffled if e.conversation.group not in held]
    validation = [(e, True) for e in shuffled if e.conversation.group in held]
    places = merge(
        enumerate(training),
        ((index * (HOLD_OUT_EVERY - 1), item) for index, item in enumerate(validation)),
        key=lambda place: place[0],
    )
    return Split(
        examples=[item for _, item in places],
        duplicates=len(usable) - len(unique),
        unanswered=len(examples) - len(usable),
        digest=digest(sorted(unique), sorted(held)),
    )

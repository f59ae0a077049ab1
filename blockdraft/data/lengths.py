"""Prompts that are too long, found without tokenizing each of them.

Most turns of an agent's session are far over the limit, and to render and tokenize each would cost
the square of its length. A later turn can be the shorter one, since templates drop earlier
reasoning, so lengths are never guessed from the messages. Only the rendered text decides: a prompt
is too long if its opening alone is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from blockdraft.sources.example import Example
from blockdraft.sources.split import FEWEST_SCREENED
from blockdraft.target.chat import Chat, Refused

FIRST_OPENING = 5  # characters for each token of the limit, which is more than most text has
CUT_MARGIN = 64  # tokens; the end of an opening may take more than it does within the whole text
KEPT_OPENINGS = 64


@lru_cache(KEPT_OPENINGS)  # the requests of a session begin alike
def token_count(tokenizer: Any, opening: str) -> int:
    return len(Chat(tokenizer).encode(opening))


def overlong_opening(example: Example, chat: Chat, max_length: int) -> str | None:
    """The prompt's first characters, if those alone are over the limit."""
    own = example.conversation
    with suppress(Refused):  # encoding will give the reason
        text = own.chat_for(chat).prompt_text(example.history, own.tools)
        size = FIRST_OPENING * (max_length + CUT_MARGIN)
        while size < len(text):
            if token_count(chat.tokenizer, text[:size]) > max_length + CUT_MARGIN:
                return text[:size]
            size *= 2
    return None


def is_far_too_long(example: Example, chat: Chat, max_length: int) -> bool:
    """False for some that are too long, and for all that fit."""
    if example.is_too_long:
        return True
    # Most prompts are short, and are spared the rendering.
    characters = len(str(example.history)) + len(str(example.conversation.tools))
    is_suspect = characters > FIRST_OPENING * max_length
    return is_suspect and overlong_opening(example, chat, max_length) is not None


def too_long_turns(examples: list[Example], chat: Chat, max_length: int) -> set[int]:
    """Of some examples of one conversation, the turns that are sure to be too long.

    What a template drops from the history stays dropped in later turns. So if two prompts share an
    opening, those between them have it too. Prompts after a tool's result are compared apart from
    those after a user's message, as a template may keep more for them.
    """

    @cache
    def opening(turn: int) -> str | None:
        return overlong_opening(replace(examples[0], turn=turn), chat, max_length)

    by_last_role: defaultdict[str, list[int]] = defaultdict(list)
    for example in examples:
        last_message = example.conversation.messages[example.turn - 1]
        by_last_role[last_message["role"]].append(example.turn)
    return {turn for turns in by_last_role.values() for turn in bisected(sorted(turns), opening)}


def bisected(turns: list[int], opening: Callable[[int], str | None]) -> list[int]:
    """The turns that have an overlong opening, as far as the ends of each range show it."""
    last = opening(turns[-1])
    if last is None:
        return []
    if opening(turns[0]) == last:
        return turns
    middle = len(turns) // 2
    return bisected(turns[:middle], opening) + bisected(turns[middle:], opening)


def screened(examples: Iterable[Example], chat: Chat, max_length: int) -> Iterator[Example]:
    """The same examples. Once many are of one conversation, those too long are marked."""
    # By each conversation's id, which stays its own while its examples are held here.
    met: defaultdict[int, list[Example]] = defaultdict(list)
    too_long: dict[int, set[int]] = {}
    for example in examples:
        identity = id(example.conversation)
        met[identity].append(example)
        if len(met[identity]) == FEWEST_SCREENED:
            too_long[identity] = too_long_turns(example.conversation.examples(), chat, max_length)
        yield replace(example, is_too_long=example.turn in too_long.get(identity, ()))

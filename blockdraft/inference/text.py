"""Stop strings and streaming, at the edge where tokens become text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from blockdraft.errors import InputError
from blockdraft.inference.loop import Answer
from blockdraft.target.chat import Chat

SPARE_TOKENS = 8


@dataclass(frozen=True)
class Stops:
    """An answer ends with the token that completes a stop string, and its text ends before it."""

    chat: Chat
    strings: Sequence[str]

    def __post_init__(self) -> None:
        if not all(isinstance(string, str) and string for string in self.strings):
            raise InputError("A --stop string must be text that is not empty. Remove it.")

    def __call__(self, tokens: list[int]) -> bool:
        if not self.strings:
            return False
        # A token is at least a byte. The tail alone may decode otherwise, so the whole decides.
        tail = SPARE_TOKENS + 4 * max(map(len, self.strings))
        texts = (self.chat.text(each).rstrip("\ufffd") for each in (tokens[-tail:], tokens))
        return all(any(string in text for string in self.strings) for text in texts)

    def text(self, tokens: list[int]) -> str:
        text = self.chat.text(tokens)
        return text[: min((text.index(s) for s in self.strings if s in text), default=None)]

    def stream(self, updates: Iterable[Answer]) -> Iterator[str]:
        """Pieces of one answer's text. What may yet turn out to be a stop string is held back."""
        shown = 0
        for answer in updates:
            text = self.text(answer.tokens)
            if not answer.done:
                text = text.rstrip("\ufffd")  # the last character may wait for its other bytes
                begun = (n for s in self.strings for n in range(len(s)) if text.endswith(s[:n]))
                text = text[: len(text) - max(begun, default=0)]
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)

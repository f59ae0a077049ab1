"""Stop strings and streaming, at the edge where tokens become text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenizers.decoders import DecodeStream

from blockdraft.errors import InputError
from blockdraft.inference.sequence import Sequence
from blockdraft.target.chat import Chat

SPARE_TOKENS = 8
MOST_BYTES_PER_CHARACTER = 4


class Detokenizer:
    """The text that each further token adds. A character comes with its last byte."""

    def __init__(self, chat: Chat) -> None:
        self.backend = getattr(chat.tokenizer, "backend_tokenizer", None)
        self.stream = DecodeStream(skip_special_tokens=True)

    def step(self, token: int) -> str:
        if self.backend is None:  # a tokenizer in Python cannot stream: its text comes at the end
            return ""
        try:
            return self.stream.step(self.backend, token) or ""
        except Exception as error:  # the library raises no narrower type
            if "Invalid prefix" not in str(error):
                raise
        # Bytes that are no UTF-8 have changed how earlier ones read.
        self.stream = DecodeStream(skip_special_tokens=True)
        return self.stream.step(self.backend, token) or ""


@dataclass(frozen=True)
class Stops:
    """An answer ends with the token that completes a stop string, and its text ends before it."""

    chat: Chat
    strings: list[str]

    def __post_init__(self) -> None:
        if not all(isinstance(string, str) and string for string in self.strings):
            raise InputError("A --stop string must be text that is not empty. Remove it.")

    def __call__(self, tokens: list[int]) -> bool:
        """Whether the last token has completed a stop string."""
        if not self.strings:
            return False
        tail = SPARE_TOKENS + MOST_BYTES_PER_CHARACTER * max(map(len, self.strings))
        # The tail is quick to decode, but may read otherwise without what comes before it.
        return self._holds_stop(tokens[-tail:]) and self._holds_stop(tokens)

    def text(self, tokens: list[int]) -> str:
        text = self.chat.text(tokens)
        starts = [text.index(string) for string in self.strings if string in text]
        return text[: min(starts)] if starts else text

    def stream(self, updates: Iterable[Sequence]) -> Iterator[str]:
        """Pieces of one answer's text. What may yet turn out to be a stop string is held back."""
        detokenizer = Detokenizer(self.chat)
        decoded_tokens = 0
        shown_characters = 0
        pending = ""
        for sequence in updates:
            if sequence.finished:
                piece = self.text(sequence.tokens)[shown_characters:]
            else:
                pending += "".join(map(detokenizer.step, sequence.tokens[decoded_tokens:]))
                decoded_tokens = len(sequence.tokens)
                piece = pending[: len(pending) - self.begun_stop(pending)]
                pending = pending[len(piece) :]
            if piece:
                shown_characters += len(piece)
                yield piece

    def _holds_stop(self, tokens: list[int]) -> bool:
        text = self.chat.text(tokens).rstrip("\ufffd")  # a character may wait for its other bytes
        return any(string in text for string in self.strings)

    def begun_stop(self, text: str) -> int:
        """The length of the longest end of `text` that starts a stop string."""
        starts = (string[:length] for string in self.strings for length in range(len(string)))
        return max((len(start) for start in starts if text.endswith(start)), default=0)

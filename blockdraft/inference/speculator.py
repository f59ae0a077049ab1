"""The Python API."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from blockdraft.config import DEFAULT_NEW_TOKENS, Precision, PromptSettings, Sampling, Verify
from blockdraft.errors import InputError
from blockdraft.inference.loop import SPECULATIVE_BATCH, Request
from blockdraft.inference.pair import Pair
from blockdraft.model.chat import Message, Refused


@dataclass(frozen=True)
class Result:
    tokens: list[int]
    """The new token ids, with the end token if there was one."""
    text: str
    produced: list[int]
    """Tokens produced by each verification pass."""


class Speculator:
    """Generates what the target would, in fewer passes. Make one with `from_pretrained`."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    @classmethod
    def from_pretrained(
        cls,
        draft: str | PathLike[str] | None,
        target: str | PathLike[str] | None = None,
        *,
        precision: Precision = "auto",
        chat_template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> "Speculator":
        """Load a draft and its target, each a folder or a hub name. No draft decodes plainly."""
        draft, target = (None if name is None else fspath(name) for name in (draft, target))
        return cls(Pair.load(draft, target, precision, chat_template, template_kwargs))

    def generate(
        self,
        prompts: Sequence[str | list[Message] | list[int]],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | Sequence[int] | None = None,
        verify: Verify = "coupled",
    ) -> list[Result]:
        """Answer each prompt: a user message, a list of chat messages or a list of token ids."""
        sampling = Sampling(temperature, top_p, top_k, verify)
        PromptSettings(max_new_tokens=max_new_tokens)
        if isinstance(prompts, str):
            raise InputError("prompts must be a list. Pass one message as [message].")
        if seed is None:
            seed = [secrets.randbits(63) for _ in prompts]
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(
                f"There are {len(seeds)} seeds for {len(prompts)} prompts. Match them."
            )
        requests = []
        for number, (prompt, own) in enumerate(zip(prompts, seeds, strict=True), 1):
            try:
                requests.append(Request(self._pair.encode(prompt), max_new_tokens, int(own)))
            except Refused as error:
                raise InputError(f"Cannot answer prompt {number}: {error}.") from error
        answers = self._pair.decoder(sampling).answers(requests, SPECULATIVE_BATCH)
        return [Result(a.tokens, self._pair.chat.text(a.tokens), a.produced) for a in answers]

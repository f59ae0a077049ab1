"""The Python API."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    Precision,
    PrepareSettings,
    PromptSettings,
    Sampling,
    Speculation,
    Verify,
)
from blockdraft.errors import InputError
from blockdraft.inference.loop import SPECULATIVE_BATCH, Request
from blockdraft.inference.pair import Pair
from blockdraft.inference.text import Stops
from blockdraft.target.chat import Message, Refused

Prompt = str | list[Message] | list[int]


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
        generic: bool = False,
    ) -> "Speculator":
        """Load a draft and its target, each a folder or a hub name. No draft decodes plainly."""
        draft, target = (None if name is None else fspath(name) for name in (draft, target))
        return cls(
            Pair.load(draft, target, precision, chat_template, template_kwargs, generic=generic)
        )

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | Sequence[int] | None = None,
        verify: Verify = "coupled",
        *,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        draft_temperature: float | None = None,
        tree_nodes: int | None = None,
        chain: bool = False,
        batch_size: int = SPECULATIVE_BATCH,
    ) -> list[Result]:
        """Answer each prompt: a user message, a list of chat messages or a list of token ids."""
        if isinstance(prompts, str):
            raise InputError("prompts must be a list. Pass one message as [message].")
        PrepareSettings(batch_size=batch_size)
        filters = min_p, repetition_penalty, draft_temperature
        sampling = Sampling(temperature, top_p, top_k, verify, None, *filters)
        decoder = self._pair.decoder(sampling, Speculation(tree_nodes).tree_nodes, chain)
        stops, requests = self._requests(prompts, max_new_tokens, seed, stop)
        answers = decoder.answers(requests, batch_size)
        return [Result(a.tokens, stops.text(a.tokens), a.produced) for a in answers]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tree_nodes: int | None = None,
        chain: bool = False,
        **sampling: Any,
    ) -> Iterator[str]:
        """One answer's text, piece by piece. Sampling takes the keywords of `generate`."""
        nodes = Speculation(tree_nodes).tree_nodes
        decoder = self._pair.decoder(Sampling(**sampling), nodes, chain)
        stops, requests = self._requests([prompt], max_new_tokens, seed, stop)
        return stops.stream(decoder.updates(requests))

    def _requests(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        seed: int | Sequence[int] | None,
        stop: str | Sequence[str] | None,
    ) -> tuple[Stops, list[Request]]:
        PromptSettings(max_new_tokens=max_new_tokens)
        stops = Stops(self._pair.chat, [stop] if isinstance(stop, str) else list(stop or ()))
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
                requests.append(Request(self._pair.encode(prompt), max_new_tokens, int(own), stops))
            except Refused as error:
                raise InputError(f"Cannot answer prompt {number}: {error}.") from error
        return stops, requests

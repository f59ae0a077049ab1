"""The Python API."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from blockdraft.inference.engine import SPECULATIVE_BATCH, Engine
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
from blockdraft.inference.text import Stops
from blockdraft.run.corpus import read_corpus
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

    def __init__(self, models: Models) -> None:
        self._models = models
        self._idle: dict[tuple[bool, int | None], Engine] = {}  # the last one, for its CUDA graphs

    @classmethod
    def from_pretrained(
        cls,
        draft: str | PathLike[str] | None,
        target: str | PathLike[str] | None = None,
        *,
        corpus: str | PathLike[str] | None = None,
        precision: Precision = "auto",
        chat_template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        generic: bool = False,
    ) -> "Speculator":
        """Load a draft and its target, each a folder or a hub name.

        `corpus` is a run folder, in whose training answers n-grams are looked up. With a corpus and
        no draft it speculates by lookup alone, and with neither it decodes plainly.
        """
        draft_name = None if draft is None else fspath(draft)
        target_name = None if target is None else fspath(target)
        models = Models.load(
            draft_name,
            target_name,
            precision,
            chat_template,
            template_kwargs,
            generic=generic,
            corpus=None if corpus is None else read_corpus(fspath(corpus)),
        )
        return cls(models)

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
        PrepareSettings(batch_size=batch_size)  # settings check their own bounds
        sampling = Sampling(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            verify=verify,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            draft_temperature=draft_temperature,
        )
        uses_trees = self._uses_trees(sampling, tree_nodes, chain)
        stops = self._stops(stop)
        requests = self._requests(prompts, max_new_tokens, sampling, seed, stops)
        with self._engine(uses_trees, tree_nodes, batch_size) as engine:
            sequences = engine.generate(requests)
        return [Result(each.tokens, stops.text(each.tokens), each.produced) for each in sequences]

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
        settings = Sampling(**sampling)
        uses_trees = self._uses_trees(settings, tree_nodes, chain)
        stops = self._stops(stop)
        (request,) = self._requests([prompt], max_new_tokens, settings, seed, stops)

        def pieces() -> Iterator[str]:  # apart, so that bad input is refused before the first read
            with self._engine(uses_trees, tree_nodes, 1) as engine:
                sequence = engine.submit(request)
                try:
                    yield from stops.stream(engine.run())
                finally:  # a stream may be left unread
                    engine.abort(sequence)

        return pieces()

    @contextmanager
    def _engine(self, uses_trees: bool, nodes: int | None, batch_size: int) -> Iterator[Engine]:
        """Each call has an engine to itself, so that open streams do not affect each other."""
        engine = self._idle.pop((uses_trees, nodes), None)
        self._idle.clear()
        if engine is None:
            engine = self._models.tree_engine(nodes) if uses_trees else self._models.chain_engine()
        engine.max_batch_size = batch_size
        try:
            yield engine
        finally:
            if not engine.has_work:
                self._idle = {(uses_trees, nodes): engine}

    def _uses_trees(self, sampling: Sampling, nodes: int | None, chain: bool) -> bool:
        Speculation(tree_nodes=nodes)
        return self._models.uses_trees(sampling, nodes, chain)

    def _stops(self, stop: str | Sequence[str] | None) -> Stops:
        return Stops(self._models.chat, [stop] if isinstance(stop, str) else list(stop or ()))

    def _requests(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        sampling: Sampling,
        seed: int | Sequence[int] | None,
        stops: Stops,
    ) -> list[Request]:
        PromptSettings(max_new_tokens=max_new_tokens)
        if seed is None:
            seed = [secrets.randbits(63) for _ in prompts]
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(
                f"There are {len(seeds)} seeds for {len(prompts)} prompts. Match them."
            )
        requests = []
        for number, (prompt, own_seed) in enumerate(zip(prompts, seeds, strict=True), 1):
            try:
                ids = self._models.encode(prompt)
            except Refused as error:
                raise InputError(f"Cannot answer prompt {number}: {error}.") from error
            seeded = replace(sampling, seed=int(own_seed) % 2**63)
            requests.append(Request(ids, max_new_tokens, seeded, stops))
        return requests

"""The Python API."""

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Literal

from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    Precision,
    PrepareSettings,
    PromptSettings,
    Sampling,
    Speculation,
    Verify,
)
from blockdraft.data.given_messages import given_tools, message_ids
from blockdraft.errors import InputError
from blockdraft.inference.engine import SPECULATIVE_BATCH, Engine
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
from blockdraft.inference.text import Stops
from blockdraft.inference.verification import rule_for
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
    finish_reason: Literal["stop", "length"]
    """Whether it ended at an end token or a stop string, or else at a limit."""
    prompt_tokens: int


def number(name: str, value: Any) -> Any:
    """Python's own, since numpy's and torch's would pass the settings' checks unseen."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real) or not (isinstance(value, Integral) or math.isfinite(value)):
        raise InputError(f"{name} must be a finite number, not {value!r:.40}.")
    return value


def whole_number(name: str, value: Any) -> int:
    if (value := number(name, value)) != int(value):
        raise InputError(f"{name} must be a whole number, not {value}.")
    return int(value)


def checked_sampling(verify: Verify = "coupled", **given: Any) -> Sampling:
    """None leaves a setting at its default."""
    numbers = {name: number(name, value) for name, value in given.items() if value is not None}
    if "top_k" in numbers:
        numbers["top_k"] = whole_number("top_k", numbers["top_k"])
    return Sampling(verify=verify, **numbers)


def checked_nodes(tree_nodes: Any) -> int | None:
    if tree_nodes is None:
        return None
    return Speculation(tree_nodes=whole_number("tree_nodes", tree_nodes)).tree_nodes


def seeds_for(seed: Any, count: int) -> list[int]:
    if seed is None:
        return [secrets.randbits(63) for _ in range(count)]
    is_several = isinstance(seed, Iterable) and getattr(seed, "ndim", None) != 0
    seeds = list(seed) if is_several else [seed] * count
    if len(seeds) != count:
        raise InputError(f"There are {len(seeds)} seeds for {count} prompts. Match them.")
    return [int(number("seed", each)) % 2**63 for each in seeds]


def predictions_for(prediction: Any, count: int) -> list[str | None]:
    texts = list(prediction) if isinstance(prediction, list | tuple) else [prediction] * count
    if not all(text is None or isinstance(text, str) for text in texts):
        raise InputError("prediction must be text, or a list with a text or None for each prompt.")
    if len(texts) != count:
        raise InputError(f"There are {len(texts)} predictions for {count} prompts. Match them.")
    return texts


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
        allow_pickle: bool = False,
    ) -> "Speculator":
        """Load a draft and its target, each a folder or a hub name.

        `corpus` is a run folder, in whose training answers n-grams are looked up. With a corpus and
        no draft it speculates by lookup alone, and with neither it decodes plainly.
        `allow_pickle` lets a draft's mask vector be read from a pickle.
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
            allow_pickle=allow_pickle,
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
        tools: Sequence[dict[str, Any]] | None = None,
        prediction: str | Sequence[str | None] | None = None,
    ) -> list[Result]:
        """Answer each prompt: a user message, a list of chat messages or a list of token ids.

        Messages and `tools` may be in any spelling that logs are read in. A `prediction` is text
        that the answer may largely repeat, such as a file to edit. It affects only the speed.
        """
        if isinstance(prompts, Mapping):
            raise InputError("prompts must be a list. Pass one chat as [[message, ...]].")
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list. Pass one message as [message].")
        batch_size = whole_number("batch_size", batch_size)
        PrepareSettings(batch_size=batch_size)  # settings check their own bounds
        sampling = checked_sampling(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            verify=verify,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            draft_temperature=draft_temperature,
        )
        tree_nodes = checked_nodes(tree_nodes)
        uses_trees = self._uses_trees(sampling, tree_nodes, chain, prediction)
        stops = self._stops(stop)
        requests = self._requests(list(prompts), tools, max_new_tokens, sampling, seed, stops)
        requests = self._predicted(requests, prediction)
        with self._engine(uses_trees, tree_nodes, batch_size) as engine:
            sequences = engine.generate(requests)
        return [
            Result(
                tokens=each.tokens,
                text=stops.text(each.tokens),
                produced=each.produced,
                finish_reason="stop" if each.finish_reason == "stop" else "length",
                prompt_tokens=len(each.request.prompt),
            )
            for each in sequences
        ]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        tree_nodes: int | None = None,
        chain: bool = False,
        tools: Sequence[dict[str, Any]] | None = None,
        prediction: str | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """One answer's text, piece by piece. Sampling takes the keywords of `generate`."""
        settings = checked_sampling(**sampling)
        tree_nodes = checked_nodes(tree_nodes)
        uses_trees = self._uses_trees(settings, tree_nodes, chain, prediction)
        stops = self._stops(stop)
        requests = self._requests([prompt], tools, max_new_tokens, settings, seed, stops)
        (request,) = self._predicted(requests, prediction)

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

    def _uses_trees(
        self, sampling: Sampling, nodes: int | None, chain: bool, prediction: Any
    ) -> bool:
        if prediction is None:
            return self._models.uses_trees(sampling, nodes, chain)
        if chain or rule_for(sampling).draws_chain:
            raise InputError(
                "A prediction needs trees and verify='coupled'. Remove it, or chain and verify."
            )
        return True

    def _predicted(self, requests: list[Request], prediction: Any) -> list[Request]:
        texts = predictions_for(prediction, len(requests))
        return [
            replace(request, prediction=self._models.chat.encode(text)) if text else request
            for request, text in zip(requests, texts, strict=True)
        ]

    def _stops(self, stop: str | Sequence[str] | None) -> Stops:
        return Stops(self._models.chat, [stop] if isinstance(stop, str) else list(stop or ()))

    def _requests(
        self,
        prompts: Sequence[Prompt],
        tools: Sequence[dict[str, Any]] | None,
        max_new_tokens: int,
        sampling: Sampling,
        seed: int | Sequence[int] | None,
        stops: Stops,
    ) -> list[Request]:
        max_new_tokens = math.ceil(number("max_new_tokens", max_new_tokens))
        PromptSettings(max_new_tokens=max_new_tokens)
        seeds = seeds_for(seed, len(prompts))
        definitions = given_tools(tools)
        requests = []
        for place, (prompt, own_seed) in enumerate(zip(prompts, seeds, strict=True), 1):
            try:
                ids = self._encode(prompt, definitions)
            except Refused as error:
                raise InputError(f"Cannot answer prompt {place}: {error}.") from error
            requests.append(Request(ids, max_new_tokens, replace(sampling, seed=own_seed), stops))
        return requests

    def _encode(self, prompt: Any, tools: list[Any] | None) -> list[int]:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list | tuple) and any(isinstance(each, dict) for each in prompt):
            limit = self._models.max_length(None)
            prompt = message_ids(self._models.chat, list(prompt), tools, limit)
        elif tools:
            raise Refused("tools go only with text or a list of messages")
        return self._models.encode(prompt)

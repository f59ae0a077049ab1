"""A draft and prompts to eval results, by decoding or by replay."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from blockdraft.budget import Budget
from blockdraft.config import Sampling
from blockdraft.data.shards import Sample
from blockdraft.eval.estimate import estimate
from blockdraft.eval.measure import Measured, batched_speed, measure
from blockdraft.eval.results import (
    SCHEMA_VERSION,
    DomainResults,
    EvalResults,
    ServedResults,
    ShownAnswer,
    sampling_to_json,
)
from blockdraft.eval.weak import weak_domains
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.text import Detokenizer
from blockdraft.target.chat import Chat

SHOWN_PROMPT_TOKENS = 200  # the last ones
SHOWN_ANSWER_TOKENS = 1024  # the first ones


@dataclass(frozen=True)
class Evaluation:
    models: Models
    sampling: Sampling
    max_new_tokens: int
    max_length: int
    timed: int | None = None
    tree_nodes: int | None = None
    serving_engine: str | None = None  # which has no trees, unless `tree_nodes` asks for them
    batch_size: int | None = None
    show_answers: int = 0

    def decode(self, domains: dict[str, list[list[int]]], budget: Budget) -> EvalResults:
        models = self.models
        chain = models.chain_engine()
        is_chain_only = self.serving_engine is not None and self.tree_nodes is None
        tree = None
        if models.uses_trees(self.sampling, self.tree_nodes, is_chain_only):
            tree = models.tree_engine(self.tree_nodes)

        results = {}
        for name, prompts in domains.items():
            requests = seeded_requests(prompts, self.sampling, self.max_new_tokens, self.max_length)
            results[name] = self._entry(measure(name, chain, tree, requests, self.timed, budget))
            if size := self.batch_size:
                engines = models.chain_engine(size), models.plain_engine(size)
                results[name]["batched"] = batched_speed(*engines, requests)
        settings = {
            **sampling_to_json(self.sampling),
            "max_new_tokens": self.max_new_tokens,
            "tree_nodes": self.tree_nodes,
            "corpus_tokens": models.corpus.answer_tokens if models.corpus else None,
            "engine": self.serving_engine,
        }
        return eval_results(settings | self._setup(), results)

    def estimate(self, domains: dict[str, list[Sample]]) -> EvalResults:
        draft = self.models.draft
        assert draft is not None
        results = {
            name: self._entry(estimate(name, draft, self.models.target, samples))
            for name, samples in domains.items()
        }
        return eval_results({"estimate": True, **self._setup()}, results)

    def _entry(self, measured: Measured) -> DomainResults:
        if self.show_answers:
            answers = measured.answers[: self.show_answers]
            measured.figures["answers"] = [shown(each, self.models.chat) for each in answers]
        return measured.figures

    def _setup(self) -> dict[str, Any]:
        target = self.models.target
        return {
            "block_size": self.models.draft.config.block_size if self.models.draft else 1,
            "target": target.identity.name,
            "dtype": str(target.dtype).removeprefix("torch."),
            "device": target.device.type,
            "threads": torch.get_num_threads(),
        }


def eval_results(
    settings: dict[str, Any], domains: dict[str, DomainResults] | dict[str, ServedResults]
) -> EvalResults:
    return {
        "schema_version": SCHEMA_VERSION,
        "settings": settings,
        "domains": domains,
        "weak_domains": weak_domains(domains),
    }


def seeded_requests(
    prompts: list[list[int]], sampling: Sampling, max_new_tokens: int, max_length: int | None = None
) -> list[Request]:
    """Their seeds count up from the sampling's."""
    requests = []
    for number, prompt in enumerate(prompts):
        tokens = max_new_tokens
        if max_length is not None:
            tokens = max(1, min(tokens, max_length - len(prompt)))
        seed = ((sampling.seed or 0) + number) % 2**63
        requests.append(Request(prompt, tokens, replace(sampling, seed=seed)))
    return requests


def shown(answer: Sequence, chat: Chat) -> ShownAnswer:
    """The prefill's token and the last of each pass are the target's own, and the rest guessed."""
    guessed = [False]
    for count in answer.produced:
        guessed += [True] * (count - 1) + [False]
    tokens = answer.tokens[:SHOWN_ANSWER_TOKENS]
    detokenizer = Detokenizer(chat)
    pieces = [detokenizer.step(token) for token in tokens[:-1]]
    pieces.append(chat.text(tokens)[sum(map(len, pieces)) :])

    prompt = chat.text(answer.request.prompt[-SHOWN_PROMPT_TOKENS:])
    if len(answer.request.prompt) > SHOWN_PROMPT_TOKENS:
        prompt = "…" + prompt
    return {"prompt": prompt, "tokens": list(zip(pieces, guessed, strict=False))}

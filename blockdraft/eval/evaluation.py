"""A draft and prompts to eval results, by decoding or by replay, beside n-gram lookup."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from blockdraft.budget import Budget
from blockdraft.config import Sampling
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.eval.answered import Answered
from blockdraft.eval.estimate import Replayer
from blockdraft.eval.figures import domain_results, overall_results
from blockdraft.eval.measure import batched_speed, decode_together, time_prompts
from blockdraft.eval.results import (
    SCHEMA_VERSION,
    DomainResults,
    EvalResults,
    ServedResults,
    ShownAnswer,
    sampling_to_json,
)
from blockdraft.eval.verdict import break_even
from blockdraft.eval.weak import weak_domains
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.engine import SPECULATIVE_BATCH, Engine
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
    seen: Set[int] | None = None  # the fingerprints of the prompts that the draft trained on
    traffic: dict[str, int] = field(default_factory=dict)  # each domain's count of records
    run_corpus: Corpus | None = None  # for the baselines, where the models have no corpus
    features: Features | None = None

    def decode(self, domains: dict[str, list[list[int]]]) -> EvalResults:
        models = self.models
        answered = {}
        batched = {}
        for name, prompts in domains.items():
            requests = self._requests(prompts)
            timed = time_prompts(name, self._engines, requests[: self.timed], Budget(None))
            rest = decode_together(
                name, models.chain_engine(SPECULATIVE_BATCH), requests[len(timed) :]
            )
            decoded = [timed[index] for index in range(len(timed))] + list(map(Answered, rest))
            answered[name] = self._replayer.with_baselines(name, decoded)
            if size := self.batch_size:
                engines = models.chain_engine(size), models.plain_engine(size)
                batched[name] = batched_speed(*engines, requests)
        results = self.results(answered, self.decoding_settings())
        entries: dict[str, Any] = results["domains"]
        for name, speeds in batched.items():
            entries[name]["batched"] = speeds
        return results

    def estimate(self, domains: dict[str, list[Sample]]) -> EvalResults:
        answered = {name: self.replay(name, each) for name, each in domains.items()}
        return self.results(answered, {"estimate": True})

    def replay(self, name: str, samples: list[Sample]) -> list[Answered]:
        return self._replayer.estimate(name, samples)

    def replay_and_time(self, name: str, samples: list[Sample], budget: Budget) -> list[Answered]:
        """All answers are replayed. Their first prompts are then timed, while time is left."""
        answered = self.replay(name, samples)
        requests = self._requests([sample.prompt for sample in samples])
        for index, timed in time_prompts(name, self._engines, requests, budget).items():
            answered[index].timings = timed.timings
            answered[index].differences = timed.differences
        return answered

    def results(self, domains: dict[str, list[Answered]], settings: dict[str, Any]) -> EvalResults:
        entries = {name: self.entry(answers) for name, answers in domains.items()}
        results = eval_results(settings | self._setup(), entries)
        results["overall"] = overall_results(domains, self.traffic, self._guesses)
        return results

    def entry(self, answers: list[Answered]) -> DomainResults:
        if self.seen is not None:
            for each in answers:
                each.is_seen = each.sample.fingerprint in self.seen
        entry = domain_results(answers, self._guesses)
        if self.show_answers:
            first = answers[: self.show_answers]
            entry["answers"] = [shown(each.answer, self.models.chat) for each in first]
        return entry

    def decoding_settings(self) -> dict[str, Any]:
        return {
            **sampling_to_json(self.sampling),
            "max_new_tokens": self.max_new_tokens,
            "tree_nodes": self.tree_nodes,
            "corpus_tokens": self.models.corpus.answer_tokens if self.models.corpus else None,
            "engine": self.serving_engine,
        }

    def _requests(self, prompts: list[list[int]]) -> list[Request]:
        return seeded_requests(prompts, self.sampling, self.max_new_tokens, self.max_length)

    @property
    def _guesses(self) -> int:
        return self._replayer.draft.config.guesses

    @cached_property
    def _replayer(self) -> Replayer:
        models = self.models
        assert models.draft is not None
        return Replayer(
            models.draft, models.target, models.corpus or self.run_corpus, self.features
        )

    @cached_property
    def _engines(self) -> dict[str, Engine]:
        """To be timed, by their way of decoding."""
        models = self.models
        engines = {"chain": models.chain_engine()}
        is_chain_only = self.serving_engine is not None and self.tree_nodes is None
        if models.uses_trees(self.sampling, self.tree_nodes, is_chain_only):
            engines["tree"] = models.tree_engine(self.tree_nodes)
            # Only with the baselines' corpus, or the draft would race the weaker of two rivals.
            if self._replayer.corpus is models.corpus:
                without = replace(models, draft=None)
                engines["tree_without_draft"] = without.tree_engine(self.tree_nodes)
        return engines

    def _setup(self) -> dict[str, Any]:
        target = self.models.target
        config = self._replayer.draft.config
        corpus = self._replayer.corpus
        return {
            "block_size": config.block_size,
            "break_even": break_even(config, target.shape),
            "baseline_corpus_tokens": corpus.answer_tokens if corpus else None,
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

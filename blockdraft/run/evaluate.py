"""The eval stage: a draft and prompts to acceptance and speed."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from blockdraft.budget import Budget
from blockdraft.config import Sampling
from blockdraft.data.shards import Sample
from blockdraft.eval.estimate import estimate
from blockdraft.eval.measure import Measured, batched_speed, measure
from blockdraft.eval.shown import shown
from blockdraft.eval.weak import weak_domains
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.pair import tuned
from blockdraft.target.chat import Chat

SCHEMA_VERSION = 1


def results_of(settings: dict[str, Any], domains: dict[str, Any]) -> dict[str, Any]:
    results = {"schema_version": SCHEMA_VERSION, "settings": settings, "domains": domains}
    return results | {"weak_domains": weak_domains(domains)}


@dataclass(frozen=True)
class EvalStage:
    sampling: Sampling
    max_new_tokens: int
    max_length: int | None = None
    timed: int | None = None
    tree_nodes: int | None = None
    engine: str | None = None  # which has no trees, unless `tree_nodes` asks for them
    batch_size: int | None = None
    show_answers: int = 0
    chat: Chat | None = None  # for the answers to show

    def run(
        self, decoder: Decoder, domains: dict[str, list[list[int]]], budget: Budget
    ) -> dict[str, Any]:
        seed = self.sampling.seed or 0
        limit = self.max_length or decoder.target.shape.context_limit
        results, is_chain_only = {}, self.engine and self.tree_nodes is None
        fast = decoder if is_chain_only else tuned(decoder, self.tree_nodes)
        for name, prompts in domains.items():
            requests = [
                Request(prompt, max(1, min(self.max_new_tokens, limit - len(prompt))), seed + n)
                for n, prompt in enumerate(prompts)
            ]
            results[name] = self._entry(measure(name, decoder, fast, requests, self.timed, budget))
            if self.batch_size:
                results[name]["batched"] = batched_speed(decoder, requests, self.batch_size)
        settings = {
            **asdict(replace(self.sampling, seed=seed)),
            "max_new_tokens": self.max_new_tokens,
            "tree_nodes": self.tree_nodes,
            "engine": self.engine,
        }
        return results_of(settings | setup_of(decoder), results)

    def estimate(self, decoder: Decoder, domains: dict[str, list[Sample]]) -> dict[str, Any]:
        draft, target = decoder.draft, decoder.target
        assert draft is not None
        results = {n: self._entry(estimate(n, draft, target, each)) for n, each in domains.items()}
        return results_of({"estimate": True, **setup_of(decoder)}, results)

    def _entry(self, measured: Measured) -> dict[str, Any]:
        if not (self.chat and self.show_answers):
            return measured.figures
        answers = measured.answers[: self.show_answers]
        return measured.figures | {"answers": [shown(each, self.chat) for each in answers]}


def setup_of(decoder: Decoder) -> dict[str, Any]:
    return {
        "block_size": decoder.block_size,
        "target": decoder.target.identity.name,
        "dtype": str(decoder.target.dtype).removeprefix("torch."),
        "device": decoder.target.device.type,
        "threads": torch.get_num_threads(),
    }

"""The eval stage: a draft and prompts to acceptance and speed."""

from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from blockdraft.budget import Budget
from blockdraft.config import ColumnSettings, EvalSettings, Options, Sampling
from blockdraft.data.encoding import encode_prompt
from blockdraft.data.example import Conversation, Skips
from blockdraft.data.shards import Samples
from blockdraft.data.sources import read_source
from blockdraft.errors import InputError
from blockdraft.eval.measure import batched_speed, measure
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.pair import tuned
from blockdraft.model.chat import Chat, Refused
from blockdraft.pipeline.domains import data_folder, stored_folders
from blockdraft.train import checkpoint

SCHEMA_VERSION = 1
HELD_OUT = "held_out"


def read_prompt_files(
    options: list[str], columns: ColumnSettings, taken: list[str]
) -> dict[str, list[Conversation]]:
    """Each [NAME=]FILE under its name, or else its stem."""
    domains: dict[str, list[Conversation]] = {}
    for option in options:
        name, named, source = option.partition("=")
        if not named or Path(option).exists():
            name, source = Path(option.removesuffix(".gz")).stem or option, option
        if name in domains or name in taken:
            raise InputError(f"Two sets of prompts are named {name}. Name one as NAME={source}.")
        domains[name] = list(read_source(source, columns, False, Skips()))
    return domains


def first_turns(
    conversations: list[Conversation], chat: Chat, max_length: int, limit: int | None
) -> list[list[int]]:
    prompts: list[list[int]] = []
    skips = Skips()
    for conversation in conversations:
        try:
            prompts.append(encode_prompt(conversation.examples()[0], chat, max_length).prompt)
        except Refused as error:
            skips.add(conversation.where, str(error))
        if len(prompts) == limit:
            break
    if not prompts:
        raise InputError(f"No prompt can be used ({skips.first}). Name other --prompts.")
    return prompts


def held_out_prompts(run: Path) -> list[list[int]]:
    """Those of the data that the run trained on, which may be other runs'. Domains take turns."""
    found = checkpoint.latest(run / "checkpoints")
    folders = [data_folder(name) for name in stored_folders(run, found[1].data if found else [])]
    turns = zip_longest(*(Samples([folder], held_out=True) for folder in folders))
    return [sample.prompt for turn in turns for sample in turn if sample]


@dataclass(frozen=True)
class Prompts:
    """What `eval` was asked to measure."""

    draft: str | None
    held_out: dict[str, list[list[int]]]  # of --run
    files: dict[str, list[Conversation]]

    @classmethod
    def read(cls, options: Options) -> "Prompts":
        settings = options[EvalSettings]
        draft, held_out = settings.draft, {}
        if settings.run:
            folder = Path(settings.run).expanduser()
            draft = draft or str(folder / "draft")
            if prompts := held_out_prompts(folder):
                held_out[HELD_OUT] = prompts[: settings.limit]
            elif not settings.prompts:
                raise InputError(f"{folder} holds nothing out. Name files with --prompts.")
        files = read_prompt_files(settings.prompts or [], options[ColumnSettings], [*held_out])
        return cls(draft, held_out, files)

    def encoded(self, chat: Chat, max_length: int, limit: int | None) -> dict[str, list[list[int]]]:
        files = self.files.items()
        return self.held_out | {n: first_turns(each, chat, max_length, limit) for n, each in files}


@dataclass(frozen=True)
class EvalStage:
    sampling: Sampling
    max_new_tokens: int
    max_length: int | None = None
    timed: int | None = None
    tree_nodes: int | None = None
    engine: str | None = None  # which has no trees, unless `tree_nodes` asks for them
    batch_size: int | None = None

    def run(
        self, decoder: Decoder, domains: dict[str, list[list[int]]], budget: Budget
    ) -> dict[str, Any]:
        seed, target = self.sampling.seed or 0, decoder.target
        limit = self.max_length or target.shape.context_limit
        results, is_chain_only = {}, self.engine and self.tree_nodes is None
        fast = decoder if is_chain_only else tuned(decoder, self.tree_nodes)
        for name, prompts in domains.items():
            requests = [
                Request(prompt, max(1, min(self.max_new_tokens, limit - len(prompt))), seed + n)
                for n, prompt in enumerate(prompts)
            ]
            results[name] = measure(name, decoder, fast, requests, self.timed, budget)
            if self.batch_size:
                results[name]["batched"] = batched_speed(decoder, requests, self.batch_size)
        settings = {
            **asdict(replace(self.sampling, seed=seed)),
            "max_new_tokens": self.max_new_tokens,
            "tree_nodes": self.tree_nodes,
            "engine": self.engine,
            "block_size": decoder.block_size,
            "target": target.identity.name,
            "dtype": str(target.dtype).removeprefix("torch."),
            "device": target.device.type,
            "threads": torch.get_num_threads(),
        }
        return {"schema_version": SCHEMA_VERSION, "settings": settings, "domains": results}

"""The engine as the decoding loop of transformers' `generate`.

The engine runs ahead by whole blocks, each row at its own pace. Its tokens are then handed out a
column at a time, so that stopping criteria and streamers see what they would without a draft.
"""

from collections.abc import Generator, Hashable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from blockdraft.config import Sampling
from blockdraft.draft.config import check_shapes
from blockdraft.errors import InputError
from blockdraft.formats.reading import load_draft, locate_draft, read_config
from blockdraft.inference import borrowing
from blockdraft.inference import generate_arguments as arguments
from blockdraft.inference.costs import measure_costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import attached
from blockdraft.inference.planner import AdaptivePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.shape import TargetShape


@dataclass
class KeptEngine:
    """The engine that a model last ran with."""

    lock: Lock = field(default_factory=Lock)  # one thread drives an engine
    made_from: Hashable = None
    engine: Engine | None = None


# By model and not by callable, since `with_draft(...)` is often written inside each call.
KEPT_ENGINES: WeakKeyDictionary[Any, KeptEngine] = WeakKeyDictionary()


def last_change(location: str) -> int:
    """When a draft's files were written. A hub name has no such time."""
    path = Path(location)
    files = path.iterdir() if path.is_dir() else [path]
    return max((file.stat().st_mtime_ns for file in files if file.is_file()), default=0)


def requests_for(
    prompts: list[list[int]], max_new_tokens: int, sampling: Sampling
) -> list[Request]:
    """Seeds come from torch's generator, which greedy decoding leaves alone."""
    seeds = [0] * len(prompts)
    if sampling.temperature:
        seeds = torch.randint(2**63 - 1, (len(prompts),)).tolist()
    return [
        Request(prompt, max_new_tokens, replace(sampling, seed=seed))
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


def token_at(engine: Engine, sequence: Sequence, index: int) -> int:
    while len(sequence.tokens) <= index:
        if sequence.finished:
            raise InputError(
                f"An answer reached the context limit of {engine.target.shape.context_limit} "
                "tokens, which with_draft cannot pass. Lower max_new_tokens."
            )
        engine.step()
    return sequence.tokens[index]


def grow(
    engine: Engine, requests: list[Request], ids: Tensor, criteria: Any, pad_id: int | None
) -> Generator[Tensor, None, None]:
    """Yield `ids` with one more column each time, until the criteria have ended every row."""
    # As in transformers, a row that has ended goes on if there is no end token to pad it after.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    if pads and pad_id is None:
        raise InputError("Nothing can pad an answer that has ended. Set pad_token_id.")
    prompt_width = ids.shape[1]
    sequences: list[Sequence] = []
    ended: set[Sequence] = set()
    try:
        for request in requests:
            sequences.append(engine.submit(request))
        while len(ended) < len(sequences):
            index = ids.shape[1] - prompt_width
            column = [
                pad_id if pads and sequence in ended else token_at(engine, sequence, index)
                for sequence in sequences
            ]
            ids = torch.cat([ids, torch.tensor(column, device=ids.device)[:, None]], dim=1)
            for sequence, has_ended in zip(sequences, criteria(ids, None).tolist(), strict=True):
                if has_ended:
                    ended.add(sequence)
                if has_ended and pads:
                    engine.abort(sequence)
            yield ids
    finally:
        for sequence in sequences:
            engine.abort(sequence)


class DraftDecoding:
    """What `with_draft` returns. `generate` calls it in place of its own loop."""

    def __init__(self, draft: str, copy_weights: bool | None, allow_pickle: bool) -> None:
        self._location = locate_draft(draft, "with_draft")
        self._config, self._origin = read_config(self._location, "with_draft", allow_pickle)
        self._written = last_change(self._location)
        self._copy_weights = copy_weights
        self._allow_pickle = allow_pickle

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        stop_strings: str | list[str] | None = None,  # named, so that `generate` passes it on
        **inputs: Any,
    ) -> Any:
        given = arguments.callers_arguments()
        arguments.check_options(generation_config, given)
        arguments.check_inputs(model, inputs)
        borrowing.check_model(model)
        prompts = arguments.prompts_of(input_ids, inputs)
        sampling = arguments.sampling_of(logits_processor, generation_config.do_sample)
        arguments.check_penalty(logits_processor, input_ids, prompts)
        criteria = arguments.criteria_of(stopping_criteria, stop_strings, given.get("tokenizer"))
        max_new_tokens = max(1, criteria.max_length - input_ids.shape[1])
        requests = requests_for(prompts, max_new_tokens, sampling)
        pad = generation_config._pad_token_tensor  # the first end token, if no other is set
        pad_id = None if pad is None else int(pad)
        streamer = given["streamer"]

        ids = input_ids
        kept = KEPT_ENGINES.setdefault(model, KeptEngine())
        with kept.lock:
            engine = self._engine(model, kept)
            engine.max_batch_size = len(requests)
            engine.target.stop_ids = arguments.end_ids_of(criteria)
            with closing(grow(engine, requests, input_ids, criteria, pad_id)) as steps:
                for ids in steps:
                    if streamer is not None:
                        streamer.put(ids[:, -1].cpu())
        if streamer is not None:
            streamer.end()
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=ids)
        return ids

    def _engine(self, model: Any, kept: KeptEngine) -> Engine:
        copies = model.device.type == "cpu" if self._copy_weights is None else self._copy_weights
        weights = borrowing.fingerprint(model, copies)
        made_from = self._location, self._written, weights
        if kept.engine is None or kept.made_from != made_from:
            kept.engine = None  # its memory is freed first
            # Later calls may come from outside this one's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                kept.engine = self._new_engine(model, copies)
            kept.made_from = made_from
        return kept.engine

    def _new_engine(self, model: Any, copy_weights: bool) -> Engine:
        name = borrowing.name_of(model)
        check_shapes(self._location, self._config, name, TargetShape.of(name, model.config))
        draft = load_draft(self._location, "with_draft", self._allow_pickle)
        target = borrowing.borrowed_target(model, copy_weights)
        draft = attached(draft, self._location, self._origin, target)
        proposer = DraftProposer(draft, target, use_shortlist=True)
        return Engine(target, proposer, AdaptivePlanner(partial(measure_costs, target, proposer)))


def with_draft(
    draft: str | PathLike[str], *, copy_weights: bool | None = None, allow_pickle: bool = False
) -> DraftDecoding:
    """Decode with a draft in `model.generate(..., custom_generate=with_draft(draft))`.

    `draft` is a folder, a GGUF file or a hub name. The model stays as it is, and lends its weights.
    `copy_weights` fuses and packs a copy of them, for faster passes. That is the default on a CPU,
    where a draft gains little without it. `allow_pickle` lets a draft's mask vector be read from a
    pickle.
    """
    return DraftDecoding(fspath(draft), copy_weights, allow_pickle)

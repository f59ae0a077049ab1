"""Replay `prepare` for Qwen3-8B on a GPU of 80 GB, on lengths alone. It needs no GPU.

The chunks, the engine, admission and the inputs of each step are the real ones, at a GPU's
defaults. The target and its KV cache are meta tensors, and no pass runs. It counts how many rows
are busy, and how many tokens of the cache are read against those that the busy rows hold.
"""

import argparse
import json
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft.config import GPU_DEFAULTS, Sampling
from blockdraft.eval.benchmarking import QWEN3_8B
from blockdraft.eval.workload import Lengths, prepare_made_up
from blockdraft.inference.flat_runner import FlatRunner
from blockdraft.inference.graphs import Graphs, Step
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.runner import ModelRunner, RowInputs, StepResult
from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import Target
from blockdraft.target.attention import Pass

DEVICE_BYTES = 80e9
LIBRARY_BYTES = 1e9  # CUDA's context, cuBLAS and NCCL
KEY_TILE = 128  # the flash kernel works on so many keys at once, and is counted as reading them all
ONE_TOKEN = StepResult([0], None, None)


class Replay:
    """It takes the place of the device."""

    def __init__(self, target: Target, free_bytes: float) -> None:
        self.target = target
        self.free_bytes = free_bytes
        self.counts: Counter[str] = Counter()
        self.graphs: set[Hashable] = set()
        self.cache_bytes = 0  # of the present cache
        self.most_cache_bytes = 0

    def prefill(self, prefills: list[Prefill], first_row: int, propose: bool) -> list[StepResult]:
        self.counts["prefills"] += 1
        self.counts["preemptions"] += sum(bool(each.sequence.tokens) for each in prefills)
        self.counts["prefilled"] += sum(each.uncached for each in prefills)
        return [ONE_TOKEN] * len(prefills)

    def run_graph(self, key: Hashable, step: Step, inputs: list[Tensor]) -> None:
        self.graphs.add((key, inputs[0].shape))
        self.counts["graphed_steps"] += 1
        step(*inputs)

    def decode(self, end: int, branches: bool, propose: bool, groups: Any, *inputs: Tensor) -> None:
        rows = RowInputs(*inputs[: len(RowInputs._fields)])
        if self.target.is_flat:
            keys = Pass(rows.chain(0, 1, end), None, []).context(None).key_counts
            self.counts["read"] += int((keys + -keys % KEY_TILE).sum())
        else:
            self.counts["read"] += len(rows.anchors) * end

    def read(self, outputs: None, sequences: list[Sequence]) -> list[StepResult]:
        self.counts["steps"] += 1
        self.counts["rows"] += len(sequences)
        self.counts["needed"] += sum(each.anchor_position + 1 for each in sequences)
        return [ONE_TOKEN] * len(sequences)

    def copy(self, source: int, destination: int, length: int) -> None:
        self.counts["read"] += length
        self.counts["copied"] += length

    def run(self, lengths: Lengths, max_new_tokens: int) -> dict[str, Any]:
        set_rows = ModelRunner._set_rows
        close = ModelRunner.close

        def note_cache(runner: ModelRunner, rows: int) -> None:
            set_rows(runner, rows)
            self.cache_bytes = runner.cache.nbytes()
            self.most_cache_bytes = max(self.most_cache_bytes, self.cache_bytes)

        def note_closing(runner: ModelRunner) -> None:
            self.cache_bytes = 0
            close(runner)

        with (
            patch.multiple(ModelRunner, prefill=self.prefill, move=self.copy, _on_device=list),
            patch.multiple(ModelRunner, _decode=self.decode, _read=self.read),
            patch.multiple(ModelRunner, _set_rows=note_cache, close=note_closing),
            patch.multiple(FlatRunner, copy_slots=self.copy, move=lambda *_: None),
            patch.object(Graphs, "run", self.run_graph),
            patch.object(self.target, "free_bytes", self.left),
            TemporaryDirectory() as folder,
        ):
            batch_size = GPU_DEFAULTS.batch_size
            prepare_made_up(
                self.target, lengths, max_new_tokens, batch_size, Sampling(), Path(folder)
            )
        counts = self.counts
        return {
            "busy_rows": counts["rows"] / counts["steps"],
            "read_over_needed": counts["read"] / counts["needed"],
            "copied_over_needed": counts["copied"] / counts["needed"],
            "steps": counts["steps"],
            "graphed_steps": counts["graphed_steps"],
            "graphs": len(self.graphs),
            "prefills": counts["prefills"],
            "prefilled_tokens": counts["prefilled"],
            "preemptions": counts["preemptions"],
            "cache_gb": self.most_cache_bytes / 1e9,
        }

    def left(self) -> int:
        """A row cache is freed between chunks."""
        return int(self.free_bytes - (self.cache_bytes if self.target.is_flat else 0))


def replayed(lengths: Lengths, max_new_tokens: int, flat: bool) -> dict[str, Any]:
    config = Qwen3Config(num_key_value_heads=8, max_position_embeddings=40960, **QWEN3_8B)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    free_bytes = DEVICE_BYTES - LIBRARY_BYTES - 2 * model.num_parameters()
    target = Target(model, "Qwen3-8B", flat=flat)
    target.uses_graphs = True
    return Replay(target, free_bytes).run(lengths, max_new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=10_000)
    parser.add_argument("--max-new-tokens", type=int, default=GPU_DEFAULTS.max_new_tokens)
    parser.add_argument("--caches", nargs="+", choices=["flat", "rows"], default=["flat", "rows"])
    options = parser.parse_args()

    limit = options.max_new_tokens
    lengths = Lengths.mixed(options.prompts)
    results = {
        "prompts": options.prompts,
        "max_new_tokens": limit,
        "batch_size": GPU_DEFAULTS.batch_size,
        "mean_prompt": fmean(lengths.prompts),
        "longest_prompt": max(lengths.prompts),
        "mean_answer": fmean(min(limit, each) for each in lengths.answers),
        **{cache: replayed(lengths, limit, cache == "flat") for cache in options.caches},
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

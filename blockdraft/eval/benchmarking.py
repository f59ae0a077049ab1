"""What the benchmark scripts in `eval/` and `train/` share."""

import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft.data.batches import Anchored, collate
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.eval.replay import replay_answer
from blockdraft.target.adapter import Target
from blockdraft.target.loading import default_device, pick_dtype

QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "head_dim": 128,
    "vocab_size": 151_936,
}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 16,
    "vocab_size": 256,
}


def machine() -> dict[str, Any]:
    """Where a result was measured."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "cpu": named[1] if named else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": version("torch"),
        "transformers": version("transformers"),
    }


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    begun = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - begun


def run_blockdraft(*arguments: object) -> float:
    """Run a command in a process of its own, with its output on stderr. Returns its seconds."""
    command = [sys.executable, "-m", "blockdraft", *map(str, arguments)]
    begun = time.monotonic()
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.monotonic() - begun


def random_target(sizes: dict[str, int]) -> tuple[Target, int]:
    """A Qwen3 with random weights, and the count of weights in its layers."""
    torch.manual_seed(0)
    with (device := default_device()):
        config = Qwen3Config(num_key_value_heads=8, tie_word_embeddings=True, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=pick_dtype("auto", device))
    layer_weights = model.num_parameters(exclude_embeddings=True)
    return Target(model, "random"), layer_weights


def all_answers(run: Path) -> list[Sample]:
    """Of a prepared run that serves only for measuring, held out or not."""
    domain = Domain.open(run)
    return [*domain.samples(), *domain.samples(held_out=True)]


def replayed_length(draft: Draft, features: Features, samples: Iterable[Sample]) -> float:
    """The acceptance length over the target's own answers, without those that loop."""
    produced = []
    for sample in samples:
        if not loops(sample.answer):
            batch = collate([Anchored.everywhere(sample)], features, draft.config.guesses)
            produced += replay_answer(draft, features.target, batch)
    if not produced:
        raise InputError("No answer is left to replay. Prepare more prompts.")
    return sum(produced) / len(produced)

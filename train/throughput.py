"""Training speed on one GPU, with a live target of Qwen3-4B's shape and random weights.

The share of peak FLOP/s counts useful work only: no padding, no optimizer, nothing masked out.
The same run also times a large bf16 matmul, as the most that this device really reaches.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft.config import DraftSettings, FeatureSettings, Precision, QuantSettings
from blockdraft.data.batches import Anchored, draw_step
from blockdraft.data.features import Features
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Sample
from blockdraft.draft.config import derive_config
from blockdraft.target.adapter import Target
from blockdraft.target.loading import default_device, pick_dtype, trains_in_bf16
from blockdraft.train.backends import Backend
from blockdraft.train.initialization import initialize
from blockdraft.train.launch import Launch
from blockdraft.train.precision import QuantPlan
from blockdraft.train.student import Student
from blockdraft.train.tracking import peak_memory_gb
from blockdraft.train.trainer import GPU_RECIPE, Recipe, Trainer

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN3_4B |= {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151_936}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 8, "head_dim": 16, "vocab_size": 256}
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12}  # dense bf16
WARM_STEPS = 2


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    begun = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - begun


def matmul_flops(target: Target, size: int) -> float:
    matrix = torch.randn(size, size, device=target.device, dtype=target.dtype)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix) for _ in range(10))


def useful_flops(student: Student, layer_weights: int, item: Anchored) -> float:
    """With `layer_weights` 0, the target's features come from a cache."""
    config, shape = student.draft.config, student.target.shape
    hidden, layers, width = config.hidden_size, len(config.windows), config.heads * config.head_dim
    rows, trained = item.slots(config.guesses)
    length, context = int(rows.max()) + 1, int(item.anchors[-1])
    slots = len(item.anchors) * config.block_size
    seen = config.block_size * int((item.anchors + config.block_size).sum())  # query-key pairs
    target = 2 * length * layer_weights + 2 * length**2 * width * shape.layers
    target += 2 * len(rows.unique()) * hidden * shape.vocab_size  # its head
    return sum(
        (
            target if layer_weights else 0,
            4 * context * student.draft.fc.weight.numel(),  # features need no gradient
            6 * context * layers * 2 * hidden * config.kv_heads * config.head_dim,
            6 * slots * sum(weight.numel() for weight in student.draft.layers.parameters()),
            12 * seen * width * layers,
            4 * int(trained.sum()) * hidden * len(student.shortlist),  # nor does the head
        )
    )


def random_target(sizes: dict[str, int]) -> tuple[Target, int]:
    """Also the count of weights in its layers."""
    torch.manual_seed(0)
    with (device := default_device()):
        config = Qwen3Config(num_key_value_heads=8, tie_word_embeddings=True, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=pick_dtype("auto", device))
    layer_weights = model.num_parameters(exclude_embeddings=True)
    return Target(model, "random"), layer_weights


def random_trainer(
    target: Target,
    recipe: Recipe,
    length: int,
    micro_batch: int,
    precision: Precision = "auto",
    settings: QuantSettings | None = None,
) -> tuple[Trainer, Mixture]:
    torch.manual_seed(0)
    shape = derive_config(target.shape, DraftSettings(), 0, on_gpu=True)
    student = Student(shape, target, recipe.loss_vocabulary, trains_in_bf16(precision, target))
    plan = QuantPlan.of(student.draft, precision, settings or QuantSettings(), target.device)
    plan.apply(student.draft)
    ids = torch.randint(shape.vocab_size, (recipe.global_batch, length))
    samples = [Sample(each, length // 2) for each in ids]
    unused = Path(tempfile.gettempdir(), "no-cache")
    features = Features(target, shape.target_layer_ids, [unused], FeatureSettings("live"))
    initialize(student, samples, features)
    backend = Backend(student, Accelerator(cpu=target.device.type == "cpu"), Launch())
    return Trainer(backend, features, recipe, micro_batch), Mixture([samples])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="half prompt, half answer")
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tiny", action="store_true", help="only check that this script runs")
    options, device = parser.parse_args(), default_device()
    if device.type != "cuda" and not options.tiny:
        print("Skipped: this benchmark needs a GPU.")
        return

    target, layer_weights = random_target(TINY if options.tiny else QWEN3_4B)
    recipe = replace(GPU_RECIPE, global_batch=2) if options.tiny else GPU_RECIPE
    trainer, samples = random_trainer(target, recipe, options.length, options.micro_batch)
    student = trainer.student

    for step in range(WARM_STEPS):
        trainer.step(samples, step, None)
    steps, figures = range(WARM_STEPS, WARM_STEPS + options.steps), list[dict[str, Any]]()
    spent = seconds(lambda: figures.extend(trainer.step(samples, step, None) for step in steps))
    if any(each["loss"] is None for each in figures):
        raise SystemExit("A step was not finite, so the timing is void.")
    drawn = (draw_step(samples, recipe.seed, s, recipe.global_batch, recipe.anchors) for s in steps)
    flops = sum(useful_flops(student, layer_weights, i) for items in drawn for i in items) / spent
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    peak = next((value for key, value in PEAK_FLOPS.items() if key in name), None)
    results = {
        "device": name,
        "tokens_per_second": sum(each["tokens"] for each in figures) / spent,
        "peak_memory_gb": peak_memory_gb(device),
        "useful_tflops": flops / 1e12,
        "share_of_peak": peak and flops / peak,
        "share_of_matmul": flops / matmul_flops(target, 256 if options.tiny else 8192),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

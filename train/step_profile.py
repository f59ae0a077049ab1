"""Where a training step's time goes on a CPU, and its useful FLOP/s against a large matmul."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from throughput import matmul_flops, seconds, useful_flops

from blockdraft.config import DraftSettings, FeatureSettings
from blockdraft.data.batches import draw_step
from blockdraft.data.features import Features
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Manifest, Samples
from blockdraft.draft.config import derive_config
from blockdraft.target.loading import load_target, trains_in_bf16
from blockdraft.train.backends import Backend
from blockdraft.train.initialization import initialize
from blockdraft.train.launch import Launch
from blockdraft.train.student import Student
from blockdraft.train.trainer import CPU_RECIPE, Trainer

KINDS = {
    "matmul": ("aten::mm", "aten::addmm", "aten::bmm"),
    "attention": ("flash_attention",),
    "Cholesky": ("cholesky",),
    "softmax": ("softmax",),
}


def kind_of(operator: str) -> str:
    found = (kind for kind, names in KINDS.items() if any(name in operator for name in names))
    return next(found, "other")


def shares(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(part / sum(parts.values()), 3) for name, part in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a prepared run")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    target = load_target(Manifest.agreed(options.data / "data").origin.target.name, "auto")
    config, recipe = derive_config(target.shape, DraftSettings(), 0, on_gpu=False), CPU_RECIPE
    caches, samples = [options.data / "features"], Samples([options.data / "data"])
    features = Features(target, config.target_layer_ids, caches, FeatureSettings("cache"))
    student = Student(config, target, recipe.loss_vocabulary, trains_in_bf16("auto", target))
    initialize(student, samples, features)
    trainer = Trainer(Backend(student, Accelerator(cpu=True), Launch()), features, recipe, 4)
    data, steps = Mixture([samples]), range(2, 2 + options.steps)
    trainer.step(data, 0, None)
    with torch.profiler.profile() as profile:
        trainer.step(data, 1, None)
    operators: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        operators[kind_of(event.key)] += event.self_cpu_time_total

    phases: dict[str, float] = defaultdict(float)

    def clocked(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            results = []
            phases[name] += seconds(lambda: results.append(work(*arguments)))
            return results[0]

        return run

    for name, owner, method in (
        ("reading features", features, "get"),
        ("forward, with the loss's gradient", student, "forward"),
        ("backward", trainer.backend, "backward"),
        ("Muon", trainer.optimizers[0], "step"),
    ):
        setattr(owner, method, clocked(name, getattr(owner, method)))
    spent = seconds(lambda: [trainer.step(data, step, None) for step in steps])
    phases["the rest"] = spent - sum(phases.values())
    drawn = (draw_step(data, 0, step, recipe.global_batch, recipe.anchors) for step in steps)
    useful = sum(useful_flops(student, 0, item) for items in drawn for item in items) / spent
    peak = matmul_flops(target, 2048)
    results = {"step_seconds": spent / options.steps, "useful_gflops": useful / 1e9}
    results |= {"matmul_gflops": peak / 1e9, "share_of_matmul": useful / peak}
    print(json.dumps(results | {"phases": shares(phases), "operators": shares(operators)}))


if __name__ == "__main__":
    main()

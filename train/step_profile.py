"""Where a training step's time goes on a CPU, and its useful FLOP/s against a large matmul."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from throughput import matmul_flops, useful_flops

from blockdraft.config import DraftSettings, FeatureSettings
from blockdraft.data.domains import Domain, Mixture
from blockdraft.data.features import Features
from blockdraft.draft.config import derive_config
from blockdraft.eval.benchmarking import machine, seconds
from blockdraft.run.folder import RunFolder
from blockdraft.target.loading import load_target, trains_in_bf16
from blockdraft.train.state import Recipe, Setup, TrainState
from blockdraft.train.trainer import Execution, Trainer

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

    domain = Domain.open(options.data)
    target = load_target(domain.manifest.origin.target.name, "auto")
    config = derive_config(target.shape, DraftSettings(), 0, on_gpu=False)
    caches = [RunFolder.of_domain(domain).features]
    features = Features(target, config.target_layer_ids, caches, FeatureSettings("cache"))
    state = TrainState(Setup(config, Recipe.default(on_gpu=False)))
    execution = Execution(in_bf16=trains_in_bf16("auto", target))
    trainer = Trainer(state, features, domain.samples(), execution)
    student = trainer.student
    data = Mixture([domain.samples()])
    trainer.step(data)
    with torch.profiler.profile() as profile:
        trainer.step(data)
    steps = range(state.step, state.step + options.steps)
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
    spent = seconds(lambda: [trainer.step(data) for _ in steps])
    phases["the rest"] = spent - sum(phases.values())
    drawn = [item for step in steps for item in trainer.draw(data, step)]
    useful = sum(useful_flops(student, 0, item) for item in drawn) / spent
    peak = matmul_flops(target, 2048)
    results = {
        "machine": machine(),
        "step_seconds": spent / options.steps,
        "useful_gflops": useful / 1e9,
        "matmul_gflops": peak / 1e9,
        "share_of_matmul": useful / peak,
        "phases": shares(phases),
        "operators": shares(operators),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

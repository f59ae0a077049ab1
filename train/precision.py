"""Acceptance after training in each precision, emulated, at equal steps and data.

Every draft is saved, exported where the table says so, and replayed greedily over the target's
answers to other prompts. Results are added to a JSON file one by one, so a stopped run continues.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from blockdraft.budget import Goal
from blockdraft.config import DraftSettings, FeatureSettings, Precision, QuantSettings, Storage
from blockdraft.data.domains import Domain, Mixture
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample, Samples
from blockdraft.draft.config import DraftConfig, derive_config, spare_token
from blockdraft.draft.network import Draft
from blockdraft.eval.benchmarking import all_answers, replayed_length
from blockdraft.files import read_json, write_json
from blockdraft.formats.dflash import save_draft
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft
from blockdraft.inference.models import for_decoding
from blockdraft.quant.emulation import Emulation
from blockdraft.quant.linear import QuantConfig
from blockdraft.run.folder import RunFolder
from blockdraft.target.loading import load_target, load_tokenizer, trains_in_bf16
from blockdraft.train.precision import QuantPlan
from blockdraft.train.state import Recipe, Setup, TrainState
from blockdraft.train.student import Student
from blockdraft.train.trainer import Execution, Trainer

CURVE_STEPS = 10  # averaged into one point


@dataclass(frozen=True)
class Variant:
    precision: Precision
    seed: int = 0
    off: tuple[str, ...] = ()  # NVFP4's stabilizers
    fc: QuantConfig | None = None
    finish: float = 0.0
    exports: list[Storage] = field(default_factory=list)


STABILIZERS = ("stochastic", "hadamard", "square_weights")
VARIANTS = {
    "nvfp4": Variant("nvfp4"),
    "fp32": Variant("fp32", exports=["nvfp4", "fp8"]),
    "fp8": Variant("fp8"),
    "mxfp8": Variant("mxfp8"),
    "fp8-nvfp4": Variant("fp8-nvfp4"),
    "fp32, seed 1": Variant("fp32", 1),
    "fp32, seed 2": Variant("fp32", 2),
    "nvfp4, no stabilizer": Variant("nvfp4", off=STABILIZERS, fc=QuantConfig(Emulation("nvfp4"))),
    "nvfp4, no care for fc": Variant("nvfp4", fc=QuantConfig(Emulation("nvfp4"))),
    "nvfp4, no stochastic rounding": Variant("nvfp4", off=("stochastic",)),
    "nvfp4, no Hadamard transform": Variant("nvfp4", off=("hadamard",)),
    "nvfp4, no square blocks": Variant("nvfp4", off=("square_weights",)),
    "nvfp4, last 15% unquantized": Variant("nvfp4", finish=0.15),
}


def plan_for(variant: Variant, config: DraftConfig, device: torch.device) -> QuantPlan:
    with torch.device("meta"):
        shapes = Draft(config)
    settings = QuantSettings(emulate=variant.precision != "fp32")
    configs = QuantPlan.of(shapes, variant.precision, settings, device).configs
    if variant.fc:
        configs["fc"] = variant.fc
    off: dict[str, Any] = dict.fromkeys(variant.off, False)
    for name, each in configs.items():
        configs[name] = replace(each, emulation=replace(each.emulation, **off))
    return QuantPlan(configs)


def train(
    variant: Variant, config: DraftConfig, features: Features, samples: Samples, steps: int
) -> tuple[Student, dict[str, Any]]:
    recipe = replace(Recipe.default(on_gpu=False), seed=variant.seed)
    plan = plan_for(variant, config, features.target.device)
    execution = Execution(
        in_bf16=trains_in_bf16(variant.precision, features.target),
        quantization=plan,
        unquantized_finish=variant.finish,
    )
    state = TrainState(Setup(config, recipe), goal=Goal(steps))
    trainer = Trainer(state, features, samples, execution)
    student = trainer.student
    data = Mixture([samples])
    metrics = [trainer.step(data) for _ in range(steps)]
    losses = torch.tensor([each.loss or torch.nan for each in metrics]).split(CURVE_STEPS)
    health = [item for each in metrics for item in each.health.items()]
    return student, {
        "quantized_share": round(plan.share(student.draft), 3),
        "most_saturated": max((v for key, v in health if key.endswith("saturated")), default=0),
        "most_flushed": max((v for key, v in health if key.endswith("flushed")), default=0),
        "loss": [round(float(part.nanmean()), 3) for part in losses],
    }


def accepted_guesses(folder: Path, features: Features, answers: list[Sample]) -> float:
    """Per pass."""
    draft = for_decoding(load_draft(str(folder)), features.target)
    return round(replayed_length(draft, features, answers) - 1, 4)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    base = torch.tensor(results["fp32"]["loss"])
    for name, result in results.items():
        steps = CURVE_STEPS * torch.arange(1, len(base) + 1)
        if "," not in name:
            curves.plot(steps, result["loss"], label=name)
        if name.startswith("nvfp4"):
            gaps.plot(steps, torch.tensor(result["loss"]) - base, label=name)
    for axes, label in ((curves, "training loss"), (gaps, "training loss above fp32's")):
        axes.set(xlabel="step", ylabel=label)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a prepared run, to train on")
    parser.add_argument("--held-out", type=Path, nargs="+", required=True, help="others, to replay")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--json", type=Path, required=True, help="the results")
    parser.add_argument("--figure", type=Path, help="draw the loss curves here")
    options = parser.parse_args()

    domain = Domain.open(options.data)
    origin = domain.manifest.origin
    target = load_target(origin.target.name, "fp32")
    samples = domain.samples()
    mask = spare_token(load_tokenizer(origin.target.name), target.shape.vocab_size)
    config = derive_config(target.shape, DraftSettings(), mask, on_gpu=False)
    caches = [RunFolder(run).features for run in (options.data, *options.held_out)]
    features = Features(target, config.target_layer_ids, caches, FeatureSettings("cache"))
    answers = [sample for run in options.held_out for sample in all_answers(run)]
    answers = [each for each in answers if len(each.answer) > 1 and not loops(each.answer)]
    setup = {"steps": options.steps, "samples": len(samples), "replayed_answers": len(answers)}
    stored = read_json(options.json) if options.json.exists() else {}
    if options.json.exists() and stored.get("setup") != setup:
        raise SystemExit(f"{options.json} is from another setup. Choose another --json.")
    results = stored.get("results", {})

    for name in [name for name in options.only if name not in results]:
        student, result = train(VARIANTS[name], config, features, samples, options.steps)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "draft")
            save_draft(student.folded(dict(student.named_parameters())), origin, folder)
            result["accepted_guesses"] = accepted_guesses(folder, features, answers)
            for storage in VARIANTS[name].exports:
                exported = export_draft(str(folder), storage, Path(scratch, storage))
                quantized = exported.quantized
                sizes = {key: getattr(quantized, key) for key in ("layers", "packed", "in_bf16")}
                sizes["file"] = exported.size
                guesses = accepted_guesses(Path(scratch, storage), features, answers)
                result[f"{storage}_export"] = {"accepted_guesses": guesses, **sizes}
        results[name] = result
        write_json(options.json, {"setup": setup, "results": results})
        print(name, json.dumps({k: v for k, v in result.items() if k != "loss"}), flush=True)
    if options.figure:
        draw(results, options.figure)


if __name__ == "__main__":
    main()

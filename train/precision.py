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
from accelerate import Accelerator

from blockdraft.config import DraftSettings, FeatureSettings, Precision, QuantSettings, Storage
from blockdraft.data.features import Features
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Manifest, Sample, Samples
from blockdraft.draft.config import DraftConfig, derive_config, spare_token
from blockdraft.eval.acceptance import loops
from blockdraft.eval.replay import replayed_length
from blockdraft.files import read_json, write_json
from blockdraft.formats.dflash import save_draft
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft
from blockdraft.inference.pair import for_decoding
from blockdraft.quant.emulation import Emulation
from blockdraft.quant.linear import QuantConfig
from blockdraft.target.loading import load_target, load_tokenizer, trains_in_bf16
from blockdraft.train.backends import Backend
from blockdraft.train.initialization import initialize
from blockdraft.train.launch import Launch
from blockdraft.train.precision import QuantPlan
from blockdraft.train.student import Student
from blockdraft.train.trainer import CPU_RECIPE, Trainer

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


def plan_for(variant: Variant, student: Student) -> QuantPlan:
    settings = QuantSettings(emulate=variant.precision != "fp32")
    plan = QuantPlan.of(student.draft, variant.precision, settings, student.target.device)
    off: dict[str, Any] = dict.fromkeys(variant.off, False)
    configs = (plan.configs | ({"fc": variant.fc} if variant.fc else {})).items()
    return QuantPlan({n: replace(t, emulation=replace(t.emulation, **off)) for n, t in configs})


def train(
    variant: Variant, config: DraftConfig, features: Features, samples: Samples, steps: int
) -> tuple[Student, dict[str, Any]]:
    target, recipe = features.target, replace(CPU_RECIPE, seed=variant.seed)
    torch.manual_seed(variant.seed)
    in_bf16 = trains_in_bf16(variant.precision, target)
    student = Student(config, target, recipe.loss_vocabulary, in_bf16)
    plan = plan_for(variant, student)
    plan.apply(student.draft)
    initialize(student, samples, features)
    backend = Backend(student, Accelerator(cpu=target.device.type == "cpu"), Launch())
    trainer = Trainer(backend, features, recipe, 4, variant.finish)
    data = Mixture([samples])
    figures = [trainer.step(data, step, steps) for step in range(steps)]
    losses = torch.tensor([each["loss"] or torch.nan for each in figures]).split(CURVE_STEPS)
    health = [item for each in figures for item in each.get("health", {}).items()]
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
    parser.add_argument("--json", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--figure", type=Path, help="draw the loss curves here")
    options = parser.parse_args()

    origin = Manifest.agreed(options.data / "data").origin
    target, samples = load_target(origin.target.name, "fp32"), Samples([options.data / "data"])
    mask = spare_token(load_tokenizer(origin.target.name), target.shape.vocab_size)
    config = derive_config(target.shape, DraftSettings(), mask, on_gpu=False)
    caches = [run / "features" for run in (options.data, *options.held_out)]
    features = Features(target, config.target_layer_ids, caches, FeatureSettings("cache"))
    folders = [run / "data" for run in options.held_out]
    answers = [
        sample
        for sample in (*Samples(folders), *Samples(folders, held_out=True))
        if len(sample.ids) > sample.start + 1 and not loops(sample.ids[sample.start :].tolist())
    ]
    setup = {"steps": options.steps, "samples": len(samples), "replayed_answers": len(answers)}
    stored = read_json(options.json) if options.json.exists() else {}
    results = stored["results"] if stored.get("setup") == setup else {}

    for name in [name for name in options.only if name not in results]:
        student, result = train(VARIANTS[name], config, features, samples, options.steps)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "draft")
            save_draft(student.folded(dict(student.named_parameters())), origin, folder)
            result["accepted_guesses"] = accepted_guesses(folder, features, answers)
            for storage in VARIANTS[name].exports:
                size, _, quantized = export_draft(str(folder), storage, Path(scratch, storage))
                sizes = {key: getattr(quantized, key) for key in ("layers", "packed", "in_bf16")}
                sizes["file"] = size
                guesses = accepted_guesses(Path(scratch, storage), features, answers)
                result[f"{storage}_export"] = {"accepted_guesses": guesses, **sizes}
        results[name] = result
        write_json(options.json, {"setup": setup, "results": results})
        print(name, json.dumps({k: v for k, v in result.items() if k != "loss"}), flush=True)
    if options.figure:
        draw(results, options.figure)


if __name__ == "__main__":
    main()

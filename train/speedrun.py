"""Acceptance length against wall-clock time, for our recipe and the published DFlash one.

Both train on one prepared run. Its held-out answers choose the baseline's rate and give the curve.
The last drafts are also replayed over other prepared runs. Ours is the `blockdraft train` command.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baseline import Baseline

from blockdraft.config import DraftSettings, FeatureSettings
from blockdraft.data.domains import Domain, Mixture
from blockdraft.data.features import Features
from blockdraft.draft.config import DraftConfig, derive_config, spare_token
from blockdraft.draft.network import Draft
from blockdraft.eval.benchmarking import all_answers, machine, replayed_length
from blockdraft.files import read_json, write_json
from blockdraft.formats.reading import load_draft
from blockdraft.run.folder import RunFolder
from blockdraft.target.loading import load_target, load_tokenizer

SNAPSHOTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the baseline's time


@dataclass
class Course:
    run: Path
    reported: list[Path]
    config: DraftConfig
    features: Features

    def validate(self, draft: Draft) -> float:
        answers = Domain.open(self.run).samples(held_out=True)
        return round(replayed_length(draft, self.features, answers), 3)

    def report(self, draft: Draft) -> dict[str, float]:
        lengths = {}
        for run in self.reported:
            answers = all_answers(run)
            lengths[run.name] = round(replayed_length(draft, self.features, answers), 3)
        return lengths

    def baseline(self, rate: float, minutes: float, is_final: bool) -> list[dict[str, Any]]:
        """The clock stops while a snapshot is measured."""
        data = Mixture([Domain.open(self.run).samples()])
        trainee = Baseline(self.config, self.features, data, rate)
        seconds = 0.0
        points = []
        for share in SNAPSHOTS if is_final else (1,):
            while seconds < 60 * minutes * share:
                begun = time.monotonic()
                trainee.step(seconds / (60 * minutes))
                seconds += time.monotonic() - begun
            point = {"seconds": round(seconds, 1), "steps": trainee.steps, "rate": rate}
            points.append(point | {"validation": self.validate(trainee.draft)})
            print(json.dumps(points[-1]), file=sys.stderr)
        return [*points[:-1], points[-1] | (self.report(trainee.draft) if is_final else {})]

    def ours(self, steps: int, seed: int) -> dict[str, Any]:
        """`seconds` leaves out start-up and saving, as the baseline's does."""
        with tempfile.TemporaryDirectory() as out:
            flags = ["--data", self.run, "--out", out, "--steps", steps, "--seed", seed]
            flags += ["--checkpoint-every", steps]
            begun = time.monotonic()
            command = [sys.executable, "-m", "blockdraft", "train", *map(str, flags)]
            subprocess.run(command, check=True)
            whole = round(time.monotonic() - begun, 1)
            found = RunFolder(Path(out)).last_checkpoint()
            assert found is not None
            draft = load_draft(f"{out}/draft").to(self.features.target.device).float()
            point = {"seconds": round(found.state.seconds, 1), "command_seconds": whole}
            point |= {"steps": steps, "seed": seed, "validation": self.validate(draft)}
            return point | self.report(draft)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, first = figure.subplots(), results["setup"]["regeneration_seconds"]
    for name, label in (("ours", "blockdraft, one run a point"), ("baseline", "DFlash's recipe")):
        points = sorted(((first + p["seconds"]) / 60, p["validation"]) for p in results[name])
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.axvspan(0, first / 60, color="0.9", label="regeneration")
    axes.set(xlabel="minutes", ylabel="held-out acceptance length", xlim=0, ylim=1)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a prepared run, to train on")
    add("--report", type=Path, nargs="*", default=[], help="other prepared runs, to replay")
    add("--minutes", type=float, default=30, help="the baseline's")
    add("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="tried for it")
    add("--trial-minutes", type=float, default=5, help="for each rate")
    add("--steps", type=int, nargs="*", default=[50, 100], help="ours, one run for each")
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--json", type=Path, required=True, help="the results; a stopped benchmark continues it")
    add("--figure", type=Path, help="draw the curves here")
    options = parser.parse_args()

    manifest = Domain.open(options.data).manifest
    name = manifest.origin.target.name
    target = load_target(name, "fp32")
    mask = spare_token(load_tokenizer(name), target.shape.vocab_size)
    config = derive_config(target.shape, DraftSettings(), mask, on_gpu=False)
    caches = [RunFolder(run).features for run in (options.data, *options.report)]
    features = Features(target, config.target_layer_ids, caches, FeatureSettings("cache"))
    course = Course(options.data, options.report, config, features)
    setup = {"target": name, **manifest.counts, "regeneration_seconds": round(manifest.seconds)}
    setup |= {
        "minutes": options.minutes,
        "trial_minutes": options.trial_minutes,
        "machine": machine(),
    }
    results = read_json(options.json) if options.json.exists() else {}
    if results and results.get("setup") != setup:
        raise SystemExit(f"{options.json} is from another setup. Choose another --json.")
    results = results or {"setup": setup, "trials": [], "baseline": [], "ours": []}

    def keep(kind: str, points: list[dict[str, Any]]) -> None:
        results[kind] += points
        write_json(options.json, results)

    for rate in options.rates:
        if all(trial["rate"] != rate for trial in results["trials"]):
            keep("trials", course.baseline(rate, options.trial_minutes, is_final=False))
    if not results["baseline"]:
        rate = max(results["trials"], key=lambda trial: trial["validation"])["rate"]
        keep("baseline", course.baseline(rate, options.minutes, is_final=True))
    for steps in options.steps:
        for seed in options.seeds:
            if all((p["steps"], p["seed"]) != (steps, seed) for p in results["ours"]):
                keep("ours", [course.ours(steps, seed)])
    if options.figure:
        draw(results, options.figure)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

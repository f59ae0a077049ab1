"""The train stage: prepared data to `draft/`."""

import secrets
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import (
    DraftSettings,
    FeatureSettings,
    QuantSettings,
    TrackSettings,
    TrainSettings,
    given,
)
from blockdraft.console import note
from blockdraft.data.features import Features
from blockdraft.data.shards import Samples
from blockdraft.draft.config import DraftConfig, derive_config, spare_token
from blockdraft.draft.network import Draft
from blockdraft.errors import refuse_changes
from blockdraft.formats.card import Card
from blockdraft.formats.dflash import config_from_json, config_to_json
from blockdraft.formats.reading import load_draft
from blockdraft.run.domains import Domains, check_mix, stored_folders
from blockdraft.run.job import Job, describe
from blockdraft.run.rehearsal import rehearse
from blockdraft.run.start import Start
from blockdraft.target.adapter import Target
from blockdraft.target.loading import load_shape, load_tokenizer, trains_in_bf16
from blockdraft.train import checkpoint
from blockdraft.train.backends import make_backend
from blockdraft.train.checkpoint import TrainState
from blockdraft.train.initialization import initialize
from blockdraft.train.loop import Loop
from blockdraft.train.precision import QuantPlan
from blockdraft.train.student import Student
from blockdraft.train.tracking import check_trackers, open_log
from blockdraft.train.trainer import CPU_RECIPE, GPU_RECIPE, Recipe, Trainer

USUAL_EPOCHS = 2  # with no count and no budget, each token is an anchor this often
MANY_EPOCHS = 20
ADAPTING_RATE = 0.5  # of the rate for a new draft


@dataclass(frozen=True)
class Plan:
    """What a run trains, from its checkpoint if it has one."""

    path: Path | None
    state: TrainState
    config: DraftConfig
    recipe: Recipe
    quantization: QuantPlan
    extras: dict[str, Any]  # --init and --mix, if the run has them
    start: Draft | None


def summarize(state: TrainState, draft: Path) -> None:
    best = "" if state.best is None else f", which validates at {state.best:.2f}"
    note(f"{draft} holds step {state.best_step:,} of {state.step:,}{best}.")
    for name, lengths in state.domains().items():
        before, after = lengths["before"], lengths["after"]
        if before and after:
            note(f"{name}: {before:.2f} before, {after:.2f} after ({after / before - 1:+.0%}).")
        elif after and len(state.names) > 1:
            note(f"{name}: {after:.2f}.")


@dataclass(frozen=True)
class TrainStage:
    target: str | None
    prepared: list[str] | None
    draft: DraftSettings
    settings: TrainSettings
    quantization: QuantSettings
    features: FeatureSettings
    tracking: TrackSettings
    start: Start | None
    mix: list[float] | None
    names: list[str] | None = None  # of the domains, if not those of their folders

    def run(self, job: Job, reserved_seconds: float = 0.0) -> TrainState:
        """Train until `reserved_seconds` before the budget's end."""
        found = checkpoint.latest(job.folder / "checkpoints")
        folders = self.prepared or stored_folders(job.folder, found[1].data if found else [])
        check_mix(self.mix, len(folders))
        domains = Domains.open(folders)
        samples, origin = domains.samples, domains.manifests[0].origin
        name = self.target or origin.target.name
        if found:
            refuse_changes(found[1].settings, {"data": domains.digests}, job.folder / "checkpoints")
        plan = self.plan(job, name, found, len(samples.longest(1)[0].ids))
        state, recipe = plan.state, plan.recipe

        resolved = asdict(plan.config.settings()) | asdict(recipe) | plan.extras
        state.settings = resolved | {"data": domains.digests}
        state.draft, state.data = config_to_json(plan.config), domains.to_store(job.folder)
        state.names = self.names or state.names or folders
        blocks = domains.count("training_tokens") / recipe.anchors
        epoch = max(blocks, len(samples)) / recipe.global_batch  # in steps
        self._count_steps(state, job.budget, ceil(USUAL_EPOCHS * epoch))
        if state.samples not in (0, len(samples)):
            note(f"The data went from {state.samples:,} to {len(samples):,} answers.")
            state.best, state.before = None, []  # they were measured on other answers
        state.samples = len(samples)

        target = job.target(name)
        domains.check_answered_by(target)
        if self.start:
            self.start.check_learned(target)
        features = self._features(job, target, plan.config, domains.folders, samples)
        note(f"Train: {describe(resolved)}, features {'cached' if features.cached else 'live'}.")
        trainer = self._trainer(job, plan, features, samples)
        run_id = (found and job.recorded().get("train", {}).get("id")) or secrets.token_hex(6)
        resolved |= {"id": run_id, "processes": ranks.count(), "backend": trainer.backend.name}
        resolved["precision"] = job.precision
        resolved["held"] = rehearse(trainer, samples, job.launch)
        job.record("train", resolved)

        data = domains.mixture(plan.extras.get("mix")), domains.held_out(plan.extras.get("mix"))
        every = self.settings.checkpoint_every or (500 if job.on_gpu else 250)
        origin, keep = replace(origin, target=target.identity), self.settings.keep_checkpoints
        facts = Card.target_facts(target.identity.name)
        card = Card(**facts, digest=target.identity.digest, data=domains.sources())
        loop = Loop(trainer, *data, state, job.folder, origin, card, every, keep)
        with open_log(job.folder, self.tracking, run_id, state.step, state.settings) as log:
            loop.run(job.budget.less(reserved_seconds), log)
        if state.step > MANY_EPOCHS * epoch:
            note("Warning: this many steps overfit so little data. More prompts would help.")
        job.record("train", resolved | {"steps": state.step, "validation": state.domains()})
        summarize(state, job.folder / "draft")
        return state

    def plan(
        self, job: Job, target: str, found: tuple[Path, TrainState] | None, length: int
    ) -> Plan:
        """Refuse what differs from the checkpoint, or cannot fit with sequences of this length."""
        path, state = found or (None, TrainState({}))
        settings, checkpoints = self.settings, job.folder / "checkpoints"
        extras = {"init": self.start and self.start.name, "mix": self.mix}
        stored = dict.fromkeys(extras) | state.settings if found else extras
        asked = given(settings, Recipe)
        changes = given(self.draft, DraftSettings) | asked | {k: v for k, v in extras.items() if v}
        refuse_changes(stored, changes, checkpoints)
        extras = {key: stored[key] for key in extras if stored[key]}
        usual = asdict(GPU_RECIPE if job.on_gpu else CPU_RECIPE)
        usual["learning_rate"] *= ADAPTING_RATE if self.start else 1
        recipe = Recipe(**{key: state.settings.get(key, usual[key]) for key in usual} | asked)
        with job.budget.paused():
            config = self._config(job, target, state)
            start = load_draft(self.start.name, "--init") if self.start and not found else None
            ranks.on_main(partial(check_trackers, self.tracking))
            with torch.device("meta"):
                shapes = Draft(config)
            device = job.accelerator.device
            quantization = QuantPlan.of(shapes, job.precision, self.quantization, device)

        estimate = job.estimate(target, length)
        to_write = max(1, settings.keep_checkpoints + 1 - len(checkpoint.saved(checkpoints)))
        estimate.add_draft(config, job.launch, to_write, "init" in extras)
        sequences = min(settings.micro_batch, ceil(recipe.global_batch / ranks.count()))
        estimate.add_activations(config, sequences, recipe.anchors, length, self._recomputes(job))
        estimate.check(job.folder)
        return Plan(path, state, config, recipe, quantization, extras, start)

    def _recomputes(self, job: Job) -> bool:
        return self.settings.activation_checkpointing or job.launch.recompute

    def _trainer(self, job: Job, plan: Plan, features: Features, samples: Samples) -> Trainer:
        torch.manual_seed(plan.recipe.seed)
        in_bf16 = trains_in_bf16(job.precision, features.target)
        note(f"The draft computes in {'bf16, with fp32 weights' if in_bf16 else 'fp32'}.")
        student = Student(plan.config, features.target, plan.recipe.loss_vocabulary, in_bf16)
        student.draft.recompute = self._recomputes(job)
        if plan.quantization.configs:
            plan.quantization.apply(student.draft)
            note(plan.quantization.describe(student.draft))
        if plan.path:
            student.restore(checkpoint.read(plan.path, "model/"))
            note(f"Continuing from step {plan.state.step}.")
        else:
            initialize(student, samples, features, plan.start)
        backend = make_backend(student, job.accelerator, job.launch)
        micro_batch, finish = self.settings.micro_batch, self.quantization.unquantized_finish
        trainer = Trainer(backend, features, plan.recipe, micro_batch, finish)
        if plan.path:
            checkpoint.restore_optimizers(plan.path, backend.weights, trainer.optimizers)
        return trainer

    def _config(self, job: Job, target: str, state: TrainState) -> DraftConfig:
        if state.draft:
            return config_from_json(state.draft, job.folder / "checkpoints")
        if self.start:
            return self.start.shape(target, self.draft, job.on_gpu)
        shape = load_shape(target)
        mask_token_id = spare_token(load_tokenizer(target), shape.vocab_size)
        asked = job.recorded().get("prepare", {}).get("draft", {})
        asked |= given(self.draft, DraftSettings)
        return derive_config(shape, DraftSettings(**asked), mask_token_id, job.on_gpu)

    def _count_steps(self, state: TrainState, budget: Budget, usual: int) -> None:
        if self.settings.steps is not None:
            state.steps = self.settings.steps
        elif budget.minutes is None:
            state.steps = state.steps or usual
        elif budget.exceeds(state.minutes):
            state.steps, state.minutes = None, budget.minutes
        elif state.steps and budget.minutes != state.minutes:
            note(f"This run keeps its count of {state.steps:,} steps. --steps sets another.")

    def _features(
        self, job: Job, target: Target, config: DraftConfig, folders: list[Path], samples: Samples
    ) -> Features:
        caches = [job.folder / "features", *(folder.parent / "features" for folder in folders)]
        features = Features(target, config.target_layer_ids, caches, self.features)
        if self.features.features == "cache":
            missing = (len(sample.ids) for sample in samples if not features.find(sample))
            ranks.on_main(lambda: features.check_room(sum(missing)))
        return features

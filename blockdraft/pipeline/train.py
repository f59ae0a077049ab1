"""The train stage: prepared data to `draft/`."""

from dataclasses import asdict, dataclass, replace
from math import ceil
from pathlib import Path

import torch

from blockdraft.budget import Budget
from blockdraft.config import DraftSettings, FeatureSettings, TrainSettings, given
from blockdraft.console import note
from blockdraft.data.features import Features
from blockdraft.data.shards import MANIFEST, Manifest, Samples
from blockdraft.errors import InputError, refuse_changes
from blockdraft.files import digest
from blockdraft.formats.dflash import config_from_json, config_to_json, save_draft
from blockdraft.model.draft_config import DraftConfig, derive_config, spare_token
from blockdraft.model.loading import load_shape, load_tokenizer
from blockdraft.model.target import Target
from blockdraft.pipeline.job import Job, describe
from blockdraft.train import checkpoint
from blockdraft.train.checkpoint import TrainState
from blockdraft.train.student import Student
from blockdraft.train.trainer import Recipe, Trainer

CPU_RECIPE = Recipe(global_batch=8, anchors=16, learning_rate=3e-3, loss_vocabulary=4096, seed=0)
GPU_RECIPE = Recipe(global_batch=32, anchors=128, learning_rate=1e-3, loss_vocabulary=32768, seed=0)
USUAL_EPOCHS = 2  # with no count and no budget, each token is an anchor this often
MANY_EPOCHS = 20


def data_folder(name: str | Path) -> Path:
    """A run folder's `data/`, or that folder named directly."""
    path = Path(name).expanduser()
    if (path / MANIFEST).is_file():
        return path.resolve()
    if not (path / "data" / MANIFEST).is_file():
        raise InputError(
            f"{name} holds no prepared data. Run `blockdraft prepare` first, "
            "or name a prepared run folder with --data."
        )
    return (path / "data").resolve()


@dataclass(frozen=True)
class TrainStage:
    target: str | None
    prepared: list[str] | None
    draft: DraftSettings
    settings: TrainSettings
    features: FeatureSettings

    def run(self, job: Job, reserved_seconds: float = 0.0) -> int:
        """Train until `reserved_seconds` before the budget's end. Returns the step reached."""
        checkpoints = job.folder / "checkpoints"
        path, state = checkpoint.latest(checkpoints) or (None, TrainState({}))
        folders = [data_folder(name) for name in self.prepared or state.data or [str(job.folder)]]
        manifests = [Manifest.load(folder) for folder in folders]
        origin = manifests[0].origin
        name = self.target or origin.target.name
        data = [digest(each.origin.target.digest, each.settings) for each in manifests]
        self.check_unchanged(job, data)

        config = self._config(job, name, state)
        usual = asdict(GPU_RECIPE if job.on_gpu else CPU_RECIPE)
        usual |= {key: state.settings[key] for key in usual if path}
        recipe = Recipe(**usual | given(self.settings, Recipe))
        resolved = asdict(config.settings()) | asdict(recipe)
        state.settings, state.draft = resolved | {"data": data}, config_to_json(config)
        own = (job.folder / "data").resolve()
        state.data = [] if folders == [own] else [str(folder) for folder in folders]

        target, samples = job.target(name), Samples(folders)
        for folder, manifest in zip(folders, manifests, strict=True):
            if manifest.origin.target.digest != target.identity.digest:
                raise InputError(
                    f"{folder} was prepared with other weights ({manifest.origin.target.name}) "
                    f"than {name} has. Name that model with --target, or prepare again."
                )
        tokens = sum(manifest.counts.get("training_tokens", 0) for manifest in manifests)
        if not tokens:
            raise InputError(f"{folders[0]} has nothing to train on. Prepare more data.")
        epoch = max(tokens / recipe.anchors, len(samples)) / recipe.global_batch  # in steps
        self._count_steps(state, job.budget, ceil(USUAL_EPOCHS * epoch))
        if state.samples not in (0, len(samples)):
            note(f"The data went from {state.samples:,} to {len(samples):,} answers.")
        state.samples = len(samples)
        features = self._features(job, target, config, folders, samples)

        torch.manual_seed(recipe.seed)
        student = Student(config, target, recipe.loss_vocabulary)
        trainer = Trainer(job.accelerator, student, features, recipe, self.settings.micro_batch)
        if path:
            checkpoint.restore(path, student, trainer.optimizers)
            note(f"Continuing from step {state.step}.")
        else:
            student.calibrate(samples, features)
        note(f"Train: {describe(resolved)}, features {'cached' if features.cached else 'live'}.")
        job.accelerator.wait_for_everyone()
        every = self.settings.checkpoint_every, self.settings.log_every
        trainer.run(samples, state, job.budget.less(reserved_seconds), job.folder, *every)
        if state.step > MANY_EPOCHS * epoch:
            note("Warning: this many steps overfit so little data. More prompts would help.")
        if job.accelerator.is_main_process:
            draft = student.folded().to(target.dtype)
            save_draft(draft, replace(origin, target=target.identity), job.folder / "draft")
        job.record("train", resolved | {"steps": state.step})
        note(f"Saved the draft after {state.step:,} steps in {job.folder / 'draft'}")
        return state.step

    def check_unchanged(self, job: Job, data: list[str] | None = None) -> None:
        """Refuse settings that differ from those of the run's checkpoint."""
        checkpoints = job.folder / "checkpoints"
        if found := checkpoint.latest(checkpoints):
            asked = given(self.draft, DraftSettings) | given(self.settings, Recipe)
            refuse_changes(found[1].settings, asked | ({"data": data} if data else {}), checkpoints)

    def _config(self, job: Job, target: str, state: TrainState) -> DraftConfig:
        if state.draft:
            return config_from_json(state.draft, job.folder / "checkpoints")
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
        writers = job.accelerator.num_processes
        features = Features(target, config.target_layer_ids, caches, self.features, writers)
        if self.features.features == "cache":
            features.check_room(sum(len(s.ids) for s in samples if not features.find(s)))
        return features

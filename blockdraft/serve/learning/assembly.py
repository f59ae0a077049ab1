"""Puts the parts of learning together around a scheduler, and takes them down in order."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from blockdraft.config import DEFAULT_LENGTH, DeviceSettings, Precision
from blockdraft.console import note
from blockdraft.data.domains import Domain
from blockdraft.data.features import GB
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.inference.models import Models, for_decoding
from blockdraft.run.folder import RunFolder
from blockdraft.run.memory import Estimate, device_bytes, draft_weights
from blockdraft.serve.learning.folder import LearningFolder
from blockdraft.serve.learning.indexing import Indexer
from blockdraft.serve.learning.learner import Learner
from blockdraft.serve.learning.recent_features import RecentFeatures
from blockdraft.serve.learning.recorder import Recorder
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.serve.learning.training import KEPT_CHECKPOINTS, Training
from blockdraft.serve.live import LiveModels
from blockdraft.serve.scheduler import Scheduler
from blockdraft.target.adapter import Target
from blockdraft.target.loading import trains_in_bf16
from blockdraft.train import checkpoint
from blockdraft.train.activations import FP32
from blockdraft.train.state import Setup
from blockdraft.train.trainer import Execution

SHARDS_SHARE = 0.05  # of the disk budget; the rest is for features
FURTHER_COPIES = 3  # of the weights: their average, and a candidate as it is stored and as served


def open_training(
    folder: LearningFolder, models: Models, precision: Precision, asked_gb: float | None
) -> Training:
    """Refuses a folder of another target, and a draft that the device could not train."""
    run = folder.run
    target = models.target
    manifest = folder.manifest_for(models)
    computed_in = "bf16" if target.dtype == torch.bfloat16 else "fp32"
    budget_gb = folder.settle_budget(asked_gb, computed_in)
    setup = folder.setup_for(models)
    execution = Execution(in_bf16=trains_in_bf16(precision, target))
    reserved = check_room(run, target, setup, execution)

    shards = ShardLog(run.data, manifest, SHARDS_SHARE * budget_gb * GB)
    run.record("learn", {"gb": budget_gb, "precision": computed_in})
    feature_bytes = (1 - SHARDS_SHARE) * budget_gb * GB
    taps = setup.config.target_layer_ids
    features = RecentFeatures(target, taps, run.features, feature_bytes, reserved)
    features.adopt([shards.samples(), shards.samples(held_out=True)])
    training = Training(folder, setup, execution, shards, features)
    note(
        f"Learning in {run.path}, which stores prompts and answers in up to {budget_gb:g} GB. It "
        f"holds {shards.manifest.counts.get('prompts', 0):,}, and {training.state.step:,} steps."
    )
    return training


def check_room(run: RunFolder, target: Target, setup: Setup, execution: Execution) -> float:
    """Returns the disk that checkpoints and the draft may still need."""
    to_write = max(1, KEPT_CHECKPOINTS + 1 - len(checkpoint.saved(run.checkpoints)))
    estimate = Estimate(DeviceSettings(), target.dtype.itemsize)
    length = min(DEFAULT_LENGTH, target.shape.context_limit)
    estimate.add_training(setup, execution, length, to_write)
    weights, _ = draft_weights(setup.config)
    memory = sum(estimate.memory.values()) + FURTHER_COPIES * FP32 * weights
    needs = f"about {memory / GB:.2g} GB of memory, and {estimate.disk / GB:.2g} GB for checkpoints"
    free_memory = device_bytes(DeviceSettings())
    free_disk = shutil.disk_usage(run.path).free
    if memory > free_memory or estimate.disk > free_disk:
        raise InputError(
            f"Learning needs {needs}. The device has {free_memory / GB:.2g} GB free, and the disk "
            f"{free_disk / GB:.2g} GB. Make room, start from a smaller --draft, or remove --learn."
        )
    note(f"Learning takes {needs}.")
    return estimate.disk


def measure_coming_draft(models: Models, setup: Setup) -> None:
    """A pass costs the same with any weights. Measured later, it would make requests wait."""
    if models.draft is None:
        untrained = Draft(setup.config)
        listed = min(setup.recipe.loss_vocabulary, setup.config.vocab_size)
        untrained.shortlist = list(range(listed))
        replace(models, draft=for_decoding(untrained, models.target)).measure_serving_costs()


@contextmanager
def learning(
    training: Training, others: list[Domain], live: LiveModels, scheduler: Scheduler
) -> Iterator[None]:
    """In place of the scheduler's own block. `others` are the domains of --corpus."""
    learner = Learner(training, Indexer(training.shards, others), live, scheduler)
    recorder = Recorder(training.shards, training.features)
    scheduler.on_finished = recorder.record
    with closing(recorder), scheduler, learner:
        yield

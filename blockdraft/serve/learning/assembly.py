"""Puts the parts of learning together around a scheduler, and takes them down in order."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from blockdraft.config import DEFAULT_LENGTH, DeviceSettings, Precision
from blockdraft.console import note
from blockdraft.data.domains import Domain
from blockdraft.data.features import GB
from blockdraft.draft.network import Draft
from blockdraft.inference.models import Models, for_decoding
from blockdraft.run.memory import Estimate
from blockdraft.serve.learning.folder import LearningFolder
from blockdraft.serve.learning.indexing import Indexer
from blockdraft.serve.learning.learner import Learner
from blockdraft.serve.learning.recent_features import RecentFeatures
from blockdraft.serve.learning.recorder import Recorder
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.serve.learning.training import KEPT_CHECKPOINTS, Training
from blockdraft.serve.live import LiveModels
from blockdraft.serve.scheduler import Scheduler
from blockdraft.target.loading import trains_in_bf16
from blockdraft.train.state import Setup
from blockdraft.train.trainer import Execution

SHARDS_SHARE = 0.05  # of the disk budget; the rest is for features


def open_training(
    folder: LearningFolder, models: Models, precision: Precision, budget_gb: float
) -> Training:
    """Refuses a folder of another target, and a draft that the device could not train."""
    run = folder.run
    target = models.target
    manifest = folder.manifest_for(models)
    setup = folder.setup_for(models)
    execution = Execution(in_bf16=trains_in_bf16(precision, target))
    length = min(DEFAULT_LENGTH, target.shape.context_limit)
    estimate = Estimate(DeviceSettings(), target.dtype.itemsize)
    estimate.add_training(setup, execution, length, KEPT_CHECKPOINTS + 1)
    estimate.check(run.path)

    shards = ShardLog(run.data, manifest, SHARDS_SHARE * budget_gb * GB)
    taps = setup.config.target_layer_ids
    features = RecentFeatures(target, taps, run.features, (1 - SHARDS_SHARE) * budget_gb * GB)
    features.adopt([shards.samples(), shards.samples(held_out=True)])
    training = Training(folder, setup, execution, shards, features)
    note(
        f"Learning in {run.path}, which stores prompts and answers. It holds "
        f"{manifest.counts.get('prompts', 0):,} of them, and {training.state.step:,} steps."
    )
    return training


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

"""Online training in a run folder: when it steps, and what it logs and saves there."""

import secrets
from dataclasses import replace

from blockdraft.budget import Goal
from blockdraft.config import TrackSettings, defaults_for
from blockdraft.data.domains import Domain
from blockdraft.data.shards import SERVED, Sample
from blockdraft.draft.network import Draft
from blockdraft.formats.card import Card
from blockdraft.formats.reading import load_draft
from blockdraft.formats.tables import drop_copies
from blockdraft.run.lineage import inherited
from blockdraft.serve.learning.folder import LearningFolder
from blockdraft.serve.learning.online import OnlineTrainer
from blockdraft.serve.learning.promotion import card_for
from blockdraft.serve.learning.recent_features import RecentFeatures
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.train import checkpoint
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.state import Setup, TrainState
from blockdraft.train.tracking import Log, StepMetrics, trim_metrics
from blockdraft.train.trainer import Execution

EPOCHS = 3  # how often each token is an anchor, on average
FEWEST_ANSWERS = 24  # to train on, as the first ones calibrate the draft
FEWEST_STEPS = 50  # between two trials of the weights
TRIAL_SHARE = 0.25  # of the steps so far, between two trials while more steps are earned
REREAD_STEPS = 10  # between two looks for new answers, while more steps are earned
KEPT_CHECKPOINTS = 2


class Training:
    """It takes no memory for weights until its first step."""

    def __init__(
        self,
        folder: LearningFolder,
        setup: Setup,
        execution: Execution,
        shards: ShardLog,
        features: RecentFeatures,
    ) -> None:
        self.folder = folder
        self.run = folder.run
        self.execution = execution
        self.shards = shards
        self.features = features
        if folder.checkpoint is None:
            digest = Domain(self.run.data, shards.manifest).digest
            self.state = TrainState(setup, names=[SERVED], data_digests=[digest])
        else:  # `blockdraft train` may have given it an end since
            self.state = replace(folder.checkpoint.state, goal=Goal())
        self.saved_step = self.state.step
        self.online: OnlineTrainer | None = None

        self.samples: list[Sample] = []  # the newest first
        self.cursor = 0  # the manifest's, when they were read
        self.read_step = 0
        self.counted_tokens = shards.learnable_tokens
        self.step_limit = max(self.state.step, self._earned_by(self.counted_tokens))

        has_draft = self.run.has_draft()
        self.past = Card.read(str(self.run.draft)) if has_draft else inherited(setup.init)
        # A kill may have come between the checkpoint and the draft that it calls the best.
        self.state.best_step = (self.past.steps or 0) if has_draft else 0
        self.tried_step = self.state.best_step
        self.seen = set(self.past.seen or ())
        run_id = self.run.recorded("train").get("id") or secrets.token_hex(6)
        self.run.record("train", setup.settings() | {"id": run_id})
        trim_metrics(self.run.metrics, self.state.step)
        self.log = Log(self.run.metrics, TrackSettings().log_every, trackers=[])
        self.unlogged: StepMetrics | None = None  # the last step's, which a validation may join

    @property
    def has_unread_answers(self) -> bool:
        return self.shards.manifest.cursor != self.cursor

    @property
    def earned_steps(self) -> int:
        """That are not yet taken."""
        return int(self.step_limit - self.state.step) if self.samples else 0

    @property
    def is_step_due(self) -> bool:
        is_behind = self.has_unread_answers and self.state.step >= self.read_step + REREAD_STEPS
        return self.earned_steps > 0 and not is_behind

    @property
    def is_trial_due(self) -> bool:
        if not self.samples:
            return False
        step = self.state.step
        interval = FEWEST_STEPS
        if self.earned_steps:
            longest = defaults_for(self.features.target.device.type == "cuda").checkpoint_every
            interval = max(FEWEST_STEPS, min(int(TRIAL_SHARE * step), longest))
        return step - self.tried_step >= interval

    @property
    def unsaved_steps(self) -> int:
        return self.state.step - self.saved_step

    def read_answers(self) -> None:
        """Each earns some steps, so that a quiet server neither overfits nor keeps its device busy.

        Steps that a busy server has not taken lapse with their answers' features.
        """
        self.cursor = self.shards.manifest.cursor
        self.read_step = self.state.step
        tokens = self.shards.learnable_tokens  # first, since an answer's features are stored first
        samples = self.features.samples()
        earned = self._earned_by(tokens - self.counted_tokens)
        self.counted_tokens = tokens
        at_hand = self._earned_by(sum(len(each.ids) - each.start - 1 for each in samples))
        self.step_limit = min(self.step_limit + earned, self.state.step + at_hand)
        if len(samples) < FEWEST_ANSWERS:
            self.samples = []
            return
        self.samples = samples
        self.state.samples = len(samples)
        self.seen.update(sample.fingerprint for sample in samples)
        if self.online is not None:
            self.online.use(samples)

    def step(self) -> None:
        self._write_log()
        self.unlogged = self._trainer().step()

    def candidate(self, held_out: list[Sample]) -> Draft:
        """The weights to try. They are validated on one chain too, as in any run's metrics."""
        online = self._trainer()
        draft = online.averaged()
        self.state.latest = online.trainer.validate(held_out, draft)
        if self.unlogged is not None:
            self.unlogged.is_checkpoint = True
            self.unlogged.validation = self.state.latest
        return draft

    def end_trial(self, best: Draft | None = None) -> None:
        """The checkpoint goes first, since a folder with only a draft cannot be continued."""
        state = self.state
        self.tried_step = state.step
        if best is not None:
            state.best = state.latest
            state.best_lengths = [state.latest]
            state.best_step = state.step
        self.save_checkpoint()
        if best is not None:
            manifest = self.shards.manifest
            card = card_for(self.past, state, manifest, self.samples)
            self.run.save_draft(best, manifest.origin, replace(card, seen=frozenset(self.seen)))

    def save_checkpoint(self) -> None:
        self._write_log()
        online = self._trainer()
        trainer = online.trainer
        tensors = checkpoint.contents(trainer.student, online.weights, trainer.optimizers)
        self.run.save_checkpoint(self.state, checkpoint.gather_on_main(tensors), KEPT_CHECKPOINTS)
        self.saved_step = self.state.step

    def _trainer(self) -> OnlineTrainer:
        if self.online is None:
            start = self._start()
            self.online = OnlineTrainer(
                self.state, self.features, self.samples, self.execution, start
            )
        return self.online

    def _start(self) -> Checkpoint | Draft | None:
        folder = self.folder
        if folder.checkpoint is not None or folder.init is None:
            return folder.checkpoint
        draft = load_draft(folder.init, allow_pickle=folder.allow_pickle)
        drop_copies(draft, self.features.target.embedding, self.features.target.lm_head_weight)
        return draft

    def _earned_by(self, tokens: int) -> float:
        recipe = self.state.setup.recipe
        return EPOCHS * tokens / (recipe.global_batch * recipe.anchors)

    def _write_log(self) -> None:
        if self.unlogged is not None and self.log.is_due(self.state.step, self.unlogged):
            self.log.write(self.state, self.unlogged)
        self.unlogged = None

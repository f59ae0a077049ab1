"""The train stage: it gives the trainer its data, and puts its results in the run folder."""

import secrets
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.config import (
    QuantSettings,
    TargetSettings,
    TrackSettings,
    TrainSettings,
)
from blockdraft.console import note
from blockdraft.data.domains import Domain, all_samples
from blockdraft.data.limits import warn_if_cut
from blockdraft.data.shards import Samples, longest_length
from blockdraft.data.shares import NEW_SHARE, Shares
from blockdraft.draft.network import Draft
from blockdraft.errors import refuse_changes
from blockdraft.formats.card import Card, Contexts, Source
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import load_draft
from blockdraft.formats.tables import drop_copies
from blockdraft.run.folder import RunFolder
from blockdraft.run.forecast import MANY_EPOCHS, Data, Forecast, needed_steps
from blockdraft.run.job import Job, describe
from blockdraft.run.lineage import fingerprints, inherited
from blockdraft.run.memory import draft_weights
from blockdraft.run.rounds import ended_behind_its_draft, first_new_shards, next_round
from blockdraft.run.saving import SavePlan, Saver, naming_last_checkpoint
from blockdraft.target.loading import trains_in_bf16
from blockdraft.train import checkpoint
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.dry_run import dry_run
from blockdraft.train.initialization import refresh_shortlist
from blockdraft.train.precision import QuantPlan
from blockdraft.train.state import Setup, TrainState, newest_set
from blockdraft.train.student import Student
from blockdraft.train.tracking import Log, StepMetrics, check_trackers, open_log
from blockdraft.train.trainer import Execution, Trainer

USUAL_EPOCHS = 2  # with no count and no budget, each token is an anchor this often


class TrainStage:
    def __init__(self, job: Job) -> None:
        """Refuse now what can be known without the data, so that `run` prepares nothing in vain."""
        assert job.plan.train is not None
        self.job = job
        self.plan = job.plan.train
        self.settings = job.options[TrainSettings]
        self.precision = job.options[TargetSettings].precision

        ranks.on_main(partial(job.folder.claim_training_outputs, job.plan.checkpoint))
        with job.budget.paused():
            self.start: Checkpoint | Draft | None = job.plan.checkpoint
            if self.start is None and job.plan.init:
                allow_pickle = job.options[TargetSettings].allow_pickle
                self.start = load_draft(job.plan.init.name, "--init", allow_pickle)
            ranks.on_main(partial(check_trackers, job.options[TrackSettings]))
            with torch.device("meta"):
                self.shapes = Draft(job.plan.config)
            asked = job.options[QuantSettings]
            device = job.accelerator.device
            self.quantization = QuantPlan.of(self.shapes, self.precision, asked, device)

        mode = self.settings.execution
        is_compiled = mode == "compiled" or (mode == "auto" and device.type == "cuda")
        self.execution = Execution(
            micro_batch=self.settings.micro_batch,
            recompute=self.settings.activation_checkpointing or job.launch.recompute,
            quantization=self.quantization,
            unquantized_finish=asked.unquantized_finish,
            launch=job.launch,
            accelerator=job.accelerator,
            # Some kernels are tuned anew for each shape that they meet.
            packed=is_compiled or self.quantization.library is not None,
            compiled=is_compiled,
        )

    def check_fits(self, length: int) -> None:
        """In memory and on disk, with sequences of this length."""
        job = self.job
        setup = self.plan.setup
        existing = ranks.on_main(lambda: len(checkpoint.saved(job.folder.checkpoints)))
        to_write = max(1, self.settings.keep_checkpoints + 1 - existing)
        estimate = job.estimate(length)
        estimate.add_training(setup, self.execution, length, to_write)
        estimate.check(job.folder.path)

    def run(self, domains: list[Domain], reserved_seconds: float = 0.0) -> TrainState:
        """Train until `reserved_seconds` before the budget's end."""
        job = self.job
        setup = self.plan.setup
        samples = all_samples(domains)
        state = self._state(domains, len(samples))
        first_step = state.step
        if len(samples):
            self.check_fits(len(samples.longest(1)[0].ids))
        for domain in domains:
            domain.check_trainable(job.target.identity)
        job.check_init()
        if job.plan.checkpoint is None:
            state.setup = self._without_copies(setup)

        shares = Shares(domains, setup.mix, setup.is_fair, state.first_new)
        state.newest = [state.names[index] for index in shares.grown]
        parts = shares.parts()
        amount = Data.of(domains)
        epoch_steps = amount.epoch_steps(setup.recipe)
        if state.goal.count is None and job.budget.minutes is None:
            # A later round passes over its new answers, with the old ones that are mixed in.
            new = sum(len(part.samples) for part in parts if part.is_new)
            passes = USUAL_EPOCHS * (min(1, new / NEW_SHARE / len(samples)) if new else 1)
            state.goal = replace(state.goal, count=state.first_step + ceil(passes * epoch_steps))
        budget = job.budget.less(reserved_seconds)
        ranks.on_main(partial(Forecast(job).before_training, state, amount, budget))
        for domain in domains:
            warn_if_cut(domain.manifest, on_gpu=job.accelerator.device.type == "cuda")

        trainer = self._trainer(state, domains, samples)
        data = shares.mixture()
        if len(parts) > 1:
            note(f"Shares of training: {shares.describe(state.names)}.")
        if state.first_step and not state.round_steps:
            refresh_shortlist(trainer.student, data)
        # Like a download, compiling is done once, and could take all of a short budget.
        with job.budget.paused() if self.execution.compiled else nullcontext():
            held = dry_run(trainer, samples)
        earlier = (
            ranks.on_main(partial(job.folder.recorded, "train")) if job.plan.checkpoint else {}
        )
        run_id = earlier.get("id") or secrets.token_hex(6)
        record = setup.settings() | {
            "id": run_id,
            "processes": ranks.count(),
            "backend": trainer.backend.name,
            "precision": self.precision,
            "held": held,
        }
        ranks.on_main(partial(job.folder.record, "train", record))

        card = self._card(state, domains, samples, amount)
        with (
            open_log(job.folder.metrics, job.options[TrackSettings], run_id, state) as log,
            closing(self._saver(trainer)) as saver,
        ):
            outputs = FolderOutputs(
                job.folder,
                saver,
                log,
                origin=replace(domains[0].manifest.origin, target=job.target.identity),
                card=card,
                own_seen=ranks.on_main(partial(fingerprints, domains)),
                checkpoint_every=self.plan.checkpoint_every,
                checkpoint_minutes=self.settings.checkpoint_minutes,
            )
            held_out = shares.validation_sets()
            if state.round > 1 and not any(each.samples for each in held_out[len(domains) :]):
                note(
                    "Warning: none of the new answers is held out, so only older ones can show "
                    "that the new draft is better. It takes two new sessions to hold one out."
                )
            trainer.train(data, held_out, outputs, job.budget.less(reserved_seconds))

        if state.round_steps > MANY_EPOCHS * epoch_steps:
            note("Warning: this many steps overfit so little data. More prompts would help.")
        record |= {"steps": state.step, "validation": state.validation()}
        record |= {"round": state.round, "is_replaced": state.has_replaced_draft}
        ranks.on_main(partial(job.folder.record, "train", record))
        summarize(state, job.folder.draft, has_stepped=state.step > first_step)
        if replace(card, steps=state.step).is_untrained:
            note(
                f"Warning: the draft is untrained after only {state.step:,} steps. "
                "Raise --minutes or --steps."
            )
        return state

    def _state(self, domains: list[Domain], samples: int) -> TrainState:
        """The checkpoint's or a new one, for the data and the goal of this command."""
        job = self.job
        digests = [domain.digest for domain in domains]
        state = TrainState(self.plan.setup, data_digests=digests, goal=self.plan.goal)
        if job.plan.checkpoint:
            stored = job.plan.checkpoint.state
            refuse_changes({"data": stored.data_digests}, {"data": digests}, job.folder.checkpoints)
            first_new = first_new_shards(stored, domains)
            if first_new is None:
                state = self._same_round(stored, samples)
            else:
                state = self._next_round(stored, first_new, samples)
        state.data_rounds = [domain.manifest.round.number for domain in domains]
        state.samples = samples
        state.data_folders = job.folder.stored_names(domains)
        if job.flags.prepares or not state.names:
            state.names = [domain.name for domain in job.plan.domains]

        is_kept = self.settings.steps is None and state.goal.count is not None
        if is_kept and job.budget.minutes not in (None, state.goal.minutes):
            note(f"This run keeps its count of {state.round_goal:,} steps. --steps sets another.")
        return state

    def _without_copies(self, setup: Setup) -> Setup:
        """Published drafts often hold the target's tables, which every checkpoint would repeat."""
        if not isinstance(self.start, Draft):
            return setup
        drop_copies(self.start, self.job.target.embedding, self.job.target.lm_head_weight)
        kept = self.start.config
        config = replace(
            setup.config, own_embedding=kept.own_embedding, own_lm_head=kept.own_lm_head
        )
        return replace(setup, config=config)

    def _same_round(self, stored: TrainState, samples: int) -> TrainState:
        state = replace(stored, goal=self.plan.goal)
        if state.samples not in (0, samples):
            note(f"The data went from {state.samples:,} to {samples:,} answers.")
            state.best = None  # it was measured on other answers
            state.initial_lengths = []
        return state

    def _next_round(self, stored: TrainState, first_new: list[int], samples: int) -> TrainState:
        folder = self.job.folder
        state = next_round(stored, first_new, self.settings.steps, self.job.budget.minutes)
        note(f"Round {state.round} trains on {samples - stored.samples:,} new answers too.")
        if ended_behind_its_draft(stored) and ranks.on_main(folder.has_draft):
            note(f"It starts from {folder.draft}, which is better than the last checkpoint.")
            self.start = load_draft(str(folder.draft))
        return state

    def _trainer(self, state: TrainState, domains: list[Domain], samples: Samples) -> Trainer:
        job = self.job
        features = job.features(domains)
        if features.settings.features == "cache":
            missing = (len(sample.ids) for sample in samples if not features.find(sample))
            ranks.on_main(lambda: features.check_room(sum(missing)))
        execution = replace(self.execution, in_bf16=trains_in_bf16(self.precision, job.target))

        source = "cached" if features.cached else "live"
        if job.flags.has_served_target:
            ranks.on_main(partial(job.capture.check_length, longest_length(samples)))
            source = "from the server"
        note(f"Train: {describe(state.setup.settings())}, features {source}.")
        note(f"The draft computes in {'bf16, with fp32 weights' if execution.in_bf16 else 'fp32'}.")
        if self.quantization.configs:
            note(self.quantization.describe(self.shapes))
        if isinstance(self.start, Checkpoint):
            note(f"Continuing from step {state.step}.")
        max_length = max(domain.manifest.settings["max_length"] for domain in domains)
        return Trainer(state, features, samples, execution, self.start, max_length)

    def _saver(self, trainer: Trainer) -> Saver:
        plan = SavePlan.of(trainer.backend.weights, self.settings.checkpoint_layout)
        if plan.is_sharded:
            note("Checkpoints are sharded, with a part from each process.")
        if not plan.in_background:
            note("Training waits for each save, as the host has no memory to spare for a copy.")
        return Saver(self.job.folder, plan, self.settings.keep_checkpoints)

    def _card(
        self, state: TrainState, domains: list[Domain], samples: Samples, amount: Data
    ) -> Card:
        """Without what depends on the step at which it is saved."""
        sources = []
        for domain in domains:
            folder = RunFolder.of_domain(domain)
            entries = ranks.on_main(folder.prepared_sources) or [str(folder.path)]
            # Of a path only the last part, which says enough and reveals less.
            name = ", ".join(Path(entry).resolve().name for entry in entries)
            counts = domain.manifest.counts
            answers = counts["prompts"] - counts.get("held_out", 0)
            sources.append(Source(name, answers, counts["training_tokens"]))
        identity = self.job.target.identity
        past = ranks.on_main(self._past)
        needed = past.needed_steps
        if state.setup.init is None:
            weights, _ = draft_weights(state.setup.config)
            needed = ceil(needed_steps(weights, state.setup.recipe, amount))
        shortest, median, longest = np.quantile(samples.lengths, [0, 0.5, 1]).astype(int).tolist()
        return Card(
            **Card.target_facts(identity.name),
            digest=identity.digest,
            data=sources,
            lineage=past.lineage,
            round=state.round,
            contexts=Contexts(shortest, median, longest),
            needed_steps=needed,
            seen=past.seen or frozenset(),
        )

    def _past(self) -> Card:
        """The run's own card comes first, since the draft of --init may be gone."""
        folder = self.job.folder
        if self.job.plan.checkpoint and folder.has_draft():
            own = Card.read(str(folder.draft))
            if own.seen is not None:
                return own
        return inherited(self.plan.setup.init)


@dataclass
class FolderOutputs:
    """The trainer's `Outputs`. All ranks hear of a write that fails."""

    folder: RunFolder
    saver: Saver
    metrics_log: Log
    origin: Origin
    card: Card
    own_seen: frozenset[int]  # the fingerprints of this run's training prompts
    checkpoint_every: int
    checkpoint_minutes: float

    def log(self, state: TrainState, metrics: StepMetrics) -> None:
        if self.metrics_log.is_due(state.step, metrics):
            with naming_last_checkpoint(self.folder):
                ranks.on_main(partial(self.metrics_log.write, state, metrics))

    def has_draft(self) -> bool:
        return ranks.on_main(self.folder.has_draft)

    def load_draft(self) -> Draft:
        self.saver.wait()
        return load_draft(str(self.folder.draft))

    def save_draft(self, state: TrainState, student: Student, weights: dict[str, Tensor]) -> None:
        lengths = state.best_lengths if state.best_step == state.step else []
        by_set = dict(zip(state.sets, lengths, strict=False))
        data = []
        for source, name in zip(self.card.data, state.names, strict=True):
            own = [length for each in (name, newest_set(name)) if (length := by_set.get(each))]
            data.append(replace(source, validation=fmean(own) if own else None))
        card = replace(self.card, steps=state.step, data=data)
        if state.step > 0:
            card = replace(card, seen=self.own_seen | (card.seen or set()))
        self.saver.save_draft(student, weights, self.origin, card)

    def save_checkpoint(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        self.saver.save_checkpoint(state, tensors)

    def poll(self) -> None:
        self.saver.poll()

    def wait(self) -> None:
        self.saver.wait()


def summarize(state: TrainState, draft: Path, has_stepped: bool) -> None:
    best = "" if state.best is None else f", which validates at {state.best:.2f}"
    note(f"{draft} holds step {state.best_step:,} of {state.step:,}{best}.")
    if state.round > 1 and not has_stepped:
        note(f"Round {state.round} had ended, and no record is new since.")
    elif state.round > 1 and state.has_replaced_draft:
        note(f"Round {state.round} made a better draft, which replaced the one before.")
    elif state.round > 1:
        latest = "has nothing to validate on"
        if state.latest is not None:
            latest = f"validates at {state.latest:.2f}"
        note(f"Round {state.round} made no better draft: its last step {latest}. {draft} stays.")
        return
    for name, lengths in state.validation().items():
        before = lengths["before"]
        after = lengths["after"]
        if before and after:
            note(f"{name}: {before:.2f} before, {after:.2f} after ({after / before - 1:+.0%}).")
        elif after and len(state.sets) > 1:
            note(f"{name}: {after:.2f}.")

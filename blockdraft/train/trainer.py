"""The training loop, the same on one process or many."""

import json
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from blockdraft.budget import Budget
from blockdraft.console import note, progress
from blockdraft.data.batches import Anchored, collate, draw_step
from blockdraft.data.features import Features
from blockdraft.data.shards import Samples
from blockdraft.errors import InputError
from blockdraft.files import atomic
from blockdraft.train import checkpoint
from blockdraft.train.checkpoint import TrainState
from blockdraft.train.loss import slot_weights
from blockdraft.train.optimizer import DECAY_SHARE, make_optimizers, rate_factor
from blockdraft.train.student import Student

CLIP_NORM = 1.0
SETTLE_AT = 0.9 * (1 - DECAY_SHARE)  # of the budget: just before the rate starts to fall


@dataclass(frozen=True)
class Recipe:
    global_batch: int
    anchors: int
    learning_rate: float
    loss_vocabulary: int
    seed: int


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        student: Student,
        features: Features,
        recipe: Recipe,
        micro_batch: int,
    ) -> None:
        self.accelerator, self.student, self.features = accelerator, student, features
        self.recipe, self.micro_batch = recipe, micro_batch
        self.optimizers = make_optimizers(student, recipe.learning_rate)
        self.model, *self.prepared = accelerator.prepare(student, *self.optimizers)

    def gradients(self, drawn: list[Anchored]) -> Tensor:
        """Accumulate the gradient of a global batch's mean loss. Returns that loss."""
        accelerator, block_size = self.accelerator, self.student.draft.config.block_size
        # Every rank draws the whole batch, so it knows the divisor without asking the others.
        weight = sum(
            float((d.slots(block_size)[1] * slot_weights(block_size)).sum()) for d in drawn
        )
        own = drawn[accelerator.process_index :: accelerator.num_processes]
        # A rank with nothing to do must still join the others' backward pass.
        own = own or [Anchored(drawn[0].sample, drawn[0].anchors[:0])]
        total = torch.zeros((), device=accelerator.device)
        for start in range(0, len(own), self.micro_batch):
            end = start + self.micro_batch
            with accelerator.no_sync(self.model) if end < len(own) else nullcontext():
                loss = self.model(collate(own[start:end], self.features, block_size)) / (
                    weight or 1
                )
                accelerator.backward(loss * accelerator.num_processes)  # ranks are averaged
            total += loss.detach()
        return accelerator.reduce(total, "sum")

    def step(self, samples: Samples, step: int, steps: int | None) -> dict[str, float]:
        recipe = self.recipe
        drawn = draw_step(samples, recipe.seed, step, recipe.global_batch, recipe.anchors)
        loss = self.gradients(drawn)
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
        if not norm.isfinite():
            raise InputError(
                f"The gradient of step {step + 1} is not finite. "
                "Train into another --out with a lower --learning-rate."
            )
        rate = recipe.learning_rate * rate_factor(step, steps)
        for optimizer in self.prepared:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": float(loss), "gradient_norm": float(norm), "learning_rate": rate}

    def run(
        self,
        samples: Samples,
        state: TrainState,
        budget: Budget,
        folder: Path,
        checkpoint_every: int,
        log_every: int,
    ) -> None:
        """Train until `state.steps`. If that is open, the pace of the first steps settles it."""
        is_main, metrics = self.accelerator.is_main_process, folder / "metrics.jsonl"
        if is_main:
            trim_metrics(metrics, state.step)
        first, earlier, begun = state.step, state.seconds, time.monotonic()
        budget = budget.less(earlier)
        if state.steps is None and state.step:  # a budget only a little larger settles at once
            state.steps = self._settle(state, state.seconds / state.step, budget.left())
        with progress("Training") as show:
            while state.steps is None or state.step < state.steps:
                figures = self.step(samples, state.step, state.steps)
                state.step += 1
                spent, is_open = time.monotonic() - begun, state.steps is None
                state.seconds = earlier + spent
                if is_open:
                    state.steps = self._settle(state, spent / (state.step - first), budget.left())
                is_last = state.step == state.steps
                if is_main and (is_last or state.step % log_every == 0):
                    with metrics.open("a", encoding="utf-8") as file:
                        line = {"step": state.step, **figures, "seconds": round(state.seconds, 2)}
                        file.write(json.dumps(line) + "\n")
                just_settled = is_open and state.steps is not None
                if is_main and (is_last or just_settled or state.step % checkpoint_every == 0):
                    checkpoint.save(folder / "checkpoints", state, self.student, self.optimizers)
                share = spent / (spent + max(budget.left(), 1))
                if state.steps is not None:
                    share = (state.step - first) / (state.steps - first)
                show(share, f"step {state.step}, loss {figures['loss']:.3f}")

    def _settle(self, state: TrainState, step_seconds: float, left: float) -> int | None:
        steps = 0
        if self.accelerator.is_main_process and state.seconds >= SETTLE_AT * (state.seconds + left):
            steps = state.step + max(0, int(left / step_seconds))
            note(f"The budget allows {steps:,} steps.")
        shared = self.accelerator.reduce(torch.tensor(steps, device=self.accelerator.device), "sum")
        return int(shared) or None


def trim_metrics(path: Path, step: int) -> None:
    """Drop the lines after a checkpoint, since their steps are about to run again."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
    with atomic(path) as scratch:
        scratch.write_text("".join(kept), encoding="utf-8")

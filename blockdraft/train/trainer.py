"""One step of training, and validation: the same on one process or many, under any back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from blockdraft import ranks
from blockdraft.data.batches import Anchored, collate, draw_step, micro_batches
from blockdraft.data.features import Features
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Sample, Samples
from blockdraft.files import digest
from blockdraft.quant.health import OverflowStatistics, quantized_layers, watching
from blockdraft.train.backends import Backend
from blockdraft.train.loss import slot_weights
from blockdraft.train.optimizer import learning_rate_factor, make_optimizers
from blockdraft.train.sharding import full_tensor, local

CLIP_NORM = 1.0
STRETCHES = 64  # in one validation
CENSUS_EVERY = 25  # steps


@dataclass(frozen=True)
class Recipe:
    global_batch: int
    anchors: int
    learning_rate: float
    loss_vocabulary: int
    seed: int


CPU_RECIPE = Recipe(global_batch=16, anchors=12, learning_rate=2e-3, loss_vocabulary=4096, seed=0)
GPU_RECIPE = Recipe(global_batch=32, anchors=128, learning_rate=1e-3, loss_vocabulary=32768, seed=0)


class Trainer:
    def __init__(
        self,
        backend: Backend,
        features: Features,
        recipe: Recipe,
        micro_batch: int,
        unquantized_finish: float = 0.0,
    ) -> None:
        self.quantized = quantized_layers(backend.student.draft)
        self.unquantized_finish = unquantized_finish
        self.backend, self.features = backend, features
        self.recipe, self.micro_batch = recipe, micro_batch
        self.student, self.device = backend.student, features.target.device
        self.guesses = self.student.draft.config.guesses
        self.optimizers = make_optimizers(self.student, backend.weights, recipe.learning_rate)

    def gradients(self, drawn: list[Anchored]) -> Tensor:
        """Accumulate the gradient of a global batch's mean loss.

        Returns that loss, then the count of blocks that kept at least 0, 1, 2 and more guesses.
        """
        # Every rank draws the whole batch, so it knows the divisor without asking the others.
        weights = slot_weights(self.guesses)
        divisor = sum(float((d.slots(self.guesses)[1] * weights).sum()) for d in drawn) or 1
        totals = torch.zeros(2 + self.guesses, device=self.device)
        groups = micro_batches(drawn, self.micro_batch)
        for number, items in enumerate(groups, 1):
            batch = collate(items, self.features, self.guesses)
            with self.backend.accumulating(is_last=number == len(groups)):
                loss, kept = self.backend.model(batch)
                self.backend.backward(loss * (ranks.count() / divisor))  # ranks are averaged
            totals[0] += loss.detach() / divisor
            reached = kept[..., None] >= torch.arange(1 + self.guesses, device=self.device)
            totals[1:] += (reached & batch.trained[..., :1]).sum(dim=(0, 1))
        self.backend.collect()
        return ranks.total(totals)

    def step(self, data: Mixture, step: int, steps: int | None) -> dict[str, Any]:
        """A step whose loss or gradient is not finite changes nothing, on any rank."""
        recipe = self.recipe
        drawn = draw_step(data, recipe.seed, step, recipe.global_batch, recipe.anchors)
        totals, health = self._quantized_gradients(drawn, step, steps)
        norm = full_tensor(clip_grad_norm_(self.backend.weights.values(), CLIP_NORM))
        rate = recipe.learning_rate * learning_rate_factor(step, steps)
        is_finite = bool(norm.isfinite() & totals[0].isfinite())
        for optimizer in self.optimizers if is_finite else ():
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("factor", 1.0)
            optimizer.step()
        self.backend.publish()
        loss, blocks, *kept = totals.tolist()
        return {
            "loss": loss if is_finite else None,
            "gradient_norm": float(norm) if is_finite else None,
            "learning_rate": rate,
            "acceptance_by_position": [count / max(1, blocks) for count in kept],
            "tokens": sum(int(d.anchors[-1]) + 1 for d in drawn if len(d.anchors)),
            **({"health": health} if health else {}),
        }

    def _quantized_gradients(
        self, drawn: list[Anchored], step: int, steps: int | None
    ) -> tuple[Tensor, dict[str, float]]:
        """`gradients` in the precision of this step, and now and then a census of lost values."""
        is_on = steps is None or step < steps * (1 - self.unquantized_finish)
        for layer in self.quantized.values():
            layer.enabled = is_on
        if not (is_on and self.quantized):
            return self.gradients(drawn), {}
        # Stochastic rounding draws from torch's generator, here and in both libraries.
        torch.manual_seed(int(digest(self.recipe.seed, step, ranks.rank())[:15], 16))
        if step % CENSUS_EVERY != 1:  # at step 0, the zero weights leave most gradients zero
            return self.gradients(drawn), {}
        with watching(self.quantized, census := OverflowStatistics(self.quantized, self.device)):
            return self.gradients(drawn), census.shares()

    def rehearse(self, samples: Samples) -> dict[str, float]:
        """Run the largest batch that can come, with no update, to run out of memory now if ever.

        Returns the share of the weights and of the optimizer state that a rank holds at most.
        """
        count = min(self.recipe.global_batch, self.micro_batch * ranks.count())
        drawn = []
        for sample in samples.longest(count):
            last = len(sample.ids) - 2
            anchors = torch.arange(last - self.recipe.anchors, last) + 1
            drawn.append(Anchored(sample, anchors.clamp(min=min(sample.start, last))))
        self.gradients(drawn)
        size = sum(weight.numel() for weight in self.backend.weights.values())
        held = {name: count / size for name, count in self.backend.held().items()}
        states = [state["momentum"] for state in self.optimizers[0].state.values()]
        held["optimizer state"] = sum(local(s).numel() for s in states) / sum(
            map(torch.numel, states)
        )
        self.backend.publish()
        return {name: max(each[name] for each in ranks.gather(held)) for name in held}

    @torch.no_grad()
    def validate(self, samples: Sequence[Sample]) -> float | None:
        """The greedy acceptance length, replayed over fixed stretches of the answers."""
        width, items, produced = max(2 * self.recipe.anchors, 32), [], []
        for number, sample in enumerate(samples):
            usable = torch.arange(sample.start, len(sample.ids) - 1)
            span = width * max(1, STRETCHES // len(samples))
            offset = 37 * number % max(1, len(usable) - span + 1)
            items += [Anchored(sample, part) for part in usable[offset:][:span].split(width)]
        for group in micro_batches(items, self.micro_batch):
            lengths = self.backend.model(collate(group, self.features, self.guesses), True)
            produced += lengths[lengths > 0].tolist()
        totals = ranks.total(torch.tensor([sum(produced), len(produced)], device=self.device))
        tokens, passes = totals.tolist()
        return tokens / passes if passes else None

    def diagnose(self, data: Mixture, step: int) -> str:
        """Why this step was not finite."""
        recipe, weights = self.recipe, self.backend.weights
        drawn = draw_step(data, recipe.seed, step, recipe.global_batch, recipe.anchors)
        groups = micro_batches(drawn, self.micro_batch)
        batches = (collate(items, self.features, self.guesses) for items in groups)
        sound = [bool(b.features.isfinite().all() & b.top_logits.isfinite().all()) for b in batches]
        if ranks.anyone(not all(sound), self.device):
            return "The target's own features or logits are not finite. Try --precision fp32."
        sizes = {name: float(full_tensor(w.detach()).abs().max()) for name, w in weights.items()}
        largest = max(sizes, key=lambda name: (sizes[name] != sizes[name], sizes[name]))
        return (
            f"The target's outputs are finite, and the draft's weights reach {sizes[largest]:.3g} "
            f"in {largest}. Train into another --out with a lower --learning-rate."
        )

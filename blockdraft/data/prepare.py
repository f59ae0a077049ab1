"""Write prepared data shard by shard, so that an interrupted run continues.

A shard's content follows from the examples and the settings. A time budget only settles the count.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from blockdraft.budget import Budget
from blockdraft.console import note, progress
from blockdraft.data.answers import Answerer
from blockdraft.data.example import Skips
from blockdraft.data.shards import MANIFEST, Manifest, Sample, write_shard
from blockdraft.data.split import Split
from blockdraft.errors import InputError
from blockdraft.model.chat import Refused

BATCHES_PER_SHARD = 3
FEWEST_PROMPTS = 4
PREVIEW = 64


@dataclass
class Preparation:
    folder: Path
    manifest: Manifest
    split: Split
    answerer: Answerer

    @property
    def done(self) -> int:
        return self.manifest.counts.get("prompts", 0)

    def run(self, max_prompts: int | None, budget: Budget) -> None:
        manifest, shard_size = self.manifest, BATCHES_PER_SHARD * self.answerer.batch_size
        if max_prompts is not None:
            manifest.prompts = max_prompts
        elif budget.minutes is None:
            manifest.prompts = manifest.prompts or len(self.split.examples)
        elif budget.exceeds(manifest.minutes):
            manifest.prompts, manifest.minutes = None, budget.minutes
        budget, skips = budget.less(manifest.seconds), Skips(Counter(manifest.skipped))
        first, begun, tokens = self.done, time.monotonic(), self._typical_tokens()
        fixed, each = self.answerer.cost(tokens) if manifest.prompts is None else (0.0, 0.0)
        self.answerer.features.check_room(int(tokens * self._to_go(budget.left() - fixed, each)))

        with progress("Preparing") as show:

            def report(answers: float) -> None:
                spent, made = time.monotonic() - begun, self.done - first + answers
                share = spent / (spent + max(budget.left(), 1))
                if manifest.prompts is not None:
                    share = made / max(1, min(manifest.prompts, len(self.split.examples)) - first)
                show(share, f"about {first + made:.0f} answers")

            while True:
                if self.done >= shard_size:
                    each = manifest.seconds / self.done
                to_go = self._to_go(budget.left() - fixed, each)
                if manifest.prompts is None and to_go <= shard_size:
                    manifest.prompts = self.done + to_go
                if not self._add_shard(min(to_go, shard_size), skips, report):
                    break
        if not manifest.counts.get("training_tokens"):
            (self.folder / MANIFEST).unlink(missing_ok=True)  # so that other limits are not refused
            reason = skips.first or "no answer outside the held-out ones has two tokens"
            raise InputError(f"There is nothing to train on ({reason}). Add data, or raise limits.")
        manifest.save(self.folder)
        note(summary(manifest))

    def _typical_tokens(self) -> float:
        """The mean length of the first samples, if every answer runs to its limit."""
        lengths = []
        for example, _ in self.split.examples[:PREVIEW]:
            with suppress(Refused):
                sample = self.answerer.encode(example)
                lengths.append(len(sample.ids) + self.answerer.room(sample))
        return fmean(lengths or [self.answerer.max_length])

    def _to_go(self, seconds: float, seconds_each: float) -> int:
        """Prompts still to prepare: up to the settled count, or as many as there is time for."""
        left = len(self.split.examples) - self.manifest.cursor
        if self.manifest.prompts is not None:
            return max(0, min(left, self.manifest.prompts - self.done))
        fitting = int(seconds / seconds_each) if seconds_each else left
        return min(left, max(0, fitting, FEWEST_PROMPTS - self.done))

    def _add_shard(self, size: int, skips: Skips, report: Callable[[float], None]) -> bool:
        manifest, begun = self.manifest, time.monotonic()
        samples: list[Sample] = []
        while len(samples) < size and manifest.cursor < len(self.split.examples):
            example, held_out = self.split.examples[manifest.cursor]
            manifest.cursor += 1
            try:
                samples.append(self.answerer.encode(example, held_out))
            except Refused as error:
                skips.add(example.conversation.where, str(error))
        manifest.skipped = dict(skips.counts)
        if not samples:
            return False
        samples = self.answerer.complete(samples, report)
        name = f"shard-{len(manifest.shards):05d}.arrow"
        write_shard(self.folder / name, samples)
        manifest.shards.append(name)
        manifest.counts = {
            key: count + manifest.counts.get(key, 0) for key, count in tally(samples).items()
        }
        manifest.seconds += time.monotonic() - begun
        manifest.save(self.folder)
        return True


def tally(samples: list[Sample]) -> dict[str, int]:
    return {
        "prompts": len(samples),
        "held_out": sum(sample.held_out for sample in samples),
        "cut_short": sum(sample.cut for sample in samples),
        # An answer's first token comes from the prefill, so no draft ever guesses it.
        "training_tokens": sum(len(s.ids) - s.start - 1 for s in samples if not s.held_out),
    }


def summary(manifest: Manifest) -> str:
    counts = manifest.counts
    return (
        f"Prepared {counts['prompts']:,} answers with {counts['training_tokens']:,} tokens to "
        f"train on: {counts['held_out']:,} held out, {counts['cut_short']:,} cut short by a limit"
        + "".join(f"; {count:,} skipped as {why}" for why, count in manifest.skipped.items())
        + "."
    )

"""Write prepared data in chunks of one shard for each rank, so that an interrupted run continues.

The samples and their order follow from the examples and the settings, whatever the number of ranks.
A time budget only settles their count. An answerer may start on later chunks, so that its batch
stays full. An interruption loses that work.
"""

import time
from collections import Counter
from collections.abc import Callable, Set
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.console import note, progress
from blockdraft.data.answers import Answerer, Report
from blockdraft.data.encoding import Encoder
from blockdraft.data.limits import warn_if_cut
from blockdraft.data.shards import MANIFEST, Manifest, Sample, write_shard
from blockdraft.data.unanswered import Failures, Unanswered
from blockdraft.errors import InputError
from blockdraft.files import file_checksum
from blockdraft.sources.example import Example, Skips
from blockdraft.sources.history import Entry
from blockdraft.sources.split import Split
from blockdraft.target.chat import Refused
from blockdraft.target.loading import default_device

BATCHES_PER_SHARD = 3
FEWEST_PROMPTS = 4
PREVIEW = 64


@dataclass(frozen=True)
class Examples:
    """A split that the main rank holds for all."""

    size: int
    digest: str
    split: Split | None

    def take(self, start: int, count: int) -> list[tuple[Example, bool]]:
        return self.split.take(start, count) if self.split else []

    def entries(self) -> list[Entry]:
        return self.split.entries() if self.split else []

    def deal(self, start: int, count: int) -> list[tuple[Example, bool]]:
        """This rank's run of the next `count` examples."""
        edges = [start + count * rank // ranks.count() for rank in range(ranks.count() + 1)]
        return ranks.scatter(lambda: [self.take(a, b - a) for a, b in pairwise(edges)])


class Chunk(NamedTuple):
    """Consecutive examples, of all ranks together."""

    start: int
    size: int


class Encoded(NamedTuple):
    """This rank's share of a chunk."""

    samples: list[Sample]
    places: list[str]  # of the samples, in their sources
    skipped: list[tuple[str, str]]


def next_chunks(start: int, to_go: int, chunk_size: int, most: int) -> list[Chunk]:
    """The last takes all that is left, so that no tiny chunk follows."""
    chunks: list[Chunk] = []
    while to_go and len(chunks) < most:
        size = to_go if to_go <= 1.5 * chunk_size else chunk_size
        chunks.append(Chunk(start, size))
        start += size
        to_go -= size
    return chunks


@dataclass
class Written:
    """What one rank did in a chunk."""

    checksums: dict[str, str] = field(default_factory=dict)  # of its shard, if it wrote one
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # each a place and a reason
    unanswered: list[tuple[str, Unanswered]] = field(default_factory=list)


@dataclass
class Preparation:
    folder: Path
    manifest: Manifest
    examples: Examples
    encoder: Encoder
    answerer: Answerer
    batch_size: int
    answered: Set[int] = frozenset()  # the fingerprints of earlier rounds' prompts
    encoded: dict[Chunk, Encoded] = field(default_factory=dict)  # this chunk, and those ahead
    failures: Failures = field(default_factory=Failures)

    @property
    def done(self) -> int:
        return self.manifest.round_prompts

    def run(self, budget: Budget, before_writing: Callable[[], None] = lambda: None) -> None:
        """The manifest's last round, whose order `examples` has."""
        manifest = self.manifest
        if manifest.goal.count is None and budget.minutes is None:
            self._settle(self.examples.size)
        budget = budget.less(manifest.seconds)
        chunk_size = BATCHES_PER_SHARD * self.batch_size * ranks.count()
        skips = Skips(Counter(manifest.skipped))
        self.failures = Failures(answered=self.done, is_later_round=manifest.round.number > 1)
        first = self.done
        begun = time.monotonic()

        tokens = ranks.on_main(self._typical_tokens)
        chunk_seconds = prompt_seconds = 0.0
        if manifest.goal.count is None:
            chunk_seconds, prompt_seconds = self.answerer.cost(tokens)
        expected_prompts = self._to_go(budget.left() - chunk_seconds, prompt_seconds)
        ranks.on_main(partial(self.answerer.check_room, int(tokens * expected_prompts)))
        before_writing()

        with progress("Preparing") as show, closing(self.answerer):

            def report(answers: float) -> None:
                made = self.done - first + answers * ranks.count()
                share = budget.share_after(time.monotonic() - begun)
                if manifest.goal.count is not None:
                    share = made / max(1, min(manifest.goal.count, self.examples.size) - first)
                show(share, f"about {first + made:.0f} answers")

            while True:
                if self.done >= chunk_size:  # a whole chunk tells more than the estimate
                    prompt_seconds = manifest.seconds / self.done
                seconds = budget.left() - chunk_seconds
                to_go = ranks.on_main(partial(self._to_go, seconds, prompt_seconds))
                most = 1 + self.answerer.chunks_ahead
                chunks = next_chunks(manifest.round_cursor, to_go, chunk_size, most)
                is_last = not chunks or chunks[0].size == to_go
                if is_last and manifest.goal.count is None:
                    self._settle(self.done + to_go)
                if to_go == 0:
                    break
                is_first = manifest.cursor == 0
                self._add_chunk(chunks, skips, report)
                if is_first and not is_last:  # while it is still worth starting again
                    warn_if_cut(manifest, default_device().type == "cuda")
        ranks.on_main(partial(self._finish, skips))

    def _settle(self, prompts: int) -> None:
        self.manifest.goal = replace(self.manifest.goal, count=prompts)

    def _finish(self, skips: Skips) -> None:
        if not self.manifest.counts.get("training_tokens"):
            (self.folder / MANIFEST).unlink(missing_ok=True)  # so that other limits are not refused
            reason = skips.first or "no answer outside the held-out ones has two tokens"
            raise InputError(f"There is nothing to train on ({reason}). Add data, or raise limits.")
        self.manifest.save(self.folder)
        note(summary(self.manifest))
        if left := self.examples.size - self.manifest.round_cursor:
            note(
                f"The budget leaves {left:,} prompts unanswered. A larger one reaches them only "
                "until the sources have new records."
            )

    def _typical_tokens(self) -> float:
        """The mean length of the first samples, if every answer runs to its limit."""
        lengths = []
        for example, _ in self.examples.take(0, PREVIEW):
            with suppress(Refused):
                sample = self.encoder.encode(example)
                lengths.append(len(sample.ids) + self.encoder.answer_limit(sample))
        return fmean(lengths or [self.encoder.max_length])

    def _to_go(self, seconds: float, seconds_each: float) -> int:
        """Prompts still to prepare: up to the settled count, or as many as there is time for."""
        left = self.examples.size - self.manifest.round_cursor
        if self.manifest.goal.count is not None:
            return max(0, min(left, self.manifest.goal.count - self.done))
        fitting = int(seconds / seconds_each) if seconds_each else left
        return min(left, max(0, fitting, FEWEST_PROMPTS - self.done))

    def _add_chunk(self, chunks: list[Chunk], skips: Skips, report: Report) -> None:
        """Write the first. The others are likely to follow."""
        manifest = self.manifest
        begun = time.monotonic()
        dealt = {each: self.examples.deal(*each) for each in chunks if each not in self.encoded}
        by_rank = ranks.on_each(partial(self._write_shard, chunks, dealt, report))
        answered = sum(written.counts["prompts"] for written in by_rank)
        self.failures.add(answered, [each for written in by_rank for each in written.unanswered])
        self.failures.stop_if_most(is_end=chunks[0].start + chunks[0].size == self.examples.size)

        counts = Counter(manifest.counts)
        for written in by_rank:
            manifest.shards.extend(written.checksums.keys())
            manifest.checksums |= written.checksums
            counts.update(written.counts)
            for where, reason in written.skipped:
                skips.add(where, reason)
            for where, failure in written.unanswered:
                skips.add(failure.place(where), failure.reason)
        manifest.cursor += chunks[0].size
        manifest.counts = dict(counts)
        manifest.skipped = dict(skips.counts)
        manifest.seconds += time.monotonic() - begun
        if not self.failures.lead:  # or a stop would lose the prompts that a wrong server skipped
            ranks.on_main(partial(manifest.save, self.folder))

    def _encode(self, examples: list[tuple[Example, bool]]) -> Encoded:
        encoded = Encoded([], [], [])
        for example, held_out in examples:
            try:
                sample = self.encoder.encode(example, held_out)
                if sample.fingerprint in self.answered:  # other records can give the same ids
                    raise Refused("an earlier round answered its prompt")
                encoded.samples.append(sample)
                encoded.places.append(example.conversation.where)
            except Refused as error:
                encoded.skipped.append((example.conversation.where, str(error)))
        return encoded

    def _write_shard(
        self, chunks: list[Chunk], dealt: dict[Chunk, list[tuple[Example, bool]]], report: Report
    ) -> Written:
        """`dealt` has the examples of the chunks that are not yet encoded."""
        known = self.encoded | {each: self._encode(examples) for each, examples in dealt.items()}
        self.encoded = {each: known[each] for each in chunks}
        own, *later = self.encoded.values()
        upcoming = [sample for each in later for sample in each.samples]

        written = Written(skipped=own.skipped)
        samples = []
        answers = self.answerer.complete(own.samples, report, upcoming)
        for where, answer in zip(own.places, answers, strict=True):
            if isinstance(answer, Unanswered):
                written.unanswered.append((where, answer))
            else:
                samples.append(answer)
        if samples:
            path = self.folder / f"shard-{self.manifest.cursor:09d}-{ranks.rank()}.arrow"
            write_shard(path, samples)
            written.checksums[path.name] = file_checksum(path)
            written.counts.update(tally(samples))
        return written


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
    added = ""
    if manifest.round.number > 1:
        added = f" Round {manifest.round.number} added {manifest.round_prompts:,} of them."
    return (
        f"Prepared {counts['prompts']:,} answers with {counts['training_tokens']:,} tokens to "
        f"train on: {counts['held_out']:,} held out, "
        f"{counts['cut_short']:,} cut short by a limit or a loop"
        + "".join(f"; {count:,} skipped as {why}" for why, count in manifest.skipped.items())
        + f".{added}"
    )

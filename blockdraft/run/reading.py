"""Read a run's sources, and find what each domain has to prepare: the rest of its round, a new
round for records that were added, or nothing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from blockdraft import ranks
from blockdraft.config import ColumnSettings, PrepareSettings, Sampling
from blockdraft.console import note, printable, working
from blockdraft.data.labels import update_labels
from blockdraft.data.lengths import too_long_turns
from blockdraft.data.prepare import Examples
from blockdraft.data.rounds import Growth
from blockdraft.data.shards import Manifest, Round
from blockdraft.errors import refuse_changes
from blockdraft.run.job import Job
from blockdraft.run.plan import TRAIN_ADVICE, PreparePlan
from blockdraft.run.unchanged import Stamp, is_finished
from blockdraft.sources.example import NO_LABEL, Conversation, Skips
from blockdraft.sources.grouping import checked_labels, refuse_unlabelled
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.sources.reading import read_source
from blockdraft.sources.split import Split

# Data of another version never grows. A corrected reader needs no new one: the prompts that it
# reads otherwise count as new records, and begin a round.
READER_VERSION = 2


class Found(NamedTuple):
    """What all ranks hear of a reading."""

    size: int  # of the order that is to be answered, like the next
    digest: str
    can_continue: bool = True  # the stored round, or else the first
    has_new_prompts: bool = False


class Reading:
    """One domain's sources as they are now. All ranks call it, and the main one does the work."""

    def __init__(
        self, job: Job, plan: PreparePlan, labels: set[str], known: Round | None = None
    ) -> None:
        """It adds the values of --group-by to `labels`.

        `known` is a finished round that the sources would give again. They are then not read.
        """
        self.job = job
        self.plan = plan
        self.split: Split | None = None
        self.growth: Growth | None = None
        if known:
            self.found = Found(known.size, known.digest)
        else:
            self.found = ranks.on_main(partial(self._read, labels))

    @property
    def examples(self) -> Examples:
        return Examples(self.found.size, self.found.digest, self.split)

    def begin_round(self, number: int) -> Manifest:
        def begin() -> Manifest:
            assert self.growth is not None
            return self.growth.begin_round(number)

        return ranks.on_main(begin)

    def store_labels(self, field: str) -> None:
        def store() -> None:
            if self.split is not None:  # sources stay unread only if no label is missing
                update_labels(self.plan.folder.data, field, self.split, self.plan.chat)

        ranks.on_main(store)

    def _read(self, labels: set[str]) -> Found:
        job = self.job
        plan = self.plan
        sampling = job.options[Sampling]
        keeps_answers = job.options[PrepareSettings].answers == "keep"
        skips = Skips()
        logged = LoggedSampling()
        conversations = logged.counting(self._conversations(skips))
        if job.flags.group_by:
            conversations = checked_labels(conversations, job.flags.group_by, labels)
        screen = partial(too_long_turns, chat=plan.chat, max_length=plan.max_length)
        with working(f"Reading {', '.join(plan.sources)}", skips.so_far):
            self.split = Split(conversations, keeps_answers, sampling.seed or 0, screen)
        note(skips.summary(self.split.summary()))
        if not keeps_answers:
            logged.warn_if_ignored(sampling, plan.max_new_tokens)
        if plan.stored is None:
            return Found(self.split.size, self.split.digest)
        return self._compare(self.split, plan.stored)

    def _conversations(self, skips: Skips) -> Iterator[Conversation]:
        job = self.job
        plan = self.plan
        columns = job.options[ColumnSettings]
        is_fair = plan.stored is None or plan.stored.has_fair_shares
        take_turns = is_fair and len(plan.sources) > 1
        for source in plan.sources:
            for each in read_source(source, columns, plan.style, skips, job.flags.group_by):
                yield replace(each, source=printable(source)) if take_turns else each

    def _compare(self, split: Split, stored: Manifest) -> Found:
        """Refuses sources that have neither a name nor a prompt in common with the stored ones."""
        plan = self.plan
        folder = plan.folder.data
        earlier_sources = plan.folder.prepared_sources() or []
        has_other_readers = stored.settings.get("readers") != READER_VERSION
        is_same = split.digest == stored.settings["data"]
        if has_other_readers and not is_same and earlier_sources == plan.sources:
            note(
                f"{folder} stays as it is, since another release drew other prompts from its "
                "sources. It still trains. For more prompts, choose another --out."
            )
            return Found(split.size, split.digest, can_continue=False)

        whole_digest = split.digest
        growth = self.growth = Growth(folder, stored, split, plan.chat)
        if not (growth.has_old_prompts or set(earlier_sources) & set(plan.sources)):
            refuse_changes(stored.settings, {"data": whole_digest}, folder, TRAIN_ADVICE)
        if not (growth.is_unchanged or growth.new_prompts):
            note(f"The sources have changed and hold no new prompt, so {folder} stays as it is.")
        return Found(split.size, split.digest, growth.is_unchanged, growth.new_prompts > 0)


def unchanged_rounds(job: Job, plans: list[PreparePlan], stamp: Stamp) -> list[Round] | None:
    """Each domain's last round, if all are finished and their sources would give them again."""
    if not all(is_finished(job, plan) for plan in plans):
        return None
    rounds = [plan.stored.round for plan in plans if plan.stored]
    return rounds if stamp.matches([each.digest for each in rounds]) else None


def read_domains(job: Job, plans: list[PreparePlan]) -> list[Reading]:
    """All at first, so that a bad source is refused before any answer is made."""
    if not plans:
        return []
    labels: set[str] = set()
    stamp = ranks.on_main(partial(Stamp.of, job, plans))
    if rounds := ranks.on_main(partial(unchanged_rounds, job, plans, stamp)):
        note("The sources have not changed and the data is complete, so they are not read again.")
        return [Reading(job, plan, labels, last) for plan, last in zip(plans, rounds, strict=True)]

    readings = [Reading(job, plan, labels) for plan in plans]
    field = job.flags.group_by
    if field and "group_by" not in job.options.from_file:
        ranks.on_main(partial(refuse_unlabelled, field, labels))
    elif labels == {NO_LABEL}:  # a config file that commands share may mean it for eval
        note(f"Warning: no record has the field {field}, so the report is not split by it.")
    ranks.on_main(partial(stamp.write, [reading.found.digest for reading in readings]))
    return readings

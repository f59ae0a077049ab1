"""The prepare stage: each source to the target's answers, in a `data/` folder."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from blockdraft import ranks
from blockdraft.config import (
    ColumnSettings,
    DeviceSettings,
    DraftSettings,
    PrepareSettings,
    Sampling,
)
from blockdraft.console import note, working
from blockdraft.data.answers import Answerer, TargetAnswerer
from blockdraft.data.domains import Domain
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import GB, Features
from blockdraft.data.prepare import Examples, Preparation
from blockdraft.data.server import Server, ServerAnswerer
from blockdraft.data.shards import Manifest
from blockdraft.errors import refuse_changes
from blockdraft.formats.dflash import Origin
from blockdraft.run.job import Job, describe
from blockdraft.run.plan import TRAIN_ADVICE, PreparePlan
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.reading import is_remote, read_source
from blockdraft.sources.split import Split
from blockdraft.target.adapter import stop_ids_of
from blockdraft.target.identity import Identity
from blockdraft.target.loading import load_model, load_shape, locate

READER_VERSION = 2  # rises when the same sources may give other prompts


def prepare_all(job: Job, share: float) -> float:
    """Within `share` of the budget. Returns the seconds that earlier attempts spent on it."""
    plans = [domain.prepare for domain in job.plan.domains if domain.prepare]
    check_domains(job, plans)
    done = 0.0
    earlier_seconds = 0.0
    for plan in plans:
        done += plan.share
        prepare_domain(job, plan, share * done, earlier_seconds)
        if plan.stored:
            earlier_seconds += plan.stored.seconds
    return earlier_seconds


def check_domains(job: Job, plans: list[PreparePlan]) -> None:
    """Refuse what would otherwise fail only after the first source is answered."""
    for plan in plans:
        if plan.stored:
            ranks.on_main(partial(plan.stored.check_shards, plan.folder.data))
    for plan in plans[1:]:
        ranks.on_main(partial(check_readable, plan.sources[0], job.options[ColumnSettings]))
    ready = [domain.place for domain in job.plan.domains if domain.prepare is None]
    for place in ready:
        ranks.on_main(partial(Domain.open, place)).check_trainable(job.target.identity)
    if job.options[PrepareSettings].server is None:
        job.check_init()

    if job.plan.checkpoint is None and (len(plans) > 1 or ready):
        places = [domain.place for domain in job.plan.domains]
        ranks.on_main(partial(job.folder.record_domains, job.plan.entries, places))


def check_readable(source: str, columns: ColumnSettings) -> None:
    next(read_source(source, columns, False, Skips(quiet=True)))


def prepare_domain(job: Job, plan: PreparePlan, share: float, earlier_seconds: float) -> None:
    """It ends when `share` of the budget is spent."""
    asked = job.options[PrepareSettings]
    sampling = job.options[Sampling]
    keeps_answers = asked.answers == "keep"

    server = Server.at(asked.server) if asked.server else None
    if server:
        server_model = ranks.on_main(partial(server.model, asked.server_model, plan.max_length))
    else:
        job.estimate(plan.max_length).check()
    examples = read_examples(job, plan)
    can_grow = check_same_data(plan, examples)
    identity, stop_ids = (
        read_identity(job) if server else (job.target.identity, job.target.stop_ids)
    )
    if plan.stored:
        before = {"target": plan.stored.origin.target.digest}
        refuse_changes(before, {"target": identity.digest}, plan.folder.data)
    if not can_grow:
        note(
            f"{plan.folder.data} stays as it is, since another release drew other prompts from its "
            "sources. It still trains. For more prompts, choose another --out."
        )
        return

    shown = {"answers": asked.answers, "max_length": plan.max_length}
    if not keeps_answers:
        shown |= {"max_new_tokens": plan.max_new_tokens, "batch_size": plan.batch_size}
    note(f"Prepare: {describe(shown)}.")
    new_tokens = 0 if keeps_answers else plan.max_new_tokens
    encoder = Encoder(plan.chat, stop_ids, plan.max_length, new_tokens, sampling)
    answerer: Answerer
    if server:
        size = load_shape(job.plan.target).vocab_size
        answerer = ServerAnswerer(encoder, server, server_model, sampling, plan.batch_size, size)
    else:
        if memory_gb := job.options[DeviceSettings].memory_gb:
            job.target.memory_limit = memory_gb * GB
        taps = job.plan.config.target_layer_ids
        features = Features(job.target, taps, [plan.folder.features], plan.features)
        answerer = TargetAnswerer(encoder, features, plan.batch_size)

    origin = Origin(identity, plan.chat.template, plan.chat.variables)
    settings = plan.settings | {"data": examples.digest}
    manifest = plan.stored or Manifest(origin, settings | {"readers": READER_VERSION})
    manifest = replace(manifest, origin=origin, goal=plan.goal)
    budget = job.budget.first(share).less(earlier_seconds)
    Preparation(plan.folder.data, manifest, examples, encoder, answerer, plan.batch_size).run(
        budget
    )

    resolved = (
        settings | shown | {"max_prompts": manifest.counts["prompts"], "target": identity.name}
    )
    draft_flags = job.options[DraftSettings]
    ranks.on_main(partial(plan.folder.record_prepared, resolved, plan.sources, draft_flags))


def check_same_data(plan: PreparePlan, examples: Examples) -> bool:
    """Refuse other prompts than the stored ones. Returns whether the data can grow.

    It cannot if only our readers have changed, since its order of prompts is then lost.
    """
    if plan.stored is None:
        return True
    is_same = plan.stored.settings["data"] == examples.digest
    has_other_readers = plan.stored.settings.get("readers") != READER_VERSION
    if (
        not is_same
        and has_other_readers
        and ranks.on_main(plan.folder.prepared_sources) == plan.sources
    ):
        return False
    refuse_changes(plan.stored.settings, {"data": examples.digest}, plan.folder.data, TRAIN_ADVICE)
    return True


def read_identity(job: Job) -> tuple[Identity, frozenset[int]]:
    """The target's identity and end tokens, without putting it on a device."""

    def read() -> tuple[Identity, frozenset[int]]:
        model = load_model(job.plan.target, "auto")
        return Identity.of(locate(job.plan.target, "--target"), model), stop_ids_of(model)

    with job.budget.paused():
        return ranks.on_main(read)


def read_examples(job: Job, plan: PreparePlan) -> Examples:
    """The main rank reads the sources, and holds the examples for all."""
    skips = Skips()
    split = None

    def conversations() -> Iterator[Conversation]:
        for source in plan.sources:
            pause = job.budget.paused() if is_remote(source) else nullcontext()
            with pause:
                yield from read_source(source, job.options[ColumnSettings], plan.chat.is_raw, skips)

    def read() -> tuple[int, str]:
        nonlocal split
        keeps_answers = job.options[PrepareSettings].answers == "keep"
        with working(f"Reading {', '.join(plan.sources)}", skips.so_far):
            split = Split(conversations(), keeps_answers, job.options[Sampling].seed or 0)
        note(skips.summary(split.summary()))
        return split.size, split.digest

    size, digest = ranks.on_main(read)
    return Examples(size, digest, split)

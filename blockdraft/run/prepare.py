"""The prepare stage: each source to the target's answers, in a `data/` folder."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

from blockdraft import ranks
from blockdraft.budget import Budget, Goal
from blockdraft.config import DeviceSettings, DraftSettings, PrepareSettings, Sampling
from blockdraft.console import note
from blockdraft.data.answers import Answerer, TargetAnswerer
from blockdraft.data.capture import vllm_files
from blockdraft.data.domains import Domain
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import GB, Features
from blockdraft.data.prepare import Preparation
from blockdraft.data.rounds import answered_sides, write_entries
from blockdraft.data.server import Server, ServerAnswerer
from blockdraft.data.shards import FAIR, Manifest, Round
from blockdraft.errors import refuse_changes
from blockdraft.formats.dflash import Origin
from blockdraft.run.job import Job, describe
from blockdraft.run.plan import PreparePlan
from blockdraft.run.reading import READER_VERSION, Reading, read_domains
from blockdraft.target.identity import Identity
from blockdraft.target.loading import load_model, load_stop_ids, locate


class ServedModel(NamedTuple):
    server: Server
    name: str

    @classmethod
    def on(cls, server: Server, asked: str | None, length: int) -> "ServedModel":
        """The one that was asked for, if its context holds this length. All ranks call it."""
        return cls(server, ranks.on_main(partial(server.model, asked, length)))


class Work(NamedTuple):
    """A domain that has a part in the run's current round."""

    reading: Reading
    stored: Manifest | None
    goal: Goal  # in prompts
    share: float  # of the time for answers


def prepare_all(job: Job, share: float) -> float:
    """Within `share` of the budget. Returns the seconds of earlier attempts at the round."""
    plans = [domain.prepare for domain in job.plan.domains if domain.prepare]
    server = check_domains(job, plans)
    with job.budget.paused():  # or a log that grows would leave ever less time for its new records
        readings = read_domains(job, plans)
    if job.plan.checkpoint is None and (len(plans) > 1 or len(plans) < len(job.plan.domains)):
        places = [domain.place for domain in job.plan.domains]
        ranks.on_main(partial(job.folder.record_domains, job.plan.entries, places))
    if not readings:
        return 0.0
    if server and not job.flags.has_served_target:
        identity, stop_ids = read_identity(job)
    else:
        identity, stop_ids = job.target.identity, job.target.stop_ids
    for plan in plans:
        if plan.stored:
            before = {"target": plan.stored.origin.target.digest}
            refuse_changes(before, {"target": identity.digest}, plan.folder.data)

    done = 0.0
    earlier_seconds = 0.0
    for work in current_work(job, readings):
        done += work.share
        budget = job.budget.first(share * done).less(earlier_seconds)
        prepare_domain(job, work, budget, server, identity, stop_ids)
        if work.stored:
            earlier_seconds += work.stored.seconds
    if field := job.flags.group_by:
        for reading in readings:
            reading.store_labels(field)
    return earlier_seconds


def check_domains(job: Job, plans: list[PreparePlan]) -> ServedModel | None:
    """Refuse what needs no reading of the sources. Returns the model that --server answers with."""
    asked = job.options[PrepareSettings]
    for plan in plans:
        if plan.stored:
            ranks.on_main(partial(plan.stored.check_shards, plan.folder.data))
    length = max((plan.max_length for plan in plans), default=0)
    served = None
    if job.flags.has_served_target:
        served = check_capture(job, length)
    elif plans and asked.server:
        served = ServedModel.on(Server.at(asked.server), asked.server_model, length)
    elif plans:
        job.estimate(length).check()
    for domain in job.plan.domains:
        if domain.prepare is None:
            ranks.on_main(partial(Domain.open, domain.place)).check_trainable(job.target.identity)
    if asked.server is None or job.flags.has_served_target:
        job.check_init()
    return served


def check_capture(job: Job, length: int) -> ServedModel | None:
    """Under --features server. Returns its model if it is to answer too."""
    asked = job.options[PrepareSettings]
    is_kept = asked.answers == "keep"
    if is_kept and not job.flags.trains:
        return None
    if asked.server and not job.flags.trains:  # any server can answer, also one that speculates
        server = replace(Server.at(asked.server), after_answer=vllm_files.discard)
        return ServedModel.on(server, asked.server_model, length)
    capture = job.capture
    ranks.on_main(partial(capture.check_length, length))
    return None if is_kept else ServedModel(capture.server, capture.model)


def current_work(job: Job, readings: list[Reading]) -> list[Work]:
    """New records begin a round, whose budget goes to the domains that have some."""
    stored = [each.plan.stored for each in readings if each.plan.stored]
    number = max((each.round.number for each in stored), default=1)
    if any(each.found.has_new_prompts for each in readings):
        number += 1
    if number == 1:
        plans = [(each, each.plan) for each in readings if each.found.can_continue]
        return [Work(each, plan.stored, plan.goal, plan.share) for each, plan in plans]

    manifests: dict[Reading, Manifest | None] = {}
    for reading in readings:
        manifest = reading.plan.stored
        if reading.found.has_new_prompts:
            sources = ", ".join(reading.plan.sources)
            note(f"Round {number}: {reading.found.size:,} prompts of {sources} are new.")
            manifests[reading] = reading.begin_round(number)
        elif manifest is None:
            manifests[reading] = None
        elif reading.found.can_continue and (
            manifest.round.number == number or manifest.was_stopped
        ):
            manifests[reading] = manifest

    most = job.options[PrepareSettings].max_prompts
    total = sum(each.plan.share for each in manifests)
    works = []
    for reading, manifest in manifests.items():
        share = reading.plan.share / total
        count = ceil(most * share) if most else None
        goal = (manifest.goal if manifest else Goal()).updated(count, job.flags.minutes)
        works.append(Work(reading, manifest, goal, share))
    return works


def prepare_domain(
    job: Job,
    work: Work,
    budget: Budget,
    served: ServedModel | None,
    identity: Identity,
    stop_ids: frozenset[int],
) -> None:
    plan = work.reading.plan
    folder = plan.folder.data
    examples = work.reading.examples
    answers = job.options[PrepareSettings].answers
    shown = {"answers": answers, "max_length": plan.max_length}
    new_tokens = 0
    if answers != "keep":
        shown |= {"max_new_tokens": plan.max_new_tokens, "batch_size": plan.batch_size}
        new_tokens = plan.max_new_tokens
    note(f"Prepare: {describe(shown)}.")
    encoder = Encoder(plan.chat, stop_ids, plan.max_length, new_tokens, job.options[Sampling])
    answerer = make_answerer(job, plan, encoder, served)

    origin = Origin(identity, plan.chat.template, plan.chat.variables)
    settings = plan.settings | {"data": examples.digest}
    manifest = work.stored or Manifest(
        origin, settings | {"readers": READER_VERSION, "shares": FAIR}
    )
    manifest = replace(manifest, origin=origin, goal=work.goal)

    def begin() -> None:
        """The sources are recorded now, since they may have grown by the time a stop is resumed."""
        if work.stored is None:
            first = Round(1, examples.digest, examples.size)
            path = folder / first.file
            checksum = ranks.on_main(lambda: write_entries(path, examples.entries()))
            manifest.rounds = [first]
            manifest.checksums[first.file] = checksum
        ranks.on_main(partial(plan.folder.record_sources, plan.sources))

    answered = ranks.on_main(partial(answered_before, job, manifest.round.number))
    preparation = Preparation(
        folder, manifest, examples, encoder, answerer, plan.batch_size, answered
    )
    preparation.run(budget, before_writing=begin)

    resolved = settings | shown | {"max_prompts": manifest.round_prompts, "target": identity.name}
    draft_flags = job.options[DraftSettings]
    ranks.on_main(partial(plan.folder.record_prepared, resolved, plan.sources, draft_flags))
    if len(plan.sources) > 1 and manifest.has_fair_shares:
        ranks.on_main(partial(note_sources, Domain(folder, manifest)))


def answered_before(job: Job, number: int) -> set[int]:
    """The fingerprints of earlier rounds in all domains, since logs rotate between files."""
    answered: set[int] = set()
    for domain in job.plan.domains:
        if domain.prepare and (stored := domain.prepare.stored) and number > 1:
            end = stored.round.shards if stored.round.number == number else None
            answered.update(answered_sides(domain.prepare.folder.data, stored.shards[:end]))
    return answered


def make_answerer(
    job: Job, plan: PreparePlan, encoder: Encoder, served: ServedModel | None
) -> Answerer:
    if served:
        size = job.plan.config.vocab_size
        return ServerAnswerer(encoder, *served, encoder.sampling, plan.batch_size, size)
    if memory_gb := job.options[DeviceSettings].memory_gb:
        job.target.memory_limit = memory_gb * GB
    taps = job.plan.config.target_layer_ids
    features = Features(job.target, taps, [plan.folder.features], plan.features)
    return TargetAnswerer(encoder, features, plan.batch_size)


def note_sources(domain: Domain) -> None:
    samples = domain.samples()
    shares = [
        f"{source or 'earlier sources'} {len(own) / len(samples):.0%} ({len(own):,})"
        for source, own in samples.by_source().items()
    ]
    note(f"Shares of the answers to train on: {', '.join(shares)}.")


def read_identity(job: Job) -> tuple[Identity, frozenset[int]]:
    """The target's identity and end tokens, without putting it on a device."""

    def read() -> tuple[Identity, frozenset[int]]:
        model = load_model(job.plan.target, "auto")
        identity = Identity.of(locate(job.plan.target, "--target"), model)
        return identity, load_stop_ids(job.plan.target)

    with job.budget.paused():
        return ranks.on_main(read)

"""Prepare, train and evaluate in one run folder, within one budget."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf
from pathlib import Path
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_NEW_TOKENS
from blockdraft.console import note
from blockdraft.data.shards import Manifest
from blockdraft.files import read_json, write_json
from blockdraft.formats.dflash import load_draft
from blockdraft.inference.loop import Decoder, pass_seconds
from blockdraft.inference.pair import for_decoding
from blockdraft.inference.rules import rule_for
from blockdraft.pipeline.domains import Domains, prepared_in
from blockdraft.pipeline.evaluate import HELD_OUT, EvalStage, held_out_prompts
from blockdraft.pipeline.job import Job
from blockdraft.pipeline.prepare import PrepareStage
from blockdraft.pipeline.train import TrainStage
from blockdraft.train import checkpoint

PREPARE_SHARE = 0.56
EVAL_SHARE = 0.04
MOST_EVAL_SECONDS = 600
SPARE_SECONDS = 3  # for saving the draft, and for the process to end


@dataclass(frozen=True)
class Part:
    """A domain of a run: sources to prepare in a run folder, or one that is prepared."""

    name: str
    folder: Path
    sources: list[str]
    weight: float


def parts_of(entries: list[str], mix: list[float] | None, apart: bool, run: Path) -> list[Part]:
    """Sources are pooled, unless they must be weighed or reported `apart`."""
    parts: list[Part] = []
    for entry, weight in zip(entries, mix or [1.0] * len(entries), strict=True):
        own = [part for part in parts if part.sources]
        if prepared_in(entry):
            parts.append(Part(entry, Path(entry), [], weight))
        elif own and not apart:
            sources = [*own[0].sources, entry]
            parts[parts.index(own[0])] = Part(" ".join(sources), run, sources, weight)
        else:
            folder = run / f"source-{len(own) + 1}" if own else run
            parts.append(Part(entry, folder, [entry], weight))
    return parts


def prepare_parts(job: Job, stage: PrepareStage, parts: list[Part]) -> float:
    """Each gets time and prompts by its weight. Returns the seconds of earlier attempts."""
    share, earlier, total = 0.0, 0.0, sum(part.weight for part in parts)
    for part in parts:
        begun, most = Manifest.agreed_if_any(part.folder / "data"), stage.settings.max_prompts
        settings = replace(stage.settings, max_prompts=most and ceil(most * part.weight / total))
        share += PREPARE_SHARE * part.weight / total
        within = replace(job, folder=part.folder)
        left = share - earlier / (60 * (job.budget.minutes or inf))
        replace(stage, sources=part.sources, settings=settings).run(within, left)
        job.loaded, earlier = within.loaded, earlier + (begun.seconds if begun else 0)
    return earlier


def run_stages(job: Job, prepare: PrepareStage, train: TrainStage) -> dict[str, Any]:
    """Returns the report."""
    report, mix, entries = job.folder / "report.json", train.settings.mix, prepare.sources
    apart = bool(mix or train.start)
    parts = ranks.on_main(lambda: parts_of(entries, mix, apart, job.folder))
    found = checkpoint.latest(job.folder / "checkpoints")
    shape = train.plan(job, prepare.target, found, 0).config  # training refuses first
    if train.start:
        prepare = replace(prepare, draft=shape.settings())
    if ready := [str(part.folder) for part in parts if not part.sources]:
        Domains.open(ready).check_answered_by(job.target(prepare.target))
    earlier = prepare_parts(job, prepare, [part for part in parts if part.sources])

    folders, names = [str(part.folder) for part in parts], [part.name for part in parts]
    train, domains = replace(train, prepared=folders, names=names), Domains.open(folders)
    job.record("run", {"data": entries, "folders": domains.to_store(job.folder)})
    target, settings = job.target(prepare.target), domains.manifests[0].settings
    tokens = min(DEFAULT_NEW_TOKENS, settings["max_new_tokens"])
    # At the least, one prompt is decoded on a chain, tuned and plainly.
    eval_seconds = max(
        min(EVAL_SHARE * 60 * (job.budget.minutes or 0), MOST_EVAL_SECONDS),
        3.5 * tokens * pass_seconds(target, 1),
    )
    state = train.run(job, earlier + eval_seconds + SPARE_SECONDS)
    prepared = domains.count("prompts")
    basis = {"steps": state.step, "prepared": prepared, "verify": prepare.sampling.verify}
    stored = ranks.on_main(lambda: report.exists() and read_json(report))
    if stored and basis.items() <= stored["settings"].items():
        return stored

    # What training left over goes to eval, and what it overran comes out of eval.
    eval_seconds = min(2 * eval_seconds, max(job.budget.left() - SPARE_SECONDS, eval_seconds / 2))
    prompts = held_out_prompts(job.folder)
    if not prompts:
        note("Nothing was held out, which takes two files or conversations, so eval is skipped.")
    draft = for_decoding(load_draft(str(job.folder / "draft")), target)
    results = EvalStage(prepare.sampling, tokens, settings["max_length"]).run(
        Decoder(target, rule_for(prepare.sampling), draft),
        {HELD_OUT: prompts} if prompts else {},
        Budget(eval_seconds / 60),
    )
    results["settings"] |= basis
    results["validation"] = state.domains()
    ranks.on_main(partial(write_json, report, results))
    return results

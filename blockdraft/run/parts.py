"""The entries of --data as domains, of which some are prepared already."""

from dataclasses import dataclass, replace
from math import ceil, inf
from pathlib import Path

from blockdraft import ranks
from blockdraft.data.shards import MANIFEST, Manifest
from blockdraft.errors import InputError, refuse_changes
from blockdraft.files import read_json
from blockdraft.run.domains import Domains, prepared_in
from blockdraft.run.job import Job
from blockdraft.run.prepare import PrepareStage
from blockdraft.run.start import Start
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source
from blockdraft.train import checkpoint


@dataclass(frozen=True)
class Part:
    name: str
    folder: Path  # a run folder
    sources: list[str]  # to prepare there; none if it is prepared
    weight: float


def is_prepared(entry: str) -> bool:
    """A repository may have a manifest of its own."""
    folder = prepared_in(entry)
    try:
        return folder is not None and {"origin", "shards"} <= set(read_json(folder / MANIFEST))
    except InputError:
        return False


def parts_of(entries: list[str], mix: list[float] | None, apart: bool, run: Path) -> list[Part]:
    """Sources are pooled, unless they must be weighed or reported `apart`."""
    parts: list[Part] = []
    for entry, weight in zip(entries, mix or [1.0] * len(entries), strict=True):
        own = [part for part in parts if part.sources]
        if is_prepared(entry):
            parts.append(Part(entry, Path(entry).expanduser().resolve(), [], weight))
        elif own and not apart:
            sources = [*own[0].sources, entry]
            parts[parts.index(own[0])] = Part(" ".join(sources), run, sources, weight)
        else:
            folder = run / f"source-{len(own) + 1}" if own else run
            parts.append(Part(entry, folder, [entry], weight))
    return parts


def plan_parts(
    job: Job, stage: PrepareStage, mix: list[float] | None, start: Start | None
) -> list[Part]:
    """Refuse what would fail only after the first source is answered, and record the rest."""
    parts = ranks.on_main(lambda: parts_of(stage.sources, mix, bool(mix or start), job.folder))
    found = checkpoint.latest(job.folder / "checkpoints")
    if found and len(parts) > 1:
        before = {"the count of domains": len(found[1].settings["data"])}
        refuse_changes(before, dict.fromkeys(before, len(parts)), job.folder / "checkpoints")
    later = [part.sources[0] for part in parts if part.sources][1:]
    ranks.on_main(
        lambda: all(
            next(read_source(each, stage.columns, False, Skips(quiet=True))) for each in later
        )
    )
    if ready := [str(part.folder) for part in parts if not part.sources]:
        Domains.open(ready).check_answered_by(job.target(stage.target))
    if start and stage.settings.server is None:
        start.check_learned(job.target(stage.target))
    if not found and (len(parts) > 1 or ready):
        folders = [p.folder.relative_to(job.folder) if p.sources else p.folder for p in parts]
        job.record("domains", {"data": stage.sources, "folders": list(map(str, folders))})
    return parts


def prepare_parts(job: Job, stage: PrepareStage, parts: list[Part], share: float) -> float:
    """Each gets time, prompts and disk by its weight. Returns the seconds of earlier attempts."""
    parts = [part for part in parts if part.sources]
    done, earlier, total = 0.0, 0.0, sum(part.weight for part in parts)
    for part in parts:
        own, most = part.weight / total, stage.settings.max_prompts
        settings = replace(stage.settings, max_prompts=most and ceil(most * own))
        features = replace(stage.features, cache_gb=stage.features.cache_gb * own)
        begun, within = (
            Manifest.agreed_if_any(part.folder / "data"),
            replace(job, folder=part.folder),
        )
        done += own
        left = share * done - earlier / (60 * (job.budget.minutes or inf))
        replace(stage, sources=part.sources, settings=settings, features=features).run(within, left)
        job.loaded, earlier = within.loaded, earlier + (begun.seconds if begun else 0)
    return earlier

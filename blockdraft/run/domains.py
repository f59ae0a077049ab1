"""The prepared data that a run trains on: one folder for each domain."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from blockdraft import ranks
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import MANIFEST, Manifest, Sample, Samples
from blockdraft.errors import InputError
from blockdraft.files import digest, read_json
from blockdraft.formats.card import Source
from blockdraft.target.adapter import Target

VALIDATED = 64  # answers of each domain


def prepared_in(name: str | Path) -> Path | None:
    """A run folder's `data/`, or that folder named directly."""
    path = Path(name).expanduser()
    found = (each for each in (path, path / "data") if (each / MANIFEST).is_file())
    return next((each.resolve() for each in found), None)


def data_folder(name: str | Path) -> Path:
    if (folder := prepared_in(name)) is None:
        raise InputError(
            f"{name} holds no prepared data. Run `blockdraft prepare` first, "
            "or name a prepared run folder with --data."
        )
    return folder


def stored_folders(run: Path, names: list[str]) -> list[str]:
    """The data that a checkpoint lists. Folders within the run move with it."""
    return [str(run / name) for name in names] or [str(run)]


def check_mix(mix: list[float] | None, count: int) -> None:
    if mix is not None and len(mix) != count:
        raise InputError(
            f"--mix has {len(mix)} weights and --data has {count} entries. Give one for each."
        )


@dataclass(frozen=True)
class Domains:
    folders: list[Path]
    manifests: list[Manifest]
    samples: Samples  # all that train

    @classmethod
    def open(cls, names: list[str]) -> "Domains":
        folders = ranks.on_each(lambda: [data_folder(name) for name in names])[ranks.rank()]
        domains = cls(folders, [Manifest.agreed(folder) for folder in folders], Samples(folders))
        for folder, manifest in zip(folders, domains.manifests, strict=True):
            if not manifest.counts.get("training_tokens"):
                raise InputError(f"{folder} has nothing to train on. Prepare more data.")
        return domains

    @property
    def digests(self) -> list[str]:
        return [digest(each.origin.target.digest, each.settings) for each in self.manifests]

    def count(self, what: str) -> int:
        return sum(manifest.counts.get(what, 0) for manifest in self.manifests)

    def sources(self) -> list[Source]:
        """For the card. Of a path only the last part, which says enough and reveals less."""
        found = []
        for folder, manifest in zip(self.folders, self.manifests, strict=True):
            path, counts = folder.parent / "run.json", manifest.counts
            entries = read_json(path).get("prepare", {}).get("data") if path.exists() else None
            name = ", ".join(Path(each).resolve().name for each in entries or [folder.parent])
            answers = counts["prompts"] - counts.get("held_out", 0)
            found.append(Source(name, answers, counts["training_tokens"]))
        return found

    def to_store(self, run: Path) -> list[str]:
        run = run.resolve()
        if self.folders == [run / "data"]:
            return []
        return [str(f.relative_to(run) if f.is_relative_to(run) else f) for f in self.folders]

    def mixture(self, mix: list[float] | None) -> Mixture:
        """Without weights, every answer is drawn as often as any other."""
        if mix is None:
            return Mixture([self.samples])
        return Mixture([Samples([folder]) for folder in self.folders], mix)

    def held_out(self, mix: list[float] | None) -> list[tuple[list[Sample], float]]:
        """Each domain's answers for validation, and its weight."""
        weights = mix or [len(Samples([folder])) for folder in self.folders]
        answers = (list(islice(Samples([f], held_out=True), VALIDATED)) for f in self.folders)
        return list(zip(answers, weights, strict=True))

    def check_answered_by(self, target: Target) -> None:
        for folder, manifest in zip(self.folders, self.manifests, strict=True):
            if (maker := manifest.origin.target).digest != target.identity.digest:
                raise InputError(
                    f"{folder} was prepared with other weights ({maker.name}) than "
                    f"{target.identity.name} has. Name that model with --target, or prepare again."
                )

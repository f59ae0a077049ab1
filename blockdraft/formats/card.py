"""The facts behind a model card, as card.json stores them. They hold none of the training text."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from blockdraft.draft.config import DraftConfig
from blockdraft.errors import InputError, first_line
from blockdraft.files import check_version, has_keys, read_json
from blockdraft.formats.dflash import read_key
from blockdraft.formats.engines import Pairing, as_argument
from blockdraft.formats.reading import locate_draft, read_keys
from blockdraft.formats.verdict import Verdict
from blockdraft.target.loading import explained, revision_of
from blockdraft.target.served import served_config
from blockdraft.target.weights import find

VERSION = 1
FACTS = "card.json"
# A draft is untrained under this many steps, or under this share of those that it needs.
FEWEST_STEPS = 30
UNTRAINED_SHARE = 0.1


def is_card(path: Path) -> bool:
    """Whether blockdraft wrote this card.json."""
    return has_keys(path, "format_version", "target", "family", "steps", "data")


@dataclass(frozen=True)
class Source:
    """One source of the training data."""

    name: str
    answers: int
    tokens: int
    validation: float | None = None  # the acceptance length

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Source":
        return cls(
            name=read_key(stored, "name", str),
            answers=read_key(stored, "answers", int),
            tokens=read_key(stored, "tokens", int),
            validation=read_key(stored, "validation", int, float, NoneType),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "answers": self.answers,
            "tokens": self.tokens,
            "validation": self.validation,
        }


def decoded_figures(decoded: dict[str, Any] | None) -> dict[str, Any] | None:
    """What a card stores of an eval. Reading and writing both check it here."""
    if not decoded:
        return None
    return {
        "prompts": read_key(decoded, "prompts", int),
        "acceptance_length": read_key(decoded, "acceptance_length", int, float),
        "temperature": read_key(decoded, "temperature", int, float),
    }


@dataclass(frozen=True)
class Ancestor:
    """A draft that this one was adapted from."""

    name: str
    steps: int | None  # None for a draft from elsewhere

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Ancestor":
        return cls(read_key(stored, "name", str), read_key(stored, "steps", int, NoneType))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "steps": self.steps}


class Contexts(NamedTuple):
    """Of the training samples, in tokens of a prompt and its answer together."""

    shortest: int
    median: int
    longest: int

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Contexts":
        return cls(*(read_key(stored, key, int) for key in ("shortest", "median", "longest")))

    def to_json(self) -> dict[str, Any]:
        return {"shortest": self.shortest, "median": self.median, "longest": self.longest}


def packed_fingerprints(fingerprints: frozenset[int]) -> str:
    return b64encode(np.array(sorted(fingerprints), dtype="<u8").tobytes()).decode()


def unpacked_fingerprints(text: str) -> frozenset[int]:
    try:
        return frozenset(np.frombuffer(b64decode(text, validate=True), dtype="<u8").tolist())
    except ValueError as error:
        raise TypeError("'seen'") from error


@dataclass(frozen=True)
class Card:
    target: str | None = None
    revision: str | None = None
    family: str | None = None
    digest: str | None = None  # of the target's weights
    steps: int | None = None
    data: list[Source] = field(default_factory=list)
    decoded: dict[str, Any] | None = None  # prompts, temperature and acceptance_length of an eval
    verdict: Verdict | None = None
    lineage: list[Ancestor] = field(default_factory=list)  # the oldest first
    round: int | None = None  # of its run
    contexts: Contexts | None = None
    needed_steps: int | None = None  # by a rule of thumb, counting those of its ancestors
    # The fingerprints of the prompts that it or an ancestor trained on.
    seen: frozenset[int] | None = field(default=None, repr=False)

    @property
    def total_steps(self) -> int:
        return (self.steps or 0) + sum(ancestor.steps or 0 for ancestor in self.lineage)

    @property
    def has_few_steps(self) -> bool:
        return self.needed_steps is not None and self.total_steps < self.needed_steps

    @property
    def is_untrained(self) -> bool:
        if self.needed_steps is None:
            return False
        return self.total_steps < max(FEWEST_STEPS, UNTRAINED_SHARE * self.needed_steps)

    @staticmethod
    def target_facts(name: str) -> dict[str, Any]:
        family = served_config(name).get_text_config().model_type
        return {"target": name, "revision": revision_of(name), "family": family}

    @classmethod
    def read(cls, draft: str) -> "Card":
        """A draft from elsewhere gives an empty card."""
        stored, path = read_keys(draft, "--draft")
        location = locate_draft(draft, "--draft")
        if Path(location).is_file():
            facts = stored.get("card")
            advice = "Export it again."
        else:
            with explained(draft, "--draft"):
                found = find(location, FACTS)
            facts = read_json(found) if found else None
            path = found or path
            advice = "Delete it."
        if facts is None:
            return cls()
        try:
            check_version(facts.get("format_version"), VERSION, path)
            return cls.from_json(facts)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged at {first_line(error)}. {advice}") from error

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Card":
        verdict = read_key(stored, "verdict", dict, NoneType)
        contexts = read_key(stored, "contexts", dict, NoneType)
        lineage = read_key(stored, "lineage", list, NoneType) or []
        seen = read_key(stored, "seen", str, NoneType)
        revision = read_key(stored, "revision", str, NoneType)
        if revision and revision.startswith("-"):  # no commit does, and it would be a flag
            raise TypeError("'revision'")
        return cls(
            target=read_key(stored, "target", str, NoneType),
            revision=revision,
            family=read_key(stored, "family", str, NoneType),
            digest=read_key(stored, "digest", str, NoneType),
            steps=read_key(stored, "steps", int, NoneType),
            data=[Source.from_json(source) for source in read_key(stored, "data", list)],
            decoded=decoded_figures(read_key(stored, "decoded", dict, NoneType)),
            verdict=Verdict.from_json(verdict) if verdict else None,
            lineage=[Ancestor.from_json(ancestor) for ancestor in lineage],
            round=read_key(stored, "round", int, NoneType),
            contexts=Contexts.from_json(contexts) if contexts else None,
            needed_steps=read_key(stored, "needed_steps", int, NoneType),
            seen=None if seen is None else unpacked_fingerprints(seen),
        )

    def to_json(self) -> dict[str, Any]:
        optional = {
            "verdict": self.verdict.to_json() if self.verdict else None,
            "lineage": [ancestor.to_json() for ancestor in self.lineage] or None,
            "round": self.round,
            "contexts": self.contexts.to_json() if self.contexts else None,
            "needed_steps": self.needed_steps,
            "seen": None if self.seen is None else packed_fingerprints(self.seen),
        }
        return {
            "format_version": VERSION,
            "target": self.target,
            "revision": self.revision,
            "family": self.family,
            "digest": self.digest,
            "steps": self.steps,
            "data": [source.to_json() for source in self.data],
            "decoded": decoded_figures(self.decoded),
            **{key: value for key, value in optional.items() if value is not None},
        }

    def pairing(self, config: DraftConfig) -> Pairing:
        target = as_argument(self.target or "TARGET")
        return Pairing(config, target, self.revision, self.family)

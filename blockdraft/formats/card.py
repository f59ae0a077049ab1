"""The model card, and the facts behind it. Neither holds any of the training text."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from blockdraft.console import printable
from blockdraft.draft.config import DraftConfig
from blockdraft.errors import InputError, first_line
from blockdraft.files import atomic, check_version, has_keys, read_json, write_json
from blockdraft.formats.dflash import read_key
from blockdraft.formats.engines import ENGINES, TARGET_GGUF, Pairing, ServingEngine, shell_line
from blockdraft.formats.reading import locate_draft, read_keys
from blockdraft.target.loading import explained, load_config, revision_of
from blockdraft.target.weights import find

VERSION = 1
FACTS = "card.json"
PAGE = "README.md"
TITLES = {"dflash": "DFlash", "dflash2": "DFlash2"}  # by architecture
SIGNATURE = "<!-- Written by blockdraft from card.json. Remove this line to keep your edits. -->"


def is_card(path: Path) -> bool:
    """Whether blockdraft wrote this card.json."""
    return has_keys(path, "format_version", "target", "family", "steps", "data")


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def literal(text: str) -> str:
    """A code span, in which Markdown and HTML do nothing."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    if not longest_run:
        return f"`{one_line(text)}`"
    fence = "`" * (longest_run + 1)
    return f"{fence} {one_line(text)} {fence}"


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
class Card:
    target: str | None = None
    revision: str | None = None
    family: str | None = None
    digest: str | None = None  # of the target's weights
    steps: int | None = None
    data: list[Source] = field(default_factory=list)
    decoded: dict[str, Any] | None = None  # prompts, temperature and acceptance_length of an eval

    @staticmethod
    def target_facts(name: str) -> dict[str, Any]:
        family = load_config(name).get_text_config().model_type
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
        return cls(
            target=read_key(stored, "target", str, NoneType),
            revision=read_key(stored, "revision", str, NoneType),
            family=read_key(stored, "family", str, NoneType),
            digest=read_key(stored, "digest", str, NoneType),
            steps=read_key(stored, "steps", int, NoneType),
            data=[Source.from_json(source) for source in read_key(stored, "data", list)],
            decoded=decoded_figures(read_key(stored, "decoded", dict, NoneType)),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": VERSION,
            "target": self.target,
            "revision": self.revision,
            "family": self.family,
            "digest": self.digest,
            "steps": self.steps,
            "data": [source.to_json() for source in self.data],
            "decoded": decoded_figures(self.decoded),
        }

    def pairing(self, config: DraftConfig) -> Pairing:
        return Pairing(config, self.target or "TARGET", self.revision, self.family)

    def write(self, folder: Path, config: DraftConfig, format: str = "draft") -> None:
        """A page that the user wrote is left alone."""
        write_json(folder / FACTS, self.to_json())
        page = folder / PAGE
        if not page.exists() or (page.is_file() and SIGNATURE.encode() in page.read_bytes()):
            with atomic(page) as scratch:
                scratch.write_text("\n\n".join(self._page(config, format)) + "\n", encoding="utf-8")

    def _page(self, config: DraftConfig, format: str) -> list[str]:
        """The README's paragraphs."""
        base_model = ""
        if self.target and not Path(self.target).is_absolute():  # a hub name
            base_model = f"base_model: {json.dumps(self.target)}\n"
        paragraphs = [
            f"---\n{base_model}tags: [speculative-decoding, dflash]\n---\n{SIGNATURE}",
            f"# A {TITLES[config.architecture]} draft",
            "It guesses a block of tokens for its target to verify, and cannot generate alone.",
            self._summary(config, format),
            "## Data and acceptance",
            *self._measurements(format),
            "## Serving",
            "Run the commands in this folder.",
        ]
        for engine in ENGINES.values():
            paragraphs += serving(engine, self.pairing(config), format)
        return paragraphs

    def _summary(self, config: DraftConfig, format: str) -> str:
        lines = [f"- Target: {literal(self.target) if self.target else 'not recorded'}"]
        if self.revision:
            lines.append(f"- Its revision: {literal(self.revision)}")
        if self.digest:
            lines.append(f"- Digest of its weights: {literal(self.digest)}")
        lines.append(f"- Layers: {len(config.windows)}; guesses per block: {config.guesses}")
        if self.steps is not None:
            lines.append(f"- Training steps: {self.steps:,}")
        if format != "draft":
            lines.append(f"- Exported as {format}")
        return "\n".join(lines)

    def _measurements(self, format: str) -> list[str]:
        if not self.data:
            return ["Not recorded. `blockdraft eval` measures acceptance."]
        lines = []
        for source in self.data:
            size = f"{source.answers:,} answers with {source.tokens:,} tokens"
            validation = "not validated"
            if source.validation:
                validation = f"{source.validation:.2f} in greedy validation"
            lines.append(f"- {literal(source.name)}: {size}; {validation}")
        if decoded := self.decoded:
            lines.append(
                f"- Decoding {decoded['prompts']} held-out prompts at temperature "
                f"{decoded['temperature']:g}: {decoded['acceptance_length']:.2f}"
            )
        when = ", before quantization" if format in ("fp8", "nvfp4") else ""
        return [f"Figures are tokens per target pass, on one chain{when}.", "\n".join(lines)]


def serving(engine: ServingEngine, pairing: Pairing, format: str) -> list[str]:
    """An engine's paragraphs: its commands, or the reason why it cannot run the draft."""
    paragraphs = [f"### {engine.title}"]
    if objection := engine.objection(pairing):
        return [*paragraphs, f"It cannot run this draft: {objection}."]
    if engine.format == "gguf":
        paragraphs.append(f"`{TARGET_GGUF}` is the target in GGUF.")
    commands = []
    draft = "."
    if not engine.serves(format, pairing):
        draft = "draft.gguf" if engine.format == "gguf" else f"./{engine.format}"
        commands.append(f"blockdraft export --draft . --format {engine.format} --out {draft}")
    commands.append(shell_line(engine.command(pairing, draft)))
    return [*paragraphs, "\n".join(f"    {one_line(command)}" for command in commands)]

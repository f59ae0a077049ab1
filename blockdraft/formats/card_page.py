"""The model card as a page, for whoever serves the draft."""

import json
import re
import shlex
from pathlib import Path

from blockdraft.console import printable
from blockdraft.draft.config import DraftConfig, MarkovConfig
from blockdraft.files import atomic, write_json
from blockdraft.formats.card import FACTS, Card
from blockdraft.formats.engines import (
    ENGINES,
    TARGET_GGUF,
    Pairing,
    ServingEngine,
    method,
    shell_line,
)
from blockdraft.formats.verdict import WARNINGS

PAGE = "README.md"
TITLES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}  # by architecture
MARKUP = re.compile(r"[<>\[\]`&*:]")
SIGNATURE = "<!-- Written by blockdraft from card.json. Remove this line to keep your edits. -->"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def literal(text: str) -> str:
    """A code span, in which Markdown and HTML do nothing."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    if not longest_run:
        return f"`{one_line(text)}`"
    fence = "`" * (longest_run + 1)
    return f"{fence} {one_line(text)} {fence}"


def yaml_text(text: str) -> str:
    """A quoted string that also does nothing where a viewer takes the front matter for Markdown."""
    quoted = json.dumps(text)
    return MARKUP.sub(lambda match: f"\\u{ord(match[0]):04x}", quoted)


def write_card(folder: Path, card: Card, config: DraftConfig, format: str = "draft") -> None:
    write_json(folder / FACTS, card.to_json())
    write_page(folder / PAGE, render(card, config, format))


def write_page(path: Path, page: str) -> None:
    """One that the user wrote is left alone."""
    if not path.exists() or (path.is_file() and SIGNATURE.encode() in path.read_bytes()):
        with atomic(path) as scratch:
            scratch.write_text(page, encoding="utf-8")


def render(card: Card, config: DraftConfig, format: str, draft: str = ".") -> str:
    """`draft` is its path from the page's folder."""
    base_model = ""
    if card.target and not Path(card.target).is_absolute():  # a hub name
        base_model = f"base_model: {yaml_text(card.target)}\n"
    paragraphs = [
        f"---\n{base_model}tags: [speculative-decoding, {method(config)}]\n---\n{SIGNATURE}",
        f"# A {TITLES[config.architecture]} draft",
        "It guesses a block of tokens for its target to verify, and cannot generate alone.",
        summary(card, config, format),
        "## Verdict",
        verdict(card, config),
        "## Data and acceptance",
        *measurements(card, format),
        "## Serving",
        "Run the commands in this folder.",
    ]
    for engine in ENGINES.values():
        paragraphs += serving(engine, card.pairing(config), format, draft)
    return "\n\n".join(paragraphs).encode(errors="replace").decode() + "\n"


def summary(card: Card, config: DraftConfig, format: str) -> str:
    lines = [f"- Target: {literal(card.target) if card.target else 'not recorded'}"]
    if card.revision:
        lines.append(f"- Its revision: {literal(card.revision)}")
    if card.digest:
        lines.append(f"- Digest of its weights: {literal(card.digest)}")
    lines.append(f"- Layers: {len(config.windows)}; guesses per block: {config.guesses}")
    lines += [f"- {line}" for line in particulars(config)]
    if card.steps is not None:
        lines.append(f"- Training steps: {card.steps:,}")
    if card.round is not None:
        lines.append(f"- Lineage: {lineage(card)}")
    if contexts := card.contexts:
        lines.append(
            f"- Context lengths trained on: {contexts.shortest:,} to {contexts.longest:,} tokens, "
            f"with a median of {contexts.median:,}. Expect less acceptance in longer ones."
        )
    if format != "draft":
        lines.append(f"- Exported as {format}")
    return "\n".join(lines)


def particulars(config: DraftConfig) -> list[str]:
    """What sets it apart from a plain draft of its architecture."""
    lines = []
    if isinstance(head := config.head, MarkovConfig):
        confidence = "with" if head.confidence else "without"
        lines.append(
            f"Markov head: {head.kind}, of rank {head.rank}, {confidence} a confidence head"
        )
        first = "the anchor's slot" if config.sample_from_anchor else "the slot after the anchor"
        lines.append(f"Its first guess comes from {first}")
    if config.window:
        lines.append(f"It attends to the last {config.window:,} tokens")
    if config.draft_vocab_size:
        lines.append(
            f"It guesses among {config.draft_vocab_size:,} of {config.vocab_size:,} tokens"
        )
    parts = {
        "embedding": config.own_embedding,
        "LM head": config.own_lm_head,
        "mask vector": config.own_mask,
    }
    if own := [part for part, is_own in parts.items() if is_own]:
        lines.append(f"Its own, in place of the target's: {', '.join(own)}")
    return lines


def lineage(card: Card) -> str:
    stages = []
    for ancestor in card.lineage:
        steps = "" if ancestor.steps is None else f" ({ancestor.steps:,} steps)"
        stages.append(f"{literal(ancestor.name)}{steps}")
    start = f"adapted from {', then '.join(stages)}" if stages else "trained from scratch"
    return f"{start}; this is round {card.round} of its run"


def verdict(card: Card, config: DraftConfig) -> str:
    if card.verdict is None:
        lines = ["None is recorded. `blockdraft eval` compares the draft with n-gram lookup."]
        if card.is_untrained:
            lines.append(WARNINGS["untrained"])
    else:
        lines = card.verdict.sentences()
        if guesses := card.verdict.guesses:
            lines.append(
                f"Guesses that pay: {guesses} of {config.guesses}, as under one pass in 20 keeps "
                "any later one. The commands below ask for all, so lower their count to this."
                if guesses < config.guesses
                else f"Guesses that pay: all {config.guesses}."
            )
    return "\n".join(f"- {line}" for line in lines)


def measurements(card: Card, format: str) -> list[str]:
    if not card.data:
        return ["Not recorded. `blockdraft eval` measures acceptance."]
    lines = []
    for source in card.data:
        size = f"{source.answers:,} answers with {source.tokens:,} tokens"
        validation = "not validated"
        if source.validation:
            validation = f"{source.validation:.2f} in greedy validation"
        lines.append(f"- {literal(source.name)}: {size}; {validation}")
    if decoded := card.decoded:
        lookup = card.verdict.lookup if card.verdict else None
        way = "Replaying the answers to" if card.verdict else "Decoding"
        lines.append(
            f"- {way} {decoded['prompts']} held-out prompts at temperature "
            f"{decoded['temperature']:g}: {decoded['acceptance_length']:.2f}"
            + (f", and {lookup:.2f} for n-gram lookup" if lookup else "")
        )
    when = ", before quantization" if format in ("fp8", "nvfp4") else ""
    return [f"Figures are tokens per target pass, on one chain{when}.", "\n".join(lines)]


def serving(engine: ServingEngine, pairing: Pairing, format: str, draft: str) -> list[str]:
    """An engine's paragraphs: its commands, or the reason why it cannot run the draft."""
    paragraphs = [f"### {engine.title}"]
    if objection := engine.objection(pairing):
        return [*paragraphs, f"It cannot run this draft: {objection}."]
    paragraphs.append(f"Least version: {engine.least_version}.")
    if engine.format == "gguf":
        paragraphs.append(f"`{TARGET_GGUF}` is the target in GGUF.")
    commands = []
    if not engine.serves(format, pairing):
        out = "draft.gguf" if engine.format == "gguf" else f"./{engine.format}"
        source = shlex.quote(draft)
        commands.append(f"blockdraft export --draft {source} --format {engine.format} --out {out}")
        draft = out
    commands.append(shell_line(engine.command(pairing, draft)))
    return [*paragraphs, "\n".join(f"    {one_line(command)}" for command in commands)]

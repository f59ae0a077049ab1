"""Where a draft comes from: its ancestors, and the prompts that it or they trained on."""

from dataclasses import replace
from pathlib import Path

from blockdraft.data.domains import Domain
from blockdraft.formats.card import Ancestor, Card
from blockdraft.run.folder import RunFolder


def fingerprints(domains: list[Domain]) -> frozenset[int]:
    """Of the prompts that train."""
    return frozenset(sample.fingerprint for domain in domains for sample in domain.samples())


def card_with_history(draft: str, descendants: tuple[RunFolder, ...] = ()) -> Card:
    """A card that has no record of its prompts gets that of the run around it, if that is there."""
    card = Card.read(draft)
    run = RunFolder.of_draft(draft)
    if card.seen is not None or run is None or run in descendants:
        return card
    found = [Domain.find(place) for place in run.trained_on()]
    domains = [each for each in found if each and all(path.exists() for path in each.shards)]
    if len(domains) < len(found):
        return card
    past = inherited(run.recorded("train").get("init"), (*descendants, run))
    return replace(card, lineage=past.lineage, seen=fingerprints(domains) | (past.seen or set()))


def inherited(init: str | None, descendants: tuple[RunFolder, ...] = ()) -> Card:
    """What a draft has from the draft of --init, before a step of its own."""
    if init is None:
        return Card()
    path = Path(init)
    parent = Card()
    name = init  # on a hub
    if path.is_absolute():
        # Of a path only the end, which says enough and reveals less.
        name = f"{path.parent.name}/draft" if path.name == "draft" else path.name
    is_there = path.is_file() or (path / "config.json").is_file()
    # Nothing is downloaded only to look up an old run's ancestors.
    if is_there or not (path.is_absolute() or descendants):
        parent = card_with_history(init, descendants)
    lineage = [*parent.lineage, Ancestor(name, parent.steps)]
    return Card(lineage=lineage, needed_steps=parent.needed_steps, seen=parent.seen)

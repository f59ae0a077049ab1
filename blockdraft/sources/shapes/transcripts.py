"""What all agents' logs share: lines that are joined into a conversation."""

from dataclasses import dataclass, field
from typing import NamedTuple

from blockdraft.sources.fields import Fields


class Line(NamedTuple):
    where: str
    fields: Fields


@dataclass
class Transcript:
    """The history that an agent had when it last called the model, with that answer."""

    turns: list[Line]  # messages or items, in any API's spelling
    settings: Fields = field(default_factory=dict)  # the other fields of its record
    column: str = "messages"

"""What --group-by must give: some labels, and not too many."""

from collections.abc import Iterable, Iterator

from blockdraft.errors import InputError
from blockdraft.sources.example import NO_LABEL, Conversation

MOST_GROUPS = 100


def checked_labels(
    conversations: Iterable[Conversation], field: str, labels: set[str]
) -> Iterator[Conversation]:
    """Adds theirs to `labels`, and refuses the first that is one too many."""
    for conversation in conversations:
        labels.add(conversation.domain)
        if len(labels) > MOST_GROUPS:
            raise InputError(
                f"--group-by {field} has over {MOST_GROUPS} values by {conversation.where}. "
                "Name a field with fewer."
            )
        yield conversation


def refuse_unlabelled(field: str, labels: set[str]) -> None:
    if labels == {NO_LABEL}:
        raise InputError(
            f"No record has the field {field}. Give --group-by a column, or a path such as a.b."
        )

"""What every source is read into, and the count of what was left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from blockdraft.console import note
from blockdraft.files import digest
from blockdraft.target.chat import Message

NAMED_PER_REASON = 5
MOST_REASONS = 20


def first_user_message(messages: list[Message]) -> str:
    return next((message["content"] for message in messages if message["role"] == "user"), "")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str  # the file and line, for messages to the user
    group: str  # conversations of one group stay on one side of the validation split
    tools: list[Any] | None = None
    cut: bool = False  # the log says that its last answer hit a token limit
    variables: dict[str, Any] | None = None  # the request's own, for the chat template
    is_request: bool = False  # a server was asked for its last turn alone
    label: str | None = None  # its value of --group-by

    def examples(self) -> list["Example"]:
        """One example for each assistant turn, and one for a last turn that awaits an answer."""
        roles = [message["role"] for message in self.messages]
        asked = roles.index("user")  # a greeting before it answers nothing
        turns = [i for i, role in enumerate(roles) if i > asked and role == "assistant"]
        if self.messages[-1]["role"] != "assistant":
            turns.append(len(self.messages))
        return [Example(self, turn) for turn in turns]


@dataclass(frozen=True)
class Example:
    """One answer's place in a conversation."""

    conversation: Conversation
    turn: int

    @property
    def history(self) -> list[Message]:
        return self.conversation.messages[: self.turn]

    @property
    def answer(self) -> Message | None:
        return next(iter(self.conversation.messages[self.turn :]), None)

    @property
    def cut(self) -> bool:
        return self.conversation.cut and self.turn == len(self.conversation.messages) - 1

    def key(self, with_answer: bool) -> str:
        """Equal for duplicates."""
        own = [variables] if (variables := self.conversation.variables) else []
        answer = self.answer if with_answer else None
        return digest(self.history, self.conversation.tools, answer, *own)


@dataclass
class Skips:
    """Counts what was skipped and why, and names the first few places of each reason."""

    counts: Counter[str] = field(default_factory=Counter)
    first: str = ""
    records: int = 0  # that were read and not skipped; a source file is one
    quiet: bool = False

    def summary(self, outcome: str) -> str:
        read = f"Read {self.records:,} record{'s' * (self.records != 1)}: {outcome}"
        reasons = self.counts.most_common(MOST_REASONS)
        return read + "".join(f"; skipped {count:,} as {why}" for why, count in reasons) + "."

    def add(self, where: str, reason: str) -> None:
        self.counts[reason] += 1
        self.first = self.first or f"{where}: {reason}"
        is_few = self.counts[reason] <= NAMED_PER_REASON and len(self.counts) <= MOST_REASONS
        if is_few and not self.quiet:
            note(f"Warning: skipped {where}: {reason}.")

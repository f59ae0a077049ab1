"""What every source is read into, and the count of what was left out."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from blockdraft.console import note
from blockdraft.target.chat import Chat, Message

NAMED_PER_REASON = 5
MOST_REASONS = 20
NO_LABEL = "(none)"
LONGEST_LABEL = 80
sorted_json = json.JSONEncoder(sort_keys=True).encode


def first_user_message(messages: list[Message]) -> str:
    return next((message["content"] for message in messages if message["role"] == "user"), "")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str  # the file and line, for messages to the user
    group: str  # conversations of one group stay on one side of the validation split
    tools: list[Any] | None = None
    cut: bool = False  # the log says that its last answer hit a token limit
    variables: dict[str, Any] | None = None  # the request's chat_template_kwargs
    is_request: bool = False  # from a request log, so only its last turn was generated for it
    label: str | None = None  # its value of --group-by
    sampling: dict[str, float | str] | None = None  # and limits, as its request set them
    source: str | None = None  # its entry of --data, where several share one domain
    is_completion: bool = False  # its one user message is raw text, which no template wraps
    suffix: str | None = None  # of a completion: the text after the gap that the answer fills

    def chat_for(self, chat: Chat) -> Chat:
        """What turns this request into tokens, on a server that has `chat`."""
        if self.is_completion:
            return chat.for_completion(self.suffix)
        return chat.for_request(self.variables)

    @property
    def domain(self) -> str:
        """The name that its label gives it in results."""
        return (self.label or NO_LABEL)[:LONGEST_LABEL]

    def examples(self) -> list["Example"]:
        """One example for each assistant turn, and one for a last turn that awaits an answer."""
        roles = [message["role"] for message in self.messages]
        first_question = roles.index("user")  # a greeting before it answers nothing
        turns = [turn for turn in range(first_question, len(roles)) if roles[turn] == "assistant"]
        if self.messages[-1]["role"] != "assistant":
            turns.append(len(self.messages))
        return [Example(self, turn) for turn in turns]


@dataclass(frozen=True)
class Example:
    """One assistant turn of a conversation: the prompt, and the logged answer if it has one."""

    conversation: Conversation
    turn: int  # the answer's index in the messages
    is_too_long: bool = False  # known without encoding it; its messages may then be left out

    @property
    def history(self) -> list[Message]:
        return self.conversation.messages[: self.turn]

    @property
    def answer(self) -> Message | None:
        messages = self.conversation.messages
        return messages[self.turn] if self.turn < len(messages) else None

    @property
    def cut(self) -> bool:
        return self.conversation.cut and self.turn == len(self.conversation.messages) - 1

    def key(self, with_answer: bool) -> str:
        """Equal for duplicates."""
        return Keys(self.conversation).of(self, with_answer)

    def alone(self) -> "Example":
        """The same, without the later messages, which it would keep in memory."""
        messages = self.conversation.messages[: self.turn + 1]
        return replace(
            self, conversation=replace(self.conversation, messages=messages, cut=self.cut)
        )


class Keys:
    """The keys of one conversation's examples, in rising order. Each message is hashed once.

    A key is `digest(history, tools, answer)`, with any variables and suffix after those. Run
    folders know their prompts by it, so it may never change.
    """

    def __init__(self, conversation: Conversation) -> None:
        self.messages = conversation.messages
        self.tools = f"], {sorted_json(conversation.tools)}, ".encode()
        self.extras = [each for each in (conversation.variables, conversation.suffix) if each]
        self.history = hashlib.sha256(b"[[")
        self.hashed = 0  # messages

    def of(self, example: Example, with_answer: bool) -> str:
        assert example.turn >= self.hashed
        if added := self.messages[self.hashed : example.turn]:
            separator = ", " if self.hashed else ""
            self.history.update((separator + sorted_json(added)[1:-1]).encode())
            self.hashed = example.turn
        answer = example.answer if with_answer else None
        key = self.history.copy()
        key.update(self.tools)
        key.update(sorted_json([answer, *self.extras]).removeprefix("[").encode())
        return key.hexdigest()[:24]


@dataclass
class Skips:
    """Counts what was skipped and why, and names the first few places of each reason."""

    counts: Counter[str] = field(default_factory=Counter)
    first: str = ""  # the place and reason of the first skip
    records: int = 0  # that were read and not skipped; a source file is one
    quiet: bool = False

    def summary(self, outcome: str) -> str:
        noun = "record" if self.records == 1 else "records"
        parts = [f"Read {self.records:,} {noun}: {outcome}"]
        for reason, count in self.counts.most_common(MOST_REASONS):
            parts.append(f"skipped {count:,} as {reason}")
        return "; ".join(parts) + "."

    def so_far(self) -> str:
        return f"{self.records:,} records."

    def add(self, where: str, reason: str) -> None:
        self.counts[reason] += 1
        if not self.first:
            self.first = f"{where}: {reason}"
        within_limits = self.counts[reason] <= NAMED_PER_REASON and len(self.counts) <= MOST_REASONS
        if within_limits and not self.quiet:
            note(f"Warning: skipped {where}: {reason}.")

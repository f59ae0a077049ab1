"""Codex's rollouts, under ~/.codex/sessions: items of the Responses API, among notes and events.

The history is replayed as Codex does when it resumes. Before a compaction, a rollback or new
instructions change it, it becomes a conversation, so that its turns train on what the model saw.
"""

from collections.abc import Iterator

from blockdraft.sources.fields import Fields, first_object, kind_of, object_in, objects_in
from blockdraft.sources.shapes.openai_responses import is_from_model
from blockdraft.sources.shapes.transcripts import Line, Transcript

# Codex's own notes, and the use of built-in tools, which a chat template has no place for.
UNSEEN_ITEMS = (
    "ghost_snapshot",
    "other",
    "web_search_call",
    "tool_search_call",
    "tool_search_output",
)
CONTEXT_OPENINGS = ("<", "# AGENTS.md")  # of the user messages that Codex adds by itself


def is_line(fields: Fields) -> bool:
    return "type" in fields and isinstance(fields.get("payload"), dict)


def is_user_turn(item: Fields) -> bool:
    text = str(first_object(item.get("content")).get("text", ""))
    return item.get("role") == "user" and not text.startswith(CONTEXT_OPENINGS)


class Rollout:
    def __init__(self) -> None:
        self.history: list[Line] = []
        self.settings: Fields = {}
        self.answered = 0  # the history's length at its last answer, until that is handed over

    def finish(self) -> Iterator[Transcript]:
        if self.answered:
            yield Transcript(self.history[: self.answered], dict(self.settings), column="input")
        self.answered = 0

    def record(self, where: str, item: Fields) -> None:
        if kind_of(item) not in UNSEEN_ITEMS:
            self.history.append(Line(where, item))

    def start(self, meta: Fields) -> None:
        instructions = meta.get("base_instructions")
        if isinstance(instructions, dict):
            instructions = instructions.get("text")
        self.history = []
        self.settings = {"session_id": meta.get("id"), "instructions": instructions}

    def compact(self, where: str, compaction: Fields) -> None:
        if "replacement_history" in compaction:
            self.history = []
            for item in objects_in(compaction["replacement_history"]):
                self.record(where, item)
        else:
            self.history = [line for line in self.history if is_user_turn(line.fields)]
            self.record(where, {"role": "user", "content": compaction.get("message", "")})

    def roll_back(self, turns: object) -> None:
        remaining = turns if isinstance(turns, int) else 0
        while remaining > 0 and self.history:
            if is_user_turn(self.history.pop().fields):
                remaining -= 1


def transcripts(lines: list[Line]) -> Iterator[Transcript]:
    rollout = Rollout()
    for where, fields in lines:
        kind = kind_of(fields)
        payload = object_in(fields["payload"])
        if kind == "response_item":
            if payload.get("role") in ("system", "developer"):  # it joins the first turn
                yield from rollout.finish()
            rollout.record(where, payload)
            if is_from_model(payload):
                rollout.answered = len(rollout.history)
        elif kind == "session_meta" and payload.get("id") != rollout.settings.get("session_id"):
            yield from rollout.finish()
            rollout.start(payload)
        elif kind == "turn_context":
            effort = payload.get("effort")
            if effort != rollout.settings.get("reasoning_effort"):
                yield from rollout.finish()
                rollout.settings["reasoning_effort"] = effort
        elif kind == "compacted":
            yield from rollout.finish()
            rollout.compact(where, payload)
        elif kind_of(payload) == "thread_rolled_back":
            yield from rollout.finish()
            rollout.roll_back(payload.get("num_turns"))
    yield from rollout.finish()

"""OpenHands' lists of events: the actions and observations of version 0, and those of its SDK."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import Fields, as_list, first_object, has_any, object_in, only
from blockdraft.sources.shapes.openai_chat import tool_call, tool_result
from blockdraft.sources.shapes.transcripts import Line, Transcript

# What version 0 adds to a command's output.
COMMAND_NOTES = {
    "working_dir": "\n[Current working directory: {}]",
    "py_interpreter_path": "\n[Python interpreter: {}]",
    "exit_code": "\n[Command finished with exit code {}]",
}
RESULT_KEYS = {
    "ObservationEvent": "observation",
    "AgentErrorEvent": "error",
    "UserRejectObservation": "rejection_reason",
}


class Step(NamedTuple):
    event_id: Any
    line: Line


def is_line(fields: Fields) -> bool:
    is_event = "id" in fields and "timestamp" in fields and "source" in fields
    return is_event and has_any(fields, "action", "observation", "kind")


def events_in(fields: Fields) -> list[Any]:
    """Of one instance in an evaluation's output."""
    history = fields.get("history")
    return history if isinstance(history, list) and is_line(first_object(history)) else []


def observation_text(event: Fields) -> str:
    notes = object_in(object_in(event.get("extras")).get("metadata"))
    text = f"{notes.get('prefix', '')}{text_of(event.get('content', ''))}{notes.get('suffix', '')}"
    for key, note in COMMAND_NOTES.items():
        if notes.get(key) not in (None, "", -1):
            text += note.format(notes[key])
    return text


def old_message(event: Fields) -> Fields | None:
    args = object_in(event.get("args"))
    call = object_in(event.get("tool_call_metadata"))
    response = object_in(call.get("model_response"))
    if "observation" in event:
        if not call:
            return None
        result = tool_result(call.get("tool_call_id"), observation_text(event))
        return result | {"name": call.get("function_name")}
    if choice := first_object(response.get("choices")):
        return object_in(choice.get("message")) | {"role": "assistant", "id": response.get("id")}
    if event.get("action") == "system":
        return {"role": "system"} | only(args, "content", "tools")
    if event.get("action") == "message":
        role = "assistant" if event.get("source") == "agent" else "user"
        return {"role": role} | only(args, "content")
    return None


def sdk_message(event: Fields) -> Fields | None:
    kind = str(event["kind"])
    if kind == "SystemPromptEvent":
        parts = list(only(event, "system_prompt", "dynamic_context").values())
        return {"role": "system", "content": parts}
    if kind == "MessageEvent":
        return object_in(event.get("llm_message"))
    if kind == "ActionEvent":
        arguments = object_in(event.get("tool_call")).get("arguments")
        call = tool_call(event.get("tool_call_id"), event.get("tool_name"), arguments)
        message = {"role": "assistant", "content": event.get("thought"), "tool_calls": [call]}
        return message | {"id": event.get("llm_response_id")} | only(event, "reasoning_content")
    if kind in RESULT_KEYS:
        result = event.get(RESULT_KEYS[kind], "")
        content = result.get("content", result) if isinstance(result, dict) else result
        return tool_result(event.get("tool_call_id"), content) | {"name": event.get("tool_name")}
    return None


def condensed(steps: list[Step], where: str, condensation: Fields) -> list[Step]:
    """The summary takes the place of the forgotten events."""
    listed = condensation.get("forgotten_event_ids")
    forgotten = set(map(str, listed)) if isinstance(listed, list) else set()
    first = condensation.get("forgotten_events_start_id")
    last = condensation.get("forgotten_events_end_id")
    id_range = range(first, last + 1) if isinstance(first, int) and isinstance(last, int) else ()
    summary = condensation.get("summary")
    kept = []
    for step in steps:
        is_in_range = isinstance(step.event_id, int) and step.event_id in id_range
        is_older_summary = step.event_id is None
        if not (is_in_range or is_older_summary or str(step.event_id) in forgotten):
            kept.append(step)
        elif summary:
            kept.append(Step(None, Line(where, {"role": "user", "content": summary})))
            summary = None
    return kept


def transcript_of(steps: list[Step]) -> Iterator[Transcript]:
    turns = [step.line for step in steps]
    while turns and turns[-1].fields.get("role") != "assistant":
        turns.pop()
    if turns:
        yield Transcript(turns, only(turns[0].fields, "tools"))


def transcripts(lines: list[Line]) -> Iterator[Transcript]:
    steps: list[Step] = []
    answers: dict[str, Fields] = {}  # by the response's id, since each of its calls is an event
    for where, event in lines:
        if event.get("action") == "condensation" or event.get("kind") == "Condensation":
            yield from transcript_of(steps)
            steps = condensed(steps, where, object_in(event.get("args")) or event)
            continue
        message = sdk_message(event) if "kind" in event else old_message(event)
        if message is None:
            continue
        answer = answers.setdefault(str(message.get("id") or where), message)
        if answer is message:
            steps.append(Step(event.get("id", where), Line(where, message)))
        elif event.get("kind") == "ActionEvent":  # version 0 repeats the whole response instead
            answer["tool_calls"] = [*as_list(answer.get("tool_calls", [])), *message["tool_calls"]]
    yield from transcript_of(steps)

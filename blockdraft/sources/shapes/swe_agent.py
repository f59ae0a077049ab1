"""The trajectories of SWE-agent. Those of mini-swe-agent are plain `messages` but for one entry."""

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import Fields, as_list, first_object, objects_in


def is_exit(message: Fields) -> bool:
    """mini-swe-agent ends with its submission, which no model has seen or written."""
    return message.get("role") == "exit"


def is_trajectory(fields: Fields) -> bool:
    first = first_object(fields.get("history"))
    return "role" in first and ("agent" in first or "trajectory" in fields)


def attempts_in(fields: Fields) -> list[Fields]:
    """An agent that retries saves a trajectory for each attempt."""
    attempts = fields.get("attempts")
    return objects_in(attempts) if is_trajectory(first_object(attempts)) else []


def chat_record(fields: Fields) -> Fields:
    messages = objects_in(fields["history"])
    for message in messages:
        if call_ids := message.get("tool_call_ids"):
            message["tool_call_id"] = as_list(call_ids)[0]
    # All trajectories may open with one demonstration, so the task after it tells them apart.
    tasks = (each for each in messages if each.get("role") == "user" and not each.get("is_demo"))
    task = text_of(next(tasks, {}).get("content", ""))
    return {"messages": messages, "session_id": task}

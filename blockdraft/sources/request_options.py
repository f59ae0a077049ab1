"""What a server takes from a request into the prompt, besides its messages."""

from typing import Any

from blockdraft.sources.fields import Fields, first_object, kind_of, normalize_name, object_in
from blockdraft.sources.files.text_files import parse_if_json
from blockdraft.sources.messages import tools_of

THINKING_SWITCHES = ("thinking", "enable_thinking")  # templates differ in the name


def option(fields: Fields, key: str) -> Fields:
    """An option that is an object. A dataset's `reasoning` and `thinking` are text."""
    return object_in(fields.get(key))


def reasoning_effort(fields: Fields) -> str | None:
    """As the chat API, the Responses API or Anthropic's names it."""
    for key in ("thinking", "reasoning", "output_config"):
        effort = option(fields, key).get("effort")
        if effort and isinstance(effort, str):
            # SGLang has no level between Anthropic's "high" and "max".
            return "max" if (key, effort) == ("output_config", "xhigh") else effort
    effort = fields.get("reasoning_effort")
    return effort if effort and isinstance(effort, str) else None


def wants_thinking(fields: Fields, effort: str | None) -> bool | None:
    if kind := kind_of(option(fields, "thinking")):
        return kind != "disabled"
    if effort:
        return effort != "none"
    return True if option(fields, "reasoning").get("enabled") is True else None


def template_variables(fields: Fields) -> dict[str, Any] | None:
    variables: dict[str, Any] = {}
    if effort := reasoning_effort(fields):
        variables["reasoning_effort"] = effort
    if (thinking := wants_thinking(fields, effort)) is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
    documents = parse_if_json(fields.get("documents"))
    if "messages" in fields and first_object(documents):
        variables["documents"] = documents
    given = parse_if_json(fields.get("chat_template_kwargs"))
    if isinstance(given, dict):
        variables |= given
    return variables or None


def offered_tools(fields: Fields) -> list[Any] | None:
    """The tools that `tool_choice` leaves in the prompt, as in SGLang."""
    tools = tools_of(fields)
    choice = option(fields, "tool_choice")
    if not tools or "none" in (normalize_name(fields.get("tool_choice", "")), kind_of(choice)):
        return None
    name = object_in(choice.get("function")).get("name", choice.get("name"))
    named = [tool for tool in tools if name and object_in(tool.get("function")).get("name") == name]
    return named or tools

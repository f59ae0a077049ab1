"""Messages and tools that a caller gives in Python, to the token ids of their prompt.

They may be in any spelling that the readers of logs take. A caller may also write for one chat
template, with roles and keys that only it knows. Those messages reach it as they are.
"""

from contextlib import suppress
from typing import Any

from blockdraft.errors import InputError
from blockdraft.sources.messages import ROLES, messages_of, tools_of
from blockdraft.target.chat import Chat, Refused

TEMPLATE_ROLES = ("system", "developer", "user", "assistant", "tool")
FAMILY_ROLES = ("model", "function", "observation")  # Gemma's, the first Qwen's and GLM's


def given_tools(tools: Any) -> list[Any] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError("tools must be a list of definitions. Pass one as [tool].")
    try:
        return tools_of({"tools": list(tools)})
    except Refused as error:
        raise InputError(f"Cannot read tools: {error}. Give each as a dict.") from error


def is_for_template(record: dict[str, Any]) -> bool:
    """Whether a message is already as servers hand it to a chat template."""
    match record:
        case {"function_call": dict()} | {"tool_calls": [{"function": {"arguments": str()}}, *_]}:
            return False
        case {"role": role, "content": str()}:
            return role in (*TEMPLATE_ROLES, *FAMILY_ROLES)
    return False


def has_own_role(records: list[dict[str, Any]]) -> bool:
    """Whether they are text, with a role that no reader knows, such as Llama's `ipython`."""
    is_text = all(isinstance(record.get("content"), str | None) for record in records)
    return is_text and any(record["role"].lower() not in ROLES for record in records)


def ids_as_given(
    chat: Chat, records: list[Any], tools: list[Any] | None, limit: int
) -> list[int] | None:
    """None if the template cannot take them so."""
    if all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in records):
        with suppress(Refused, TypeError, LookupError):
            return chat.prompt_ids(records, tools, limit)
    return None


def message_ids(chat: Chat, records: list[Any], tools: list[Any] | None, limit: int) -> list[int]:
    as_given = ids_as_given(chat, records, tools, limit)
    if as_given and (all(map(is_for_template, records)) or has_own_role(records)):
        return as_given
    read = chat.prompt_ids(messages_of(records), tools, limit)

    def without_spaces(ids: list[int]) -> str:
        return "".join(chat.tokenizer.decode(ids).split())

    # Some templates read content parts or JSON arguments themselves, and space them in their way.
    if as_given and without_spaces(as_given) == without_spaces(read):
        return as_given
    return read

"""The content of a message, which is a string or a list of parts, to text."""

import math
from typing import Any

from blockdraft.sources.fields import as_list, fields_of, normalize_name
from blockdraft.target.chat import Refused

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Servers give a template no text for these.
PARTS_WITHOUT_TEXT = ("redacted_thinking", "tool_reference")


def split_content(content: Any) -> tuple[str, str]:
    """The text and the reasoning."""
    is_null = isinstance(content, float) and math.isnan(content)  # as pandas writes it
    if isinstance(content, str | int | float) and not is_null:
        return str(content), ""
    if not isinstance(content, list | dict):
        raise Refused("its content is not text")
    texts: list[str] = []
    thoughts: list[str] = []
    for each in as_list(content):
        part = {"text": each} if isinstance(each, str) else fields_of(each)
        kind = normalize_name(part.get("type", "text"))
        text = part.get("text", part.get(kind))
        if kind in REASONING_KEYS:
            thoughts.append(text_of(text or ""))
        elif isinstance(text, str) and ("text" in part or kind == "refusal"):
            texts.append(text)
        elif kind in PARTS_WITHOUT_TEXT or "cachepoint" in part:  # the latter is Bedrock's
            continue
        elif "type" not in part:
            raise Refused("its content has an unknown shape")
        else:
            raise Refused(f"its content is not text (a part of type {kind:.40})")
    return "\n".join(texts), "\n".join(thoughts)


def text_of(content: Any) -> str:
    return split_content(content)[0]

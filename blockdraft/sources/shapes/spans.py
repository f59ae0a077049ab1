"""OpenTelemetry's spans: OTLP as JSON, the console exporter's output, or the rows of a table.

An attribute's name is a dotted path, such as `llm.input_messages.0.message.role`. Exports keep it
flat, nest it, or nest a part of it, and `at` reads all of these alike.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from blockdraft.sources.fields import Fields, first_object, has_any, object_in, objects_in
from blockdraft.sources.files.text_files import parse_if_json
from blockdraft.target.chat import Refused

SPAN_IDS = ("span_id", "context.span_id")
ERROR_CODES = ("2", "ERROR", "STATUS_CODE_ERROR")


def child(value: Any, name: str) -> Any:
    value = parse_if_json(value)
    if not isinstance(value, dict):
        return None
    prefix = name + "."
    below = {
        key.removeprefix(prefix): each for key, each in value.items() if key.startswith(prefix)
    }
    if below and isinstance(value.get(name), dict):
        return value[name] | below
    return below or value.get(name)


def at(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = child(value, name)
    return value


def numbered(value: Any) -> list[Any]:
    """A list, or one that was flattened into keys that start with 0, 1 and so on."""
    value = parse_if_json(value)
    if not isinstance(value, dict):
        return value if isinstance(value, list) else []
    items: dict[str, Fields] = defaultdict(dict)
    for key, each in value.items():
        number, _, rest = key.partition(".")
        if number.isdigit():
            items[number] |= {rest: each} if rest else object_in(each)
    if any(str(number) not in items for number in range(len(items))):
        # The SDK drops the oldest attributes of a span that has more than 128.
        raise Refused("its span has lost messages; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT")
    return [items[str(number)] for number in range(len(items))]


def otlp_value(value: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    for kind, content in object_in(value).items():
        if kind.startswith("array"):
            return [otlp_value(each) for each in objects_in(object_in(content).get("values"))]
        if kind.startswith("kvlist"):
            return otlp_pairs(object_in(content).get("values"))
        return content
    return None


def otlp_pairs(pairs: Any) -> Fields:
    return {str(pair.get("key")): otlp_value(pair.get("value")) for pair in objects_in(pairs)}


def attributes_of(span: Fields) -> Fields:
    """With those of its events, where some instrumentations put the messages."""
    found: Fields = {}
    events = span.get("events")
    for holder in (*(events if isinstance(events, list) else []), span):
        attributes = parse_if_json(child(holder, "attributes"))
        found |= attributes if isinstance(attributes, dict) else otlp_pairs(attributes)
    return found


def is_span(fields: Fields) -> bool:
    has_id = has_any(fields, *SPAN_IDS) or "span_id" in object_in(fields.get("context"))
    return has_id and any(key.startswith("attributes") for key in fields)


def has_failed(span: Fields) -> bool:
    status = object_in(span.get("status"))
    code = status.get("code", status.get("status_code", span.get("status_code")))
    return str(code) in ERROR_CODES


def spans_in(fields: Fields) -> Iterator[Fields]:
    """Of an OTLP batch, or of a trace that lists them, as MLflow's do."""
    for resource in objects_in(fields.get("resourcespans", fields.get("resource_spans"))):
        for scope in objects_in(resource.get("scopespans", resource.get("scope_spans"))):
            for span in objects_in(scope.get("spans")):
                yield {"span_id": "", "attributes": []} | span
    data = fields.get("data")
    listed = parse_if_json(data.get("spans") if isinstance(data, dict) else fields.get("spans"))
    if is_span(first_object(listed)):
        yield from objects_in(listed)

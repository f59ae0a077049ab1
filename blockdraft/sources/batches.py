"""OpenAI's Batch API keeps requests and results in separate files, linked by `custom_id`."""

from collections.abc import Iterable
from typing import Any

from blockdraft.errors import InputError
from blockdraft.sources.conversations import request_in
from blockdraft.sources.fields import Fields, fields_of, has_any
from blockdraft.sources.records import Record


def is_batch_output(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = fields_of(value)
    has_prompt = bool(request_in(fields)) or has_any(fields, "messages", "prompt")
    return "custom_id" in fields and has_any(fields, "response", "error") and not has_prompt


def repeated_id(where: str) -> InputError:
    return InputError(f"{where} repeats a custom_id. Give each batch a folder of its own.")


class BatchOutputs:
    """The results of a batch, to be joined to its requests."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.results: dict[str, Fields] = {}
        self.joined_ids: set[str] = set()
        for where, value in records:
            if not is_batch_output(value):
                continue
            fields = fields_of(value)
            custom_id = str(fields["custom_id"])
            if custom_id in self.results:
                raise repeated_id(where)
            self.results[custom_id] = fields

    def join(self, record: Record) -> Record:
        if not self.results or not isinstance(record.value, dict):
            return record
        fields = fields_of(record.value)
        if "custom_id" not in fields:
            return record
        custom_id = str(fields["custom_id"])
        if custom_id in self.joined_ids:
            raise repeated_id(record.where)
        self.joined_ids.add(custom_id)
        return Record(record.where, self.results.get(custom_id, {}) | fields)

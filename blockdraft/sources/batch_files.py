"""OpenAI's batches, whose requests and responses come in separate files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from blockdraft.errors import InputError
from blockdraft.sources.conversations import request_in
from blockdraft.sources.messages import Fields, fields_of
from blockdraft.sources.records import Record


def is_batch_output(record: Any) -> bool:
    fields = fields_of(record) if isinstance(record, dict) else {}
    has_result = not {"response", "error"}.isdisjoint(fields)
    has_prompt = bool(request_in(fields)) or not {"messages", "prompt"}.isdisjoint(fields)
    return "custom_id" in fields and has_result and not has_prompt


class BatchOutputs:
    def __init__(self, records: Iterable[Record]) -> None:
        self.results: dict[str, Fields] = {}
        self.uses: Counter[str] = Counter()
        for where, record in records:
            if is_batch_output(record):
                fields = fields_of(record)
                self.results[self._once("output", fields, where)] = fields

    def joined(self, records: Iterable[Record]) -> Iterator[Record]:
        for where, record in records:
            fields = fields_of(record) if self.results and isinstance(record, dict) else {}
            if "custom_id" in fields:
                record = self.results.get(self._once("input", fields, where), {}) | fields
            yield Record(where, record)

    def _once(self, side: str, fields: Fields, where: str) -> str:
        name = str(fields["custom_id"])
        self.uses[side + name] += 1
        if self.uses[side + name] > 1:
            raise InputError(f"{where} repeats a custom_id. Give each batch a folder of its own.")
        return name

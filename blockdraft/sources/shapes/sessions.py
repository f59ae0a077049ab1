"""A file's records, regrouped so that each holds one conversation.

An agent's log spreads a conversation over many records, which are joined once the file has ended.
A trace, or a completions request with several prompts, holds many in one record, which is split.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from blockdraft.sources.conversations import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    answer_column,
    answer_value,
    is_completion,
    request_in,
)
from blockdraft.sources.example import Skips
from blockdraft.sources.fields import (
    Fields,
    fields_of,
    has_any,
    normalize_name,
    object_in,
    objects_in,
)
from blockdraft.sources.files.text_files import is_too_deep, parse_if_json
from blockdraft.sources.messages import messages_of
from blockdraft.sources.records import TOO_DEEP, Record
from blockdraft.sources.responses import check_succeeded, stream_chunks
from blockdraft.sources.shapes import (
    claude_code,
    codex,
    langfuse,
    message_lines,
    openai_completions,
    openai_responses,
    openhands,
    spans,
    swe_agent,
)
from blockdraft.sources.shapes.transcripts import Line, Transcript
from blockdraft.target.chat import Refused

Joiner = Callable[[list[Line]], Iterator[Transcript]]


def is_message_as_text(fields: Fields) -> bool:
    """Beside a role, and with no other prompt or answer, `text` is the content of one message."""
    columns = fields.keys() & {*PROMPT_COLUMNS, *REQUEST_COLUMNS, *ANSWER_COLUMNS}
    return columns == {"text"} and message_lines.has_known_role(fields)


def joiner_for(fields: Fields) -> Joiner | None:
    if is_message_as_text(fields):
        return message_lines.transcripts
    if has_any(fields, *PROMPT_COLUMNS, *REQUEST_COLUMNS) and not openai_responses.is_item(fields):
        return None
    if openhands.is_line(fields):
        return openhands.transcripts
    if codex.is_line(fields):
        return codex.transcripts
    if message_lines.is_line(fields):
        return message_lines.transcripts
    if claude_code.is_line(fields):
        return claude_code.transcripts
    return None


def usable_part(transcript: Transcript, skips: Skips) -> Transcript:
    """One image in a long session costs only the turns after it."""
    answered = 0
    for count, (where, turn) in enumerate(transcript.turns, 1):
        try:
            messages_of([turn])
        except Refused as error:
            skips.add(where, f"{error}, and the later turns depend on it")
            settings = transcript.settings | {"finish_reason": None}
            return Transcript(transcript.turns[:answered], settings, transcript.column)
        if openai_responses.is_from_model(turn):
            answered = count
    return transcript


def joined(joiner: Joiner, records: list[Record], skips: Skips) -> Iterator[Record]:
    lines = []
    for where, value in records:
        if is_too_deep(value):
            skips.add(where, TOO_DEEP)
        elif isinstance(value, dict):
            lines.append(Line(where, fields_of(value)))
    try:
        transcripts = joiner(lines) if lines else iter(())
        is_log = False
        for transcript in transcripts:
            is_log = True
            usable = usable_part(transcript, skips)
            if usable.turns:
                turns = [turn.fields for turn in usable.turns]
                yield Record(usable.turns[-1].where, usable.settings | {usable.column: turns})
    except Refused as error:
        skips.add(records[0].where, f"{error}, and the later turns depend on it")
        return
    if not is_log:  # they only looked like an agent's lines, and are judged one by one
        yield from (Record(*line) for line in lines)


def single_prompts(outer: Fields) -> list[Fields]:
    """One record for each prompt of a completions request that has several."""
    request = request_in(outer)
    fields = outer | request
    if not openai_completions.has_several_prompts(fields):
        return []
    response = answer_value(fields, None, is_log=True)
    if not is_completion(fields, response, is_body=bool(request)):
        return []
    if isinstance(response, dict) and "body" in fields_of(response):
        check_succeeded(fields_of(response))
        response = parse_if_json(fields_of(response)["body"])
    stream = stream_chunks(response)
    chunks = objects_in(stream) or [object_in(response)]
    for each in (outer, *chunks):
        check_succeeded(each)
    left_out = (*REQUEST_COLUMNS, answer_column(fields, None))
    shared = {key: value for key, value in fields.items() if key not in left_out}
    records = []
    samples = openai_completions.first_samples(fields, chunks)
    for prompt, choices in zip(fields["prompt"], samples, strict=True):
        answer: Any = {"choices": choices} if choices else None
        if stream and answer:
            answer = [answer]
        records.append({"request": shared | {"prompt": prompt}, "response": answer})
    return records


def parts_of(fields: Fields) -> list[Fields]:
    """The records within one that holds several. Empty for any other."""
    return (
        list(spans.spans_in(fields))
        or langfuse.observations_in(fields)
        or swe_agent.attempts_in(fields)
        or single_prompts(fields)
    )


def split(record: Record, fields: Fields, skips: Skips) -> Iterator[Record]:
    if events := openhands.events_in(fields):
        numbered = [Record(f"{record.where}, event {n}", each) for n, each in enumerate(events, 1)]
        yield from joined(openhands.transcripts, numbered, skips)
        return
    try:
        parts = parts_of(fields)
    except Refused as error:
        skips.add(record.where, str(error))
        return
    if not parts:
        yield record
    for number, part in enumerate(parts, 1):
        yield Record(f"{record.where}, item {number}", part)


def join_and_split(
    records: Iterable[Record], skips: Skips, prompt_column: str | None = None
) -> Iterator[Record]:
    """Records that have `prompt_column`, which the user has named, are never joined."""
    logs: dict[Joiner, list[Record]] = defaultdict(list)
    for record in records:
        if not isinstance(record.value, dict):
            yield record
            continue
        fields = fields_of(record.value)
        is_named = prompt_column is not None and normalize_name(prompt_column) in fields
        if not is_named and (joiner := joiner_for(fields)):
            logs[joiner].append(record)
        else:
            yield from split(record, fields, skips)
    for joiner, lines in logs.items():
        yield from joined(joiner, lines, skips)

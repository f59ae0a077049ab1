"""Records that are easily taken for something else: each is read rightly, or is refused."""

import json
import math

import pytest

from blockdraft.config import ColumnSettings
from blockdraft.files import digest
from blockdraft.sources.conversations import conversation_of
from blockdraft.sources.example import Skips
from blockdraft.sources.records import Record
from blockdraft.sources.shapes.sessions import join_and_split
from blockdraft.target.chat import Refused

ASKED = [{"role": "user", "content": "Q"}]
ANSWER = {"role": "assistant", "content": "Hello"}
RESPONSE = {"id": "c", "object": "chat.completion", "choices": [{"message": ANSWER}]}
CUT = json.dumps(RESPONSE)[:-9]
CHUNKS = [
    json.dumps({"choices": [{"delta": {"content": "Hel"}}]}),
    json.dumps({"choices": [{"delta": {"content": "lo"}, "finish_reason": "stop"}]}),
]
OLLAMA_CHUNKS = [json.dumps({"message": ANSWER, "done": done}) for done in (False, True)]
CALL = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "ls", "input": {}}
MARKER = "<truncated due to size exceeding limit>"
CONTEXT = "<environment_context>/repo</environment_context>"


def conversation(record, **columns):
    return conversation_of(record, "here", ColumnSettings(**columns))


def logged(response):
    return {"request": {"messages": ASKED}, "response": response}


def observation(output, traced=ASKED):
    return {"id": "o", "traceId": "t", "type": "GENERATION", "input": traced, "output": output}


@pytest.mark.parametrize(
    "record",
    [
        observation(json.dumps([{"type": "text", "text": "Hello"}])),
        observation(repr(ANSWER), repr(ASKED)),
        logged(repr(RESPONSE)),
        logged("\n".join(CHUNKS)),
        logged(CHUNKS),
        logged(json.dumps(CHUNKS)),
        logged([f"data: {chunk}" for chunk in (*CHUNKS, "[DONE]")]),
        logged({"status": 200, "headers": {}, "content": json.dumps(RESPONSE)}),
        logged({"status": 200, "body": "\n".join(CHUNKS)}),
        {"prompt": repr(ASKED), "completion": repr([ANSWER])},
        {"prompt": json.dumps(ASKED), "completion": json.dumps(ANSWER)},
    ],
)
def test_a_call_that_was_stored_as_text_is_parsed(record):
    found = conversation(record)
    assert (found.messages, found.cut) == ([*ASKED, ANSWER], False)


@pytest.mark.parametrize("output", [[TOOL_USE], [CALL], {"content": "", "tool_calls": [CALL]}])
def test_tool_calls_without_their_turn_are_parsed(output):
    answer = conversation(observation(json.dumps(output))).messages[-1]
    assert answer["content"] == ""
    assert [call["function"] for call in answer["tool_calls"]] == [{"name": "ls", "arguments": {}}]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (observation("Hello", MARKER), "leaves out its text"),
        (observation(MARKER), "leaves out its text"),
        (observation("Hello", json.dumps(ASKED)[:-3]), "input is cut short"),
        ({"trace_id": "t", "input": json.dumps(ASKED)[:-3]}, "input is cut short"),
        (observation(CUT), "response is cut short"),
        (observation('{"completion": "Hello"}'), "unknown shape"),
        (logged(CUT), "response is cut short"),
        (logged({"status": 200, "content": CUT}), "response is cut short"),
        ({"prompt": "Q", "response_body": CUT}, "response is cut short"),
        (logged("ChatCompletion(id='c', choices=[])"), "not valid JSON"),
        (logged("\n".join(OLLAMA_CHUNKS)), "piece of a stream"),
        ({"prompt": "Q", "history": [["a", math.nan]]}, "not text"),
    ],
)
def test_what_cannot_be_read_is_refused(record, reason):
    with pytest.raises(Refused, match=reason):
        conversation(record)


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Bo", "age": 3',
        "{'name': 'Bo'}",
        '{"choices": ["a", "b"]}\n{"choices": ["c"]}',
        '{"task": "a", "done": true}\n{"task": "b", "done": false}',
        '{"content": "Hi"}',
        '[{"type": "text", "label": "Name"}]',
        '["a", "b"]',
    ],
)
def test_a_models_own_json_stays_text(answer):
    for record in (logged(answer), observation(answer), {"prompt": ASKED, "completion": answer}):
        assert conversation(record).messages[-1]["content"] == answer


@pytest.mark.parametrize(
    "answer", [json.dumps(ANSWER), json.dumps([CALL]), json.dumps([TOOL_USE]), repr(RESPONSE), CUT]
)
def test_a_datasets_answer_stays_text_even_if_it_is_like_a_servers(answer):
    assert conversation({"question": "Q", "answer": answer}).messages[-1]["content"] == answer


@pytest.mark.parametrize(
    ("record", "is_completion"),
    [
        ({"request": {"prompt": "Q", "user": "bo"}}, False),
        ({"request": {"prompt": "Q"}, "model": "m"}, False),
        ({"request": {"prompt": "Q", "model": "m"}, "path": "/api/ask"}, False),
        ({"request": {"prompt": "Q", "model": "m"}}, True),
        ({"call_type": "text_completion", "model_parameters": {}, "messages": "Q"}, True),
    ],
)
def test_an_applications_own_request_is_no_raw_completion(record, is_completion):
    assert conversation(record | {"response": "Hello"}).is_completion is is_completion


@pytest.mark.parametrize(
    "record",
    [
        logged(RESPONSE) | {"trace_id": "t", "span_id": "s", "attributes": {"service": "x"}},
        {"run_type": "prod", "trace_id": "t", "messages": [*ASKED, ANSWER]},
        {"type": "ask", "ts": 1, "question": "Q", "answer": "Hello"},
    ],
)
def test_a_plain_record_may_have_a_tracers_keys(record):
    assert conversation(record).messages == [*ASKED, ANSWER]


def test_each_prompt_of_a_bare_request_is_kept():
    record = Record("here", {"model": "m", "prompt": ["a", "b"], "temperature": 0})
    found = [conversation(each.value) for each in join_and_split([record], Skips())]
    assert [each.messages[0]["content"] for each in found] == ["a", "b"]
    assert all(each.is_completion for each in found)


@pytest.mark.parametrize(("column", "answer"), [("out", "Better"), ("output", "Hello")])
def test_the_answer_column_counts_in_a_tracers_row(column, answer):
    record = observation('"Hello"') | {"out": "Better"}
    assert conversation(record, answer_column=column).messages[-1]["content"] == answer


def group_of(*texts, later=(), **settings):
    items = [{"type": "message", "role": "user", "content": text} for text in texts]
    return conversation({"request": {"input": [*items, *later]} | settings}).group


def test_codex_requests_are_grouped_by_their_cache_key_or_their_task():
    first = group_of(CONTEXT, "Fix it", prompt_cache_key="a")
    assert first == group_of(CONTEXT, "A summary", prompt_cache_key="a")
    assert first != group_of(CONTEXT, "Fix it", prompt_cache_key="b")
    assert group_of(CONTEXT, "Fix it") == group_of(CONTEXT, "Fix it", later=[ANSWER, *ASKED])
    assert group_of(CONTEXT, "Fix it") != group_of(CONTEXT, "Test it")


def test_other_requests_are_grouped_by_their_first_user_message():
    assert group_of("Q", "More", prompt_cache_key="shared") == digest("Q")

import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.data.encoding import encode_logged
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.conversations import conversation_of
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source
from blockdraft.sources.split import Split
from blockdraft.target.chat import Chat, Refused
from tests import tiny

LS = {"name": "ls", "parameters": {"properties": {"Path": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": LS}]
CALL = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"Path": "/"}'}}
ASKED = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "List"}]
CALLED = {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]}
REQUEST = {"messages": ASKED, "tools": TOOLS}


def conversation(record):
    return conversation_of(record, "here", ColumnSettings())


def response(message, finish="stop"):
    return {"choices": [{"message": message, "finish_reason": finish}]}


def shouted(value):
    if isinstance(value, list):
        return [shouted(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {"parameters": lambda same: same, "role": str.upper}
    return {k.title().replace("_", ""): kept.get(k, shouted)(v) for k, v in value.items()}


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


STREAM = [
    chunk(role="assistant", reasoning="H"),
    chunk(reasoning="m", tool_calls=[{"index": 0, "id": "1", "function": {"name": "ls"}}]),
    chunk(tool_calls=[{"index": 0, "function": {"arguments": '{"Path"'}}]),
    chunk(tool_calls=[{"index": 0, "function": {"arguments": ': "/"}'}}]),
    {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]},
]
THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
SPELLINGS = {
    "chat": {"messages": [*ASKED, CALLED], "tools": TOOLS},
    "request log": {"request": REQUEST, "response": response(CALLED), "error": None},
    "flat log": REQUEST | {"response": response(CALLED), "status": 200},
    "http log": {"request": {"body": json.dumps(REQUEST)}, "response": {"body": response(CALLED)}},
    "letter case": shouted({"request": REQUEST, "response": response(CALLED)}),
    "table": REQUEST | {"response": json.dumps(response(CALLED)), "error": "None"},
    "stream": {"request": REQUEST, "response": STREAM},
    "events": {
        "request": REQUEST,
        "response": "".join(f"data: {json.dumps(c)}\n\n" for c in STREAM),
    },
    "thinking part": {
        "functions": [LS],
        "messages": [
            *ASKED,
            CALLED
            | {"reasoning_content": None, "content": [{"type": "thinking", "thinking": "Hm"}]},
        ],
    },
    "responses api": {
        "request": {
            "instructions": "Be brief",
            "input": "List",
            "tools": [{"type": "function", **LS}],
        },
        "response": {
            "output": [THOUGHT, {"type": "function_call", "call_id": "1", **CALL["function"]}]
        },
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_tool_call_with_its_reasoning_is_the_same_however_it_was_logged(name):
    found = conversation(SPELLINGS[name])
    call = CALL | {"function": {"name": "ls", "arguments": {"Path": "/"}}}
    assert found.messages == [*ASKED, CALLED | {"content": "", "tool_calls": [call]}]
    assert (json.dumps(found.tools), found.cut) == (json.dumps(TOOLS), False)


def test_parquet_adds_no_keys_to_one_requests_tools_from_anothers(tmp_path):
    other = [{"type": "function", "function": {"name": "cd", "description": "Go"}}]
    records = [REQUEST, REQUEST | {"tools": other}]
    pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "a.parquet")
    assert [c.tools for c in read_source(str(path), ColumnSettings(), RequestStyle(), Skips())] == [
        TOOLS,
        other,
    ]


@pytest.mark.parametrize(
    "outcome",
    [
        {"response": {"error": {"code": 503}}},
        {"response": None, "error": {"code": "expired"}},
        {"response": {"status_code": 429, "body": {}}},
        {"response": "Bad Gateway", "http_status": 502},
        {"response": ': ping\n\ndata: {"error": "lost"}'},
        {"response": response({"content": "Hal"}, "error")},
        {"response": [chunk(content="Hal"), {"error": "lost"}]},
    ],
)
@pytest.mark.parametrize("asked", [{"request": REQUEST}, REQUEST])
def test_a_failed_request_is_skipped(asked, outcome):
    with pytest.raises(Refused, match="the request failed"):
        conversation(asked | outcome)


def test_a_dataset_may_be_about_errors():
    assert conversation({"prompt": "Fix it", "error": "TypeError", "status": "failed"}).messages


def test_an_answer_that_the_server_or_a_lost_stream_cut_short_is_marked():
    for logged in (response({"content": "Hal"}, "length"), [chunk(content="Hal")]):
        assert conversation({"request": REQUEST, "response": logged}).cut


def test_a_batchs_two_files_are_joined_by_their_ids(tmp_path):
    requests = [{"custom_id": n, "body": tiny.chat(f"Ask {n}")} for n in "abc"]
    answers = [{"custom_id": n, "response": {"body": response({"content": n})}} for n in "ca"]
    tiny.write_jsonl(tmp_path / "input.jsonl", requests)
    tiny.write_jsonl(tmp_path / "a-output.jsonl", answers)
    tiny.write_jsonl(tmp_path / "errors.jsonl", [{"custom_id": "b", "error": {"code": "expired"}}])
    found = read_source(str(tmp_path), ColumnSettings(), RequestStyle(), skips := Skips())
    assert [each.messages for each in found] == [tiny.chat(f"Ask {n}", n)["messages"] for n in "ac"]
    assert skips.summary("2") == "Read 2 records: 2; skipped 1 as the request failed."


def agent_log(session, steps, window=99, **fields):
    """Each request has a new system turn and one more tool, and resends no reasoning."""
    history = [{"role": "user", "content": f"Task {session}"}]
    for step in range(steps):
        answer = {"role": "assistant", "content": f"{session} says {step}"}
        system = {"role": "system", "content": f"The time is {step}"}
        request = {"messages": [system, *history[-window:]], "tools": TOOLS * (step + 1)}
        yield {"request": request, "response": response(answer | {"reasoning": "Hm"}), **fields}
        history += [answer, {"role": "user", "content": f"{session} gave {step}"}]


def examples(records, keep):
    split = Split(map(conversation, records), keep, 0)
    return split.take(0, split.size)


@pytest.mark.parametrize("keep", [False, True])
@given(random=st.randoms())
def test_each_turn_of_an_agent_counts_once_with_its_own_request(keep, random):
    records = [*agent_log("a", 4), *agent_log("b", 4)]
    random.shuffle(records)
    found = [example for example, _ in examples(records + records[:2], keep)]
    assert sorted(e.answer["content"] for e in found) == [
        f"{s} says {n}" for s in "ab" for n in range(4)
    ]
    for example in found:
        step = int(example.answer["content"][-1])
        assert (example.history[0]["content"][-1], example.answer["reasoning_content"]) == (
            str(step),
            "Hm",
        )
        assert len(example.conversation.tools) == step + 1


def test_turns_whose_own_requests_are_not_in_the_log_still_train_once():
    found = examples(list(agent_log("a", 5))[3:], True)
    tools = {e.answer["content"][-1]: len(e.conversation.tools) for e, _ in found}
    assert (len(found), tools) == (5, {"0": 4, "1": 4, "2": 4, "3": 4, "4": 5})


def test_requests_without_responses_count_once():
    assert len(examples([{"request": each["request"]} for each in agent_log("a", 4)], False)) == 4


def test_a_named_session_stays_on_one_side_when_its_history_is_dropped():
    logs = (agent_log(n, 5, window=3, metadata={"session_id": n}) for n in range(40))
    found = examples([record for log in logs for record in log], True)
    sides = {(example.answer["content"].split()[0], held) for example, held in found}
    assert (len(found), len(sides), sum(held for _, held in sides)) == (200, 40, 2)


def test_an_answer_that_repeats_within_a_conversation_trains_each_time():
    assert len(examples([tiny.chat(*["Go on", "Yes"] * 3)], True)) == 3


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(child) if isinstance(child, dict | list) else ()


WORDS = st.sampled_from(["", "user", "text", "role", "choices", "function", "[1]", "{}", "\ud800"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
CHAT = Chat(tiny.tokenizer(tiny.TEMPLATE + "{{ tools|tojson }}{{ messages[-1]|tojson }}"))


@settings(max_examples=1000)
@given(st.sampled_from([*SPELLINGS]), st.integers(0, 999), JUNK)
def test_any_value_anywhere_in_a_record_is_used_or_refused(name, place, junk):
    record = json.loads(json.dumps(SPELLINGS[name]))
    found = list(places(record))
    parent, key = found[place % len(found)]
    parent[key] = junk
    with suppress(Refused):
        for example, _ in examples([record], False):
            assert encode_logged(example, CHAT, 5000, {tiny.END}).start


@pytest.mark.parametrize("answer", ['{"object": "cat"}', '{"error": "none"}', '{"choices": ["a"]}'])
def test_an_answer_that_is_json_stays_text(answer):
    assert conversation({"request": REQUEST, "response": answer}).messages[-1]["content"] == answer


def test_an_answer_that_the_request_began_is_whole():
    found = conversation(
        {"request": tiny.chat("Go", "[1,"), "response": response({"content": "2]"})}
    )
    assert found.messages == tiny.chat("Go", "[1,2]")["messages"]


def test_chats_that_share_some_turns_lose_none():
    documents = [tiny.chat("Relevant?", "Yes", "Why?", "So") | {"system": n} for n in "abc"]
    plans = [tiny.chat("Hi", "Hello", n, "Plan", "Yes", "Done", "Thanks", "Bye") for n in "abc"]
    assert (len(examples(documents, True)), len(examples(plans, True))) == (6, 10)


def test_a_log_of_bare_messages_counts_each_turn_once_too():
    records = [each["request"] for each in agent_log("a", 4)]
    assert len(examples(records, False)) == 4

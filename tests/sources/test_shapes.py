import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.conversations import conversation_of
from blockdraft.sources.example import Skips
from blockdraft.sources.messages import messages_of, tools_of
from blockdraft.sources.reading import read_source
from blockdraft.sources.records import Record
from blockdraft.sources.shapes.sessions import join_and_split
from blockdraft.sources.split import Split
from blockdraft.target.chat import Chat, Refused
from tests import tiny
from tests.sources import spellings as sp
from tests.sources.spellings import claude_line, item, logged, rollout_line, text

ASKED = {"messages": [{"role": "user", "content": "Hi"}]}


def conversation(record, **columns):
    return conversation_of(record, "here", ColumnSettings(**columns))


def read(*records):
    """The conversations of a file's records, and why any were skipped."""
    skips = Skips(quiet=True)
    numbered = (Record(f"line {number}", each) for number, each in enumerate(records, 1))
    found = []
    for where, value in join_and_split(numbered, skips):
        try:
            found.append(conversation(value))
        except Refused as error:
            skips.add(where, str(error))
    return found, list(skips.counts.elements())


def texts(conversations):
    return [[message["content"] for message in each.messages] for each in conversations]


def trained(conversations):
    split = Split(conversations, True, 0)
    return sorted(example.answer["content"] for example, _ in split.take(0, split.size))


@pytest.mark.parametrize("name", sp.CALLS)
def test_a_model_call_is_the_same_whichever_api_or_tool_logged_it(name, tmp_path):
    tiny.write_jsonl(path := tmp_path / "log.jsonl", [sp.CALLS[name]])
    (found,) = read_source(str(path), ColumnSettings(), RequestStyle(), skips := Skips())
    assert found.messages == sp.EXPECTED
    assert json.dumps(found.tools) == json.dumps(sp.TOOLS)
    assert (found.cut, found.is_request, found.variables, skips.first) == (False, True, None, "")


@pytest.mark.parametrize("name", sp.TRAJECTORIES)
@pytest.mark.parametrize("is_array", [False, True])
def test_an_agents_own_file_is_one_conversation(name, is_array, tmp_path):
    records = sp.TRAJECTORIES[name]
    content = json.dumps(records, indent=1) if is_array else "\n".join(map(json.dumps, records))
    (path := tmp_path / "log.json").write_text(content)
    (found,) = read_source(str(path), ColumnSettings(), RequestStyle(), skips := Skips())
    has_system_turn = "Be brief" in content
    assert found.messages == (sp.EXPECTED if has_system_turn else sp.EXPECTED[1:])
    assert not skips.counts


def test_messages_and_tools_are_read_without_a_record_around_them():
    for messages in (sp.ANTHROPIC_REQUEST["messages"], sp.ITEMS, sp.GEMINI_REQUEST["contents"]):
        assert messages_of(messages) == sp.EXPECTED[1:-1]
    for request in (sp.ANTHROPIC_REQUEST, sp.RESPONSES_REQUEST, sp.GEMINI_REQUEST):
        assert tools_of(request) == sp.TOOLS


def test_streamed_arguments_are_joined():
    pieces = ["", '{"Path"', ': "/"}']
    block = sp.tool_use() | {"input": {}}
    anthropic = sp.anthropic_stream(block, "input_json_delta", "partial_json", pieces, "tool_use")
    added = {"type": "response.output_item.added", "item": sp.ITEMS[2] | {"arguments": ""}}
    deltas = [{"type": "response.function_call_arguments.delta", "delta": p} for p in pieces]
    responses = [each | {"output_index": 0} for each in (added, *deltas)]
    for stream in (anthropic, responses):
        assert conversation(logged(ASKED, stream)).messages[-1] == sp.EXPECTED[2]


@pytest.mark.parametrize(
    "response",
    [
        sp.ANTHROPIC_RESPONSE | {"stop_reason": "max_tokens"},
        sp.ANTHROPIC_RESPONSE | {"stop_reason": "stop_sequence"},
        sp.anthropic_stream(text("One"), "text_delta", "text", [" file"], "max_tokens"),
        sp.ANTHROPIC_STREAM[:-2],
        sp.RESPONSES_RESPONSE | {"status": "incomplete"},
        sp.RESPONSES_STREAM[:-2],
        sp.candidate("One file", finishReason="MAX_TOKENS"),
        sp.CONVERSE_RESPONSE | {"stopReason": "max_tokens"},
        {"choices": [{"message": sp.ANSWER, "finish_reason": "stop", "matched_stop": "\n"}]},
    ],
)
def test_an_answer_that_the_model_did_not_end_is_marked(response):
    found = conversation(logged(ASKED, response))
    assert (found.messages[-1], found.cut) == (sp.ANSWER, True)


def test_a_start_of_an_answer_is_not_a_whole_one():
    assert conversation({"request": tiny.chat("Go", "[1,") | {"continue_final_message": True}}).cut


def test_text_around_tool_results_keeps_its_place():
    blocks = [text("Before"), sp.tool_result("a", "A"), sp.tool_result("b", "B"), text("After")]
    found = messages_of([{"role": "user", "content": blocks}])
    assert [(each["role"], each["content"]) for each in found] == [
        ("user", "Before"),
        ("tool", "A"),
        ("tool", "B"),
        ("user", "After"),
    ]


def test_codex_has_one_system_turn_and_its_free_text_tools_are_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    request = {
        "instructions": "Be brief",
        "tools": [{"type": "custom", "name": "patch", "description": "Edit", "format": grammar}],
        "input": [
            item("developer", "Read only"),
            item("user", "Fix"),
            {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": '{"a": 1}'},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "Done"},
            item("developer", "Write"),
        ],
    }
    found = conversation({"request": request})
    label = "\n\nDeveloper instructions:\n"
    assert texts([found]) == [[f"Be brief{label}Read only{label}Write", "Fix", "", "Done"]]
    (call,) = found.messages[2]["tool_calls"]
    assert call["function"] == {"name": "patch", "arguments": {"input": '{"a": 1}'}}
    function = found.tools[0]["function"]
    assert function["parameters"]["required"] == ["input"]
    assert function["description"].startswith("Edit\n\n")
    assert function["description"].endswith("lark grammar:\nstart: PATCH")


SHOWS_VARIABLES = (
    "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }} {{ documents or '' }}"
)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"reasoning_effort": "high"}, "high True True"),
        ({"reasoning": {"effort": "none"}}, "none False False"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True True"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "low False False"),
        ({"extra_body": {"chat_template_kwargs": {"thinking": False}}}, "False"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "low False True",
        ),
        ({"documents": [{"text": "A"}]}, "[{'text': 'A'}]"),
        ({"reasoning": "A dataset's own", "thinking": "Hm"}, ""),
    ],
)
def test_a_requests_options_reach_the_template(options, shown):
    found = conversation({"request": ASKED | options})
    chat = found.chat_for(Chat(tiny.tokenizer(), SHOWS_VARIABLES + "."))
    assert chat.text(chat.prompt_ids(found.messages)).strip(" .") == shown


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ["ls", "cd"]),
        ("none", []),
        ({"type": "none"}, []),
        ({"type": "function", "function": {"name": "cd"}}, ["cd"]),
        ({"type": "tool", "name": "cd"}, ["cd"]),
    ],
)
def test_the_choice_of_tool_decides_which_are_in_the_prompt(choice, names):
    tools = [*sp.TOOLS, {"type": "function", "function": {"name": "cd"}}]
    found = conversation(ASKED | {"tools": tools, "tool_choice": choice})
    assert [tool["function"]["name"] for tool in found.tools or []] == names


def test_only_the_model_calls_of_a_trace_are_read():
    steps = [
        sp.observation(sp.CHAT_REQUEST, sp.ANSWER, kind="AGENT"),
        sp.CALLS["langsmith"] | {"run_type": "chain"},
        sp.span(sp.GENAI | {"gen_ai.operation.name": "invoke_agent"}),
        sp.span(sp.MLFLOW | {"mlflow.spanType": '"AGENT"'}),
        sp.otlp(sp.OPENINFERENCE | {"openinference.span.kind": "CHAIN"}, {"http.route": "/"}),
    ]
    found, reasons = read(*steps, sp.otlp(sp.GENAI, sp.OPENINFERENCE))
    assert reasons == ["it is a step of a trace, and no model call"] * 6
    assert (len(found), trained(found)) == (2, ["", "One file"])


WITHOUT_FIRST = {k: v for k, v in sp.OPENINFERENCE.items() if "input_messages.0" not in k}
SPEND_LOG = sp.CALLS["litellm spend log"]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (sp.observation({"question": "Hi"}, "Hello"), "unknown shape"),
        ({"trace_id": "t", "input": '{"state": {"query": "Hi"}}'}, "unknown shape"),
        ({"messages": '{"turns": 3}'}, "unknown shape"),
        ({"messages": [*ASKED["messages"], {"role": "assistant", "said": "Hello"}]}, "unknown key"),
        ({"input": [item("user", "Hi"), {"type": "item_reference", "id": "1"}]}, "unknown type"),
        (logged(ASKED, '{"result": "Hello", "usage": {"output_tokens": 1}}'), "no answer"),
        (logged(ASKED, json.dumps(sp.EXPECTED)), "no answer"),
        (logged(ASKED, json.dumps({"messages": sp.EXPECTED})), "no answer"),
        (logged(ASKED, 'data: {"token": "Hello"}\n\n'), "unknown shape"),
        (logged(ASKED, [*sp.ANTHROPIC_STREAM[:4], {"type": "error"}]), "failed"),
        (logged(ASKED, [*sp.RESPONSES_STREAM[:3], {"type": "response.failed"}]), "failed"),
        (sp.CALLS["helicone"] | {"response_status": 500}, "failed"),
        (sp.CALLS["langfuse"] | {"level": "ERROR"}, "failed"),
        (sp.span(sp.GENAI) | {"status": {"code": 2}}, "failed"),
        (sp.span({"gen_ai.operation.name": "chat"}), "leaves out its text"),
        (sp.span(WITHOUT_FIRST), "lost messages"),
        (SPEND_LOG | {"response": '{"text": "redacted-by-litellm"}'}, "leaves out its text"),
        (SPEND_LOG | {"response": "A... (litellm_truncated skipped 9 chars) ...Z"}, "shortened"),
        ({"request": {"conversation": "conv_1", "input": "Hi"}}, "on the server"),
        ({"ts": 1, "type": "say", "text": '{"request": "Hi"}'}, "Cline"),
    ],
)
def test_a_record_that_cannot_be_read_rightly_is_skipped_aloud(record, reason):
    found, (given_reason,) = read(record)
    assert not found
    assert reason in given_reason


@pytest.mark.parametrize(
    "content",
    ['{"name": "Ada"}', '[{"role": "admin"}]', '[{"value": 1}]', '{"parts": ["wheel"]}', "[1, 2]"],
)
def test_a_prompt_or_an_answer_that_merely_is_json_stays_text(content):
    asked = [{"role": "user", "content": content}]
    records = [
        {"input": content, "output": content},
        {"prompt": content, "response": content},
        logged({"messages": asked}, content),
        sp.observation(asked, None) | {"output": content},
    ]
    assert texts(read(*records)[0]) == [[content, content]] * 4


def test_a_named_column_may_hold_a_whole_request():
    record = {"sent": json.dumps(sp.CHAT_REQUEST), "got": json.dumps(sp.ANSWER)}
    assert conversation(record, prompt_column="sent", answer_column="got").messages == sp.EXPECTED


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"instruction": "Sum up", "context": "A text", "response": "A"},
            ["Sum up\n\nA text", "A"],
        ),
        ({"instruction": "Hi", "context": "", "response": "A"}, ["Hi", "A"]),
        ({"system_prompt": "Be brief", "question": "Hi"}, ["Be brief", "Hi"]),
        ({"instruction": "Hi", "input": math.nan, "system": math.nan, "output": math.nan}, ["Hi"]),
        (
            {"messages": [{"role": "user", "text": "Hi"}, {"role": "ai", "parts": ["A"]}]},
            ["Hi", "A"],
        ),
    ],
)
def test_a_datasets_text_is_all_read_and_nothing_else(record, expected):
    assert texts([conversation(record)]) == [expected]


def completed(*answers, **more):
    choices = [{"index": n, "text": each, **more} for n, each in enumerate(answers)]
    return {"choices": choices}


@pytest.mark.parametrize(
    ("record", "is_completion", "suffix"),
    [
        (logged({"prompt": "def f(", "suffix": "):"}, completed("x")), True, "):"),
        (logged({"prompt": ["def f("], "suffix": ""}, completed("x")), True, None),
        (logged({"prompt": "def f(", "echo": True}, completed("def f(x")), True, None),
        ({"prompt": "def f(", "response": [completed("x")]}, True, None),
        ({"url": "/v1/completions", "prompt": "def f(", "response": "x"}, True, None),
        ({"prompt": "def f(", "completion": "x", "model": "m", "max_tokens": 9}, False, None),
        (logged({"prompt": "def f("}, {"response": "x", "done": True}), False, None),
    ],
)
def test_only_a_request_to_the_completions_api_is_raw_text(record, is_completion, suffix):
    found = conversation(record)
    assert texts([found]) == [["def f(", "x"]]
    assert (found.is_completion, found.suffix) == (is_completion, suffix)


def test_each_prompt_of_a_completions_request_has_its_own_answer():
    request = {"prompt": ["a", "b"], "n": 2}
    stream = [completed("A", "-", "B", "-"), completed("1", "-", "2", "-", finish_reason="stop")]
    for response in (completed("A1", "-", "B2", "-"), stream):
        found, _ = read(logged(json.dumps(request), response))
        assert texts(found) == [["a", "A1"], ["b", "B2"]]
        assert all(each.is_completion and not each.cut for each in found)
    assert texts(read({"body": request})[0]) == [["a"], ["b"]]


def said(uuid, parent, words, **message):
    return claude_line(uuid, parent, "assistant", [text(words)], id=uuid, **message)


def test_claude_codes_lines_of_one_answer_and_its_parallel_results_are_one_path():
    found, _ = read(
        claude_line("1", None, "user", "List"),
        claude_line("2", "1", "assistant", [{"type": "thinking", "thinking": "Hm"}], id="m"),
        claude_line("3", "2", "assistant", [sp.tool_use("a")], id="m"),
        claude_line("4", "3", "assistant", [sp.tool_use("b")], id="m"),
        claude_line("5", "3", "user", [sp.tool_result("a", "A")]),
        claude_line("6", "4", "user", [sp.tool_result("b", "B")]),
        said("7", "6", "Done"),
    )
    assert texts(found) == [["List", "", "A", "B", "Done"]]
    answer = found[0].messages[1]
    assert (answer["reasoning_content"], len(answer["tool_calls"])) == ("Hm", 2)


def test_claude_codes_rewinds_sidechains_and_compactions_have_their_own_histories():
    found, _ = read(
        claude_line("1", None, "user", "Hi"),
        said("2", "1", "Hello"),
        claude_line("3", None, "user", "Search") | {"isSidechain": True},
        claude_line("4", "2", "user", "Left"),
        said("5", "3", "Found") | {"isSidechain": True},
        said("6", "4", "Went left", stop_reason="max_tokens"),
        claude_line("7", "2", "user", "Right"),
        said("8", "7", "Went right"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "9", "logicalParentUuid": "8"},
        claude_line("10", "9", "user", "Summary"),
        claude_line("11", "10", "user", "Go on"),
        said("12", "11", "Went on"),
    )
    assert texts(found) == [
        ["Search", "Found"],
        ["Hi", "Hello", "Left", "Went left"],
        ["Hi", "Hello", "Right", "Went right"],
        ["Summary\nGo on", "Went on"],
    ]
    assert [each.cut for each in found] == [False, True, False, False]
    assert trained(found) == ["Found", "Hello", "Went left", "Went on", "Went right"]


def test_an_image_costs_a_session_only_the_turns_after_it():
    found, reasons = read(
        claude_line("1", None, "user", "Hi"),
        said("2", "1", "Hello"),
        claude_line("3", "2", "user", [{"type": "image"}]),
        said("4", "3", "A cat"),
    )
    assert texts(found) == [["Hi", "Hello"]]
    assert ["image" in reason for reason in reasons] == [True]


def exchange(question):
    return [rollout_line(item("user", question)), rollout_line(item("assistant", question.upper()))]


def test_codex_turns_have_the_history_and_effort_of_their_time():
    replaced = {"replacement_history": [item("user", "summary")]}
    found, _ = read(
        rollout_line({"id": "s"}, "session_meta"),
        *exchange("a"),
        *exchange("b"),
        rollout_line({"type": "thread_rolled_back", "num_turns": 1}, "event_msg"),
        *exchange("c"),
        rollout_line({"message": "older summary"}, "compacted"),
        *exchange("d"),
        rollout_line(replaced, "compacted"),
        rollout_line({"effort": "high"}, "turn_context"),
        *exchange("e"),
    )
    assert texts(found) == [
        ["a", "A", "b", "B"],
        ["a", "A", "c", "C"],
        ["a", "c", "older summary", "d", "D"],
        ["summary", "e", "E"],
    ]
    assert [bool(each.variables) for each in found] == [False, False, False, True]
    assert trained(found) == list("ABCDE")


def test_openhands_turns_after_a_condensation_follow_its_summary():
    forgotten = {"forgotten_events_start_id": 3, "forgotten_events_end_id": 5, "summary": "Listed"}
    found, _ = read(
        *sp.OPENHANDS_EVENTS,
        sp.event(6, "agent", action="condensation", args=forgotten),
        sp.event(7, "agent", action="message", args={"content": "Bye"}),
    )
    assert found[0].messages == sp.EXPECTED
    assert texts(found[1:]) == [["Be brief", "List", "Listed", "Bye"]]


def test_rows_of_messages_are_joined_by_their_conversation():
    rows = [
        {"conversation_id": name, "role": role, "content": f"{role} {name}"}
        for role in ("user", "assistant")
        for name in "ab"
    ]
    assert texts(read(*rows)[0]) == [["user a", "assistant a"], ["user b", "assistant b"]]


def claude_session(turns):
    yield claude_line("0", None, "user", "Go")
    for n in range(1, turns + 1):
        yield claude_line(f"a{n}", str(n - 1), "assistant", [sp.tool_use(str(n))], id=f"m{n}")
        yield claude_line(str(n), f"a{n}", "user", [sp.tool_result(str(n))])


def codex_session(turns):
    yield rollout_line(sp.ITEMS[0])
    for _ in range(turns):
        yield rollout_line({"effort": "low"}, "turn_context")
        yield from map(rollout_line, sp.ITEMS[2:])


@pytest.mark.parametrize("session", [claude_session, codex_session])
def test_a_long_session_is_one_conversation(session):
    (found,), _ = read(*session(1100))  # deeper than Python's recursion goes
    assert len(found.examples()) == 1100


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(child) if isinstance(child, dict | list) else ()


FILES = [[record] for record in sp.CALLS.values()] + list(sp.TRAJECTORIES.values())
JUNK = [None, True, 1, math.nan, "", "user", "[1]", "{}", [], [1], [[]], [{}], {}, {"type": [1]}]


@settings(max_examples=200)
@given(st.sampled_from(FILES), st.integers(0, 999), st.sampled_from(JUNK))
def test_any_value_anywhere_in_a_log_is_used_or_refused(records, place, junk):
    records = json.loads(json.dumps(records))
    found = list(places(records))
    parent, key = found[place % len(found)]
    parent[key] = junk
    for each in read(*records)[0]:
        assert all(isinstance(message["content"], str) for message in each.messages)
        assert each.examples()

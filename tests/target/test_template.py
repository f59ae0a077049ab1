"""What reaches a chat template, what it leaves out, and what `inspect` says of that."""

import json

import pytest

from blockdraft.commands.sources import as_json, preview
from blockdraft.sources.example import Conversation
from blockdraft.target.chat import Chat, Refused
from tests import tiny
from tests.target.template_kinds import turns

CALL = {"type": "function", "function": {"name": "ls", "arguments": {"path": "/"}}}
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {}}}]
AGENT = [
    {"role": "user", "content": "Look"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "a.py"},
    {"role": "assistant", "content": "One file."},
]
INSTRUCTED = [
    {"role": "system", "content": "A"},
    {"role": "developer", "content": "B"},
    {"role": "user", "content": "Hi"},
    {"role": "system", "content": "C"},
]
IS_LATE = "m.role == 'system' and not loop.first"
EACH = "<{{ m.role }}>{{ m.content }}"


def prompt(template, messages, tools=None, variables=None):
    chat = Chat(tiny.tokenizer(template)).for_request(variables)
    return chat.tokenizer.decode(chat.prompt_ids(messages, tools))


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (EACH, "<system>A<system>B<user>Hi<system>C"),
        ("{# developer #}" + EACH, "<system>A<developer>B<user>Hi<system>C"),
        (
            "{% if " + IS_LATE + " %}{{ raise_exception('late') }}{% endif %}" + EACH,
            "<system>A\n\nB\n\nC<user>Hi",
        ),
        ("{% if not (" + IS_LATE + ") %}" + EACH + "{% endif %}", "<system>A\n\nB\n\nC<user>Hi"),
        (
            "{% if loop.first or m.role not in ('system', 'developer') %}" + EACH + "{% endif %}",
            "<system>A\n\nB\n\nC<user>Hi",
        ),
    ],
)
def test_system_turns_are_joined_only_for_a_template_that_takes_one(turn, expected):
    assert prompt("{% for m in messages %}" + turn + "{% endfor %}", INSTRUCTED) == expected


def test_a_requests_effort_reaches_the_template():
    template = "{{ reasoning_effort|default('medium') }}"
    assert prompt(template, AGENT[:1], variables={"reasoning_effort": "high"}) == "high"


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (tiny.TEMPLATE, "tool calls"),
        (None, "tool calls"),
        (turns(content="{{ m.content if m.role != 'tool' }}"), "tool results"),
    ],
)
def test_an_emptied_history_is_refused_for_training_and_named_for_generating(
    template, lost, capsys
):
    with pytest.raises(Refused, match=f"leaves out the {lost} of its history"):
        prompt(template, AGENT[:3])
    assert Chat(tiny.tokenizer(template)).prompt_ids(AGENT[:3])
    assert f"leaves out {lost}" in capsys.readouterr().err


def test_tools_and_system_turns_that_a_template_leaves_out_are_named_once(capsys):
    chat = Chat(tiny.tokenizer("{{ messages[-1].content }}"))
    for _ in range(2):
        chat.for_request(None).prompt_ids(INSTRUCTED[:3], TOOLS)
    shown = capsys.readouterr().err
    assert shown.count("leaves out tool definitions") == shown.count("leaves out system turns") == 1
    prompt(turns(), INSTRUCTED[:3], TOOLS)
    assert not capsys.readouterr().err


def test_inspect_and_a_default_run_use_the_same_turns(cli, target_folder, tmp_path):
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [{"messages": AGENT, "tools": TOOLS}])
    flags = "--target", target_folder, "--data", log, "--max-new-tokens", 4
    reason = "the chat template leaves out the tool calls of its history"
    assert reason in cli("prepare", *flags, "--out", tmp_path / "run").err
    (sample,) = tiny.stored_samples(tmp_path / "run")
    shown = cli("inspect", log, "--target", target_folder).out
    assert shown.count("-- context") == 1
    assert tiny.tokenizer().decode(sample.prompt) + "\n-- the target's own answer trains" in shown
    assert "-- skipped with --answers keep: the chat template leaves out its tool calls" in shown
    assert f"-- skipped: {reason}" in shown


@pytest.mark.parametrize(
    "template",
    ["{{ 1 / 0 }}", "{{ 2.0 ** 9999 }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"],
)
def test_a_template_that_fails_refuses_the_conversation(template):
    with pytest.raises(Refused, match="the chat template refuses it"):
        prompt(template, AGENT[:1])


def test_inspect_spells_out_half_an_emoji(cli, tmp_path):
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [tiny.chat("Hi \ud83d", "Hello")])
    assert "Hi \\ud83d\n" in cli("inspect", log).out


def test_inspect_reads_no_further_than_its_limit(cli, tmp_path):
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [tiny.chat(f"Hi {n}") for n in range(3000)])
    shown = cli("inspect", log, "--limit", 1).err
    assert "3,000" not in shown
    assert "stopped at --limit 1" in shown


def test_inspect_shows_a_completion_and_its_suffix():
    messages = tiny.chat("f(", "x")["messages"]
    completion = Conversation(messages, "here", "", is_completion=True, suffix=")")
    assert preview(completion, None).startswith("== here (a completion)\n")
    assert preview(completion, None).endswith("-- suffix\n)")
    expected = {"messages": messages, "raw": True, "suffix": ")"}
    assert json.loads(as_json(completion)) == expected
